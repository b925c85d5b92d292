// How the cache stores a *token*: one head's key, then its value, then perhaps their scales.
//
// Integer tokens have a scale for the key and one for the value, so no token's outlier takes
// precision from another. In a tile, both are laid out as bfloat16 is: see `attention/tiles.h`.
#pragma once

#include "formats/rotation.h"
#include "formats/rounding.h"

namespace kvfork {

constexpr int kMaxHeadSize = 512;

// A head, with zeros up to whole groups.
struct PaddedHead {
  PaddedHead(const float* from, int width) : count(round_up(width, kGroup)) {
    copy_vectors(from, width, values);
    std::fill(values + width, values + count, 0.0f);
  }

  alignas(64) float values[kMaxHeadSize];
  const int count;
};

struct IntegerTokens {
  using Operand = int16_t;
  static constexpr int kPair = 2;

  // The sums are integers, in the registers that floats would have.
  static KVFORK_INLINE Vec dot(Bits a, Bits b, Vec sums) {
    return Vec(dot_words(Bits(sums), a, b));
  }

  // The least scale with `kBits` bits of fraction that is no smaller.
  template <int kBits>
  static Factors rounded_up(Factors exact) {
    if (!exact.to_codes) return exact;
    constexpr uint32_t kDropped = (1u << (23 - kBits)) - 1;
    const uint32_t bits = (load<uint32_t>(&exact.scale) + kDropped) & ~kDropped;
    return {1 / load<float>(&bits), load<float>(&bits)};
  }
};

// As large as 16-bit floats, so it has no room for scales. They are powers of two, and their
// exponents are the lowest bits of the key's first 16 words: the key's in the even words, the
// value's in the odd ones. That adds at most 4 to the length that `word_factors` bounds.
struct Int16Tokens : IntegerTokens {
  using Stored = int16_t;
  using Multiplied = Int16Tokens;
  static constexpr int kScaleValues = 0;
  static constexpr float kLargestValue = 8191;  // Leaves 18 bits of a sum to the weights.

  static KVFORK_INLINE Bits pairs(const Stored* at) { return load<Bits>(at); }
  static void spread(float*, int) {}

  static void encode(const float* key, const float* value, int width, Stored* token) {
    const PaddedHead k(key, width), v(value, width);
    const Factors of_key = rounded_up<0>(word_factors(k.values, k.count));
    const Factors of_value =
        rounded_up<0>(factors_for(largest_of(v.values, v.count), kLargestValue));
    store_codes(k.values, k.count, of_key, token);
    store_codes(v.values, v.count, of_value, token + width);
    const uint32_t exponents =
        (load<uint32_t>(&of_key.scale) >> 23 & 255) | load<uint32_t>(&of_value.scale) >> 23 << 16;
    for (int i = 0; i < 8; i++) {
      const uint32_t pair = load<uint32_t>(token + 2 * i);
      store(token + 2 * i, (pair & ~0x10001u) | (exponents >> (7 - i) & 0x10001u));
    }
  }

  // Of a vector of a tile's tokens, from the one at `first`.
  static KVFORK_INLINE void scales(const Stored* tile, int, int first, Vec& keys, Vec& values) {
    Bits exponents{};
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++)
      exponents += exponents + (pairs(tile + 2 * (i * kPanel + first)) & 0x10001u);
    // The exponent of NaN alone is that of infinity.
    const auto power = [](Bits bits) { return Vec(bits) + (Vec(bits) - Vec(bits)); };
    keys = power(exponents << 23), values = power(exponents >> 16 << 23);
  }
};

// Its scales are bfloat16.
struct Int8Tokens : IntegerTokens {
  using Stored = int8_t;
  using Multiplied = Int8Tokens;
  static constexpr int kScaleValues = 4;
  static constexpr float kLargestValue = kLargestByte;

  static KVFORK_INLINE Bits pairs(const Stored* at) { return bytes_as_words(at); }

  // For keys and queries alike. Keys have outliers in fixed dimensions, which would take the range.
  static void spread(float* head, int width) {
    for (int i = 0; i + kGroup <= width; i += kSlice)
      rotate(head + i, std::min(kSlice, (width - i) / kGroup * kGroup));
  }

  static void encode(const float* key, const float* value, int width, Stored* token) {
    PaddedHead heads[] = {{key, width}, {value, width}};
    spread(heads[0].values, width);
    uint16_t scales[2];
    for (int i = 0; i < 2; i++) {
      const auto& [values, count] = heads[i];
      const Factors factors = rounded_up<7>(factors_for(largest_of(values, count), kLargestByte));
      store_codes(values, count, factors, token + i * width);
      scales[i] = load<uint32_t>(&factors.scale) >> 16;
    }
    std::memcpy(token + 2 * width, scales, sizeof scales);
  }

  static KVFORK_INLINE void scales(const Stored* tile, int width, int first, Vec& keys,
                                   Vec& values) {
    const Bits both = load<Bits>(tile + 2 * width * kPanel + first * kScaleValues);
    keys = first_of_pair(both), values = second_of_pair(both);
  }
};

template <class F>
struct FloatTokens : F {
  using Multiplied = F;  // So that it shares its tiles' code with the weights.
  static constexpr int kScaleValues = 0;

  static void encode(const float* key, const float* value, int width, typename F::Stored* token) {
    for (int i = 0; i < width; i += kLanes) {
      F::narrow(token + i, load(key + i));
      F::narrow(token + width + i, load(value + i));
    }
  }
};

template <class T>
constexpr bool kIntegerTokens = std::is_base_of_v<IntegerTokens, T>;

// Calls `action` with a value of the type of a cache's tokens. `dtype` is the model's.
template <class Action>
auto with_tokens(Format dtype, bool quantised, const Action& action) {
  if (quantised) return action(Int8Tokens{});
  return with_format(dtype, [&](auto f) {
    if constexpr (kBetterAsWords<decltype(f)>) return action(Int16Tokens{});
    else return action(FloatTokens<decltype(f)>{});
  });
}

}  // namespace kvfork
