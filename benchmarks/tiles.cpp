// The most operations a second that AVX2 gives integer products of 16-, 8- and 4-bit weights.
// The operands are in the first-level cache, nothing is unpacked or scaled, and sums may wrap, so
// no real kernel is faster. At 16 bits it is the faster of the plain form and Winograd's.
#include <immintrin.h>

#include <algorithm>
#include <chrono>
#include <cstdio>

constexpr int kRows = 4, kVectors = 2, kDepth = 128, kRepeats = 40000;

template <int bits>
__m256i multiply_add(__m256i sum, __m256i weights, __m256i inputs) {
  if (bits == 16) return _mm256_add_epi32(sum, _mm256_madd_epi16(weights, inputs));
  const __m256i pairs = _mm256_maddubs_epi16(weights, inputs);
  if (bits == 4) return _mm256_add_epi16(sum, pairs);  // Several such products fit in 16 bits.
  return _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

// Two products for one multiplication, as in csrc/matmul/integer_tile.h.
void run_winograd_tile() {
  __m256i weights[kDepth][kVectors] = {}, sums[kRows][kVectors] = {};
  int inputs[kDepth][kRows] = {};
  for (int repeat = 0; repeat < kRepeats; repeat++) {
    asm volatile("" : : "r"(weights), "r"(inputs) : "memory");
#pragma GCC unroll 4
    for (int k = 0; k < kDepth; k += 2)
      for (int row = 0; row < kRows; row++)
        for (int v = 0; v < kVectors; v++) {
          const auto one = _mm256_add_epi16(_mm256_set1_epi32(inputs[k][row]), weights[k + 1][v]);
          const auto two = _mm256_add_epi16(_mm256_set1_epi32(inputs[k + 1][row]), weights[k][v]);
          sums[row][v] = multiply_add<16>(sums[row][v], one, two);
          asm volatile("" : "+x"(sums[row][v]));
        }
  }
}

template <int bits>
void run_tile() {
  __m256i weights[kDepth][kVectors] = {}, sums[kRows][kVectors] = {};
  int inputs[kDepth][kRows] = {};
  for (int repeat = 0; repeat < kRepeats; repeat++) {
    asm volatile("" : : "r"(weights), "r"(inputs) : "memory");  // Their values are unknown.
#pragma GCC unroll 4
    for (int k = 0; k < kDepth; k++)
      for (int row = 0; row < kRows; row++)
        for (int v = 0; v < kVectors; v++) {
          const __m256i input = _mm256_set1_epi32(inputs[k][row]);
          sums[row][v] = multiply_add<bits>(sums[row][v], weights[k][v], input);
          asm volatile("" : "+x"(sums[row][v]));
        }
  }
}

double rate(int bits, void (*tile)()) {
  const auto start = std::chrono::steady_clock::now();
  tile();
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  return 2.0 * (bits == 16 ? 16 : 32) * kRows * kVectors * kDepth * kRepeats / taken.count();
}

// Of one core: the system may put short-lived threads on the same one.
int main() {
  double words = 0, bytes = 0, nibbles = 0;
  for (int run = 0; run < 25; run++) {  // In turns, since a machine's speed drifts.
    words = std::max({words, rate(16, run_tile<16>), rate(16, run_winograd_tile)});
    bytes = std::max(bytes, rate(8, run_tile<8>));
    nibbles = std::max(nibbles, rate(4, run_tile<4>));
  }
  std::printf("%g %g %g\n", words, bytes, nibbles);
}
