// The most operations a second that one x86 core gives products of 16-, 8- and 4-bit weights, in
// the arithmetic that the kernels use on the instruction set that this is compiled for.
// The operands are in the first-level cache, nothing is unpacked or scaled, and sums may wrap, so
// no real kernel is faster.
#include <immintrin.h>

#include <algorithm>
#include <chrono>
#include <cstdio>

#ifdef __AVX512F__
#define SIMD(name) _mm512_##name
using Vector = __m512i;
constexpr int kVectors = 4;
#else
#define SIMD(name) _mm256_##name
using Vector = __m256i;
constexpr int kVectors = 2;
#endif

constexpr int kRows = 4, kDepth = 64, kRepeats = 20000;

// Each adds products to `sum`, which it returns.
using Product = Vector (*)(Vector sum, Vector weights, Vector inputs);

#if defined(__AVX512BF16__)
constexpr int kWordLanes = 32;
Vector words(Vector sum, Vector weights, Vector inputs) {
  return Vector(_mm512_dpbf16_ps(__m512(sum), __m512bh(weights), __m512bh(inputs)));
}
#elif defined(__AVX512VNNI__)
constexpr int kWordLanes = 32;
Vector words(Vector sum, Vector weights, Vector inputs) {
  return _mm512_dpwssd_epi32(sum, weights, inputs);
}
#elif defined(__AVX512F__)
constexpr int kWordLanes = 16;  // They are widened to float32.
Vector words(Vector sum, Vector weights, Vector inputs) {
  return Vector(_mm512_fmadd_ps(__m512(weights), __m512(inputs), __m512(sum)));
}
#else
constexpr int kWordLanes = 16;
Vector words(Vector sum, Vector weights, Vector inputs) {
  return _mm256_add_epi32(sum, _mm256_madd_epi16(weights, inputs));
}
#endif

#ifdef __AVX512VNNI__
Vector bytes(Vector sum, Vector weights, Vector inputs) {
  return _mm512_dpbusd_epi32(sum, weights, inputs);
}
constexpr Product nibbles = bytes;
#else
Vector bytes(Vector sum, Vector weights, Vector inputs) {
  const Vector pairs = SIMD(maddubs_epi16)(weights, inputs);
  return SIMD(add_epi32)(sum, SIMD(madd_epi16)(pairs, SIMD(set1_epi16)(1)));
}
// Several such products fit in 16 bits.
Vector nibbles(Vector sum, Vector weights, Vector inputs) {
  return SIMD(add_epi16)(sum, SIMD(maddubs_epi16)(weights, inputs));
}
#endif

// Winograd's form makes two products with one multiplication, as in csrc/matmul/integer_tile.h.
template <Product product, bool winograd = false>
double rate(int lanes) {
  Vector weights[kDepth][kVectors] = {}, sums[kRows][kVectors] = {};
  int inputs[kDepth][kRows] = {};
  const auto start = std::chrono::steady_clock::now();
  for (int repeat = 0; repeat < kRepeats; repeat++) {
    asm volatile("" : : "r"(weights), "r"(inputs) : "memory");  // Their values are unknown.
#pragma GCC unroll 4
    for (int k = 0; k < kDepth; k += 1 + winograd)
      for (int row = 0; row < kRows; row++)
        for (int v = 0; v < kVectors; v++) {
          Vector one = weights[k][v], two = SIMD(set1_epi32)(inputs[k][row]);
          if constexpr (winograd) {
            one = SIMD(add_epi16)(one, SIMD(set1_epi32)(inputs[k + 1][row]));
            two = SIMD(add_epi16)(two, weights[k + 1][v]);
          }
          sums[row][v] = product(sums[row][v], one, two);
          asm volatile("" : "+v"(sums[row][v]));
        }
  }
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  return 2.0 * lanes * kRows * kVectors * kDepth * kRepeats / taken.count();
}

// Of one core: the system may put short-lived threads on the same one.
int main() {
  double at_16 = 0, at_8 = 0, at_4 = 0;
  for (int run = 0; run < 25; run++) {  // In turns, since a machine's speed drifts.
    at_16 = std::max(at_16, rate<words>(kWordLanes));
#ifndef __AVX512F__
    at_16 = std::max(at_16, rate<words, true>(kWordLanes));
#endif
    at_8 = std::max(at_8, rate<bytes>(sizeof(Vector)));
    at_4 = std::max(at_4, rate<nibbles>(sizeof(Vector)));
  }
  std::printf("%g %g %g\n", at_16, at_8, at_4);
}
