// Which of the kernel modules this processor can run. Built with no special instructions.
#include <nanobind/nanobind.h>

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
    if (avx512 && __builtin_cpu_supports("avx512bf16")) best_first.append("avx512-bf16");
    if (avx512) best_first.append("avx512");
    if (avx2) best_first.append("avx2");
#endif
    best_first.append("plain");
    return best_first;
  });
}
