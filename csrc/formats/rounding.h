// From floats to integers under one scale, for weights and activations alike. Every instruction
// set gives the same bits.
#pragma once

#include <cmath>

#include "formats/codes.h"
#include "formats/floats.h"

namespace kvfork {

// No sum of a slice's products of words overflows.
//
// `to_words` scales a slice x to a length of at most 46,000 (1 + e), where e < 1e-5 is the error of
// its float arithmetic. Rounding moves each of up to 512 values (a head may be that wide) by at
// most 1/2, and so the length by at most 12. Thus |x| < 46,013, and so for the weights w. By Cauchy
// and Schwarz, the sum of any of the products x[i] w[i] is at most |x| |w| < 2.118e9 < 2^31 in
// size.
//
// Winograd's form adds a weight to an activation in 16 bits, which holds twice 16,383. Its 32-bit
// sums may wrap on the way, but they end at the true sum modulo 2^32, which is the true sum.
//
// Values that are not finite have no length. They give codes of 0 and a scale of NaN.
constexpr float kLongest = 46000, kLargestWord = 16383, kLargestByte = 127;

// Whether a 16-bit format is multiplied as words. Products in bfloat16 are as fast.
template <class F>
constexpr bool kBetterAsWords =
    kWordsBeatFloats && sizeof(typename F::Stored) < sizeof(typename F::Operand);

// The reciprocal of anything smaller could overflow, so it counts as zero.
constexpr float kSmallest = 1e-30f;

// Of `count` values, a multiple of 32. It is NaN or infinite if any value is.
KVFORK_INLINE float largest_of(const float* values, int count) {
  const auto larger = [](Ints a, Ints b) { return a > b ? a : b; };
  Ints top{};
  for (int i = 0; i < count; i += kLanes) top = larger(top, Ints(abs(load(values + i))));
  return Vec(fold<kLanes>(top, larger))[0];
}

// What values are multiplied by to give codes, and codes to give values.
struct Factors {
  float to_codes, scale;
};

KVFORK_INLINE Factors factors_for(float largest, float largest_code) {
  if (!(largest < INFINITY)) return {0, NAN};
  if (largest < kSmallest) return {0, 0};
  return {largest_code / largest, largest / largest_code};
}

KVFORK_INLINE Ints codes_of(const float* values, Factors factors) {
  return factors.to_codes ? to_integers(load(values) * factors.to_codes) : Ints{};
}

KVFORK_INLINE void store_codes(const float* values, int count, Factors factors, int16_t* to) {
  for (int i = 0; i < count; i += 2 * kLanes)
    store_words(to + i, codes_of(values + i, factors), codes_of(values + i + kLanes, factors));
}

KVFORK_INLINE void store_codes(const float* values, int count, Factors factors, int8_t* to) {
  for (int i = 0; i < count; i += kGroup) {
    Ints codes[kGroup / kLanes];
    for (int v = 0; v < kGroup / kLanes; v++) codes[v] = codes_of(values + i + v * kLanes, factors);
    store_bytes(to + i, codes);
  }
}

// Codes within ±127. Like `to_words`, it returns their scale.
template <class Code>
KVFORK_INLINE float to_bytes(const float* values, int count, Code* to) {
  const Factors factors = factors_for(largest_of(values, count), kLargestByte);
  store_codes(values, count, factors, to);
  return factors.scale;
}

// A group's bytes, *paired*: codes 0 and 1, 2 and 3, and so on, add up to within ±128. A pair's
// products with any two unsigned bytes then add up to at most 255 × 128 in size, which 16 bits
// hold. Each pair's sum is scaled to within ±127, and rounding moves it by at most 1.
KVFORK_INLINE float to_paired_bytes(const float* values, int8_t* to) {
  const auto larger = [](Ints a, Ints b) { return a > b ? a : b; };
  Ints top{};
  for (int i = 0; i < kGroup; i += kLanes) {
    const Vec half = load(values + i) * 0.5f;  // So that no sum overflows.
    top = larger(top, larger(Ints(abs(half)), Ints(abs(half + exchange<1>(half)))));
  }
  const Factors factors = factors_for(Vec(fold<kLanes>(top, larger))[0], kLargestByte / 2);
  store_codes(values, kGroup, factors, to);
  return factors.scale;
}

inline Factors word_factors(const float* values, int count) {
  const float largest = largest_of(values, count), shrink = factors_for(largest, 1).to_codes;
  // Always 32 sums, whatever the lanes. The largest value is 1, so no square overflows.
  constexpr int kVectors = kGroup / kLanes;
  Vec squares[kVectors] = {};
  for (int i = 0; i < count; i += kGroup)
    for (int v = 0; v < kVectors; v++) {
      const Vec some = load(values + i + v * kLanes) * shrink;
      squares[v] += some * some;
    }
  for (int half = kVectors / 2; half; half /= 2)
    for (int v = 0; v < half; v++) squares[v] += squares[v + half];
  const float length = std::sqrt(fold<kLanes>(squares[0], [](Vec a, Vec b) { return a + b; })[0]);
  return factors_for(largest, length * kLargestWord > kLongest ? kLongest / length : kLargestWord);
}

inline float to_words(const float* values, int count, int16_t* to) {
  const Factors factors = word_factors(values, count);
  store_codes(values, count, factors, to);
  return factors.scale;
}

// One side's part of Winograd's correction: see `matmul/integer_tile.h`.
inline uint32_t winograd_start(const int16_t* words, int count) {
  Bits sums{};
  for (int i = 0; i < count; i += 2 * kLanes) {
    const Bits pairs = load<Bits>(words + i);
    sums -= word_products(pairs, exchange<1>(pairs));
  }
  // Each product is in both lanes of its step, so only the even lanes count.
  return fold<kLanes>(sums & (lane_numbers() % 2 - 1), [](Bits a, Bits b) { return a + b; })[0];
}

}  // namespace kvfork
