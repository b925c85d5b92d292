// Which of the kernel modules this processor can run. Built with no special instructions.
#include <nanobind/nanobind.h>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace nb = nanobind;

NB_MODULE(processor, m) {
  m.def("instruction_sets", [] {
    nb::list best_first;
#if defined(__x86_64__)
    // These also check that the operating system saves the registers.
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl");
    const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
    const bool bf16 = vnni && __builtin_cpu_supports("avx512bf16");
    // Intel's cores take far longer over bfloat16 dot products than over int16 ones.
    const bool words_first = __builtin_cpu_is("intel");
    if (bf16 && !words_first) best_first.append("avx512-bf16");
    if (vnni) best_first.append("avx512-vnni");
    if (bf16 && words_first) best_first.append("avx512-bf16");
    if (avx512) best_first.append("avx512");
    if (avx2) best_first.append("avx2");
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) best_first.append("dotprod");
#elif defined(__aarch64__)
    best_first.append("dotprod");  // Every Mac on Arm has it.
#endif
    best_first.append("plain");
    return best_first;
  });
}
