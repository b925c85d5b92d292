// The left side of an integer product: a row of activations, a slice at a time.
#pragma once

#include <type_traits>

#include "formats/rounding.h"
#include "formats/scales.h"

namespace kvfork {

enum class Codes { kSmall, kLarge, kWords };

// How a product is summed. Formats that differ only in how they are stored have the same one.
//
// A *chain* is the steps that are summed before a scale is applied. Where sums are in halves, each
// half gets two products a step, of a code less its zero and at most 127, and must end within
// ±32,767. So chains of 8 steps take codes within ±16, and chains of 4 within ±32. Larger codes
// leave the halves after each step, and take paired activations.
template <Scaling kHow, int kChainSteps, Codes kOf>
struct Arithmetic {
  static constexpr Scaling kScaling = kHow;
  static constexpr int kChain = kChainSteps;
  static constexpr bool kWords = kOf == Codes::kWords, kLarge = kOf == Codes::kLarge;
  static constexpr bool kHalves = kHalfSums && kOf == Codes::kSmall;
  // Do activations have a scale for each group? Each format gets what GGUF's own products give it.
  static constexpr bool kByGroup = halves_of(kHow) <= 2;
  // Do chains start from nothing? Their formats have a zero of 0, and offsets.
  static constexpr bool kFromNothing = kHow == Scaling::kNested || kHow == Scaling::kSpan;
  static_assert(!kHalfSums || !kLarge || kByGroup, "only groups are paired");

  using Code = std::conditional_t<kWords, int16_t, int8_t>;

  struct alignas(64) Row {
    Code codes[kSlice];
    // What each chain's sum starts at: it undoes the weights' zero, or Winograd's extra products.
    // For `Scaling::kSpan`, each group's multiplier instead.
    uint32_t start[2 * kGroups];
    float scale[kGroups];
    union {
      float sum[kGroups << (kHow == Scaling::kHalfOffset)];  // Of values, for `Scales::offset`.
      int16_t code_sum[kGroups];  // Of a group's codes, for `Scales::minimum`.
    };
  };
};

// The sum of each half of a group of bytes, in the form that `dot_bytes` gives.
KVFORK_INLINE void half_group_sums(const int8_t* codes, int count, uint32_t* to) {
  for (int i = 0; i < count; i += 4 * kLanes) {
    const Bits sums = fold<4>(byte_products(Bits{} + 0x01010101u, load<Bits>(codes + i)),
                              [](Bits a, Bits b) { return kHalfSums ? add_words(a, b) : a + b; });
    for (int lane = 0; lane < kLanes; lane += 4) *to++ = sums[lane];
  }
}

// What a row of bytes needs beside its codes and scales.
template <class A>
KVFORK_INLINE void sum_row(typename A::Row& row, int groups, int zero) {
  uint32_t sums[2 * kGroups];
  half_group_sums(row.codes, groups * kGroup, sums);
  // Sums in halves are two words, which are worked on apart.
  const auto low = [](uint32_t sum) { return kHalfSums ? int16_t(sum) : int32_t(sum); };
  const auto high = [](uint32_t sum) { return kHalfSums ? int16_t(sum >> 16) : 0; };
  const auto start = [&](int low, int high) -> uint32_t {
    if (!A::kHalves) return -zero * (low + high);
    return uint16_t(-zero * low) | uint32_t(-zero * high) << 16;
  };
  int total = 0, weighted = 0;
  if (A::kScaling == Scaling::kNested) std::memset(row.code_sum, 0, sizeof row.code_sum);
  for (int g = 0; g < groups; g++) {
    const uint32_t a = sums[2 * g], b = sums[2 * g + 1];
    const int lows = low(a) + low(b), highs = high(a) + high(b);
    total += lows + highs;
    if (halves_of(A::kScaling) == 2) row.start[g] = start(lows, highs);
    if (A::kScaling == Scaling::kGroupOffset) row.sum[g] = row.scale[g] * float(lows + highs);
    if (A::kScaling == Scaling::kNested) row.code_sum[minimum_place(g)] = int16_t(lows + highs);
    if (A::kScaling == Scaling::kSpan) {
      weighted = (g % kSpanGroups ? weighted : 0) + (lows + highs) * int16_t(row.start[g]);
      row.sum[g / kSpanGroups] = row.scale[g / kSpanGroups] * float(weighted);
    }
    if constexpr (A::kScaling == Scaling::kHalfOffset) {
      row.sum[2 * g] = row.scale[g] * float(low(a) + high(a));
      row.sum[2 * g + 1] = row.scale[g] * float(low(b) + high(b));
    }
    if (A::kScaling != Scaling::kNestedHalves && halves_of(A::kScaling) > 1) continue;
    row.start[2 * g] = start(low(a), high(a));
    row.start[2 * g + 1] = start(low(b), high(b));
  }
  if (A::kScaling == Scaling::kSlice) row.start[0] = start(total, 0);
}

// Each group has a scale of its own, as a whole multiple of its span's, so that a span's sums add
// up as integers. They end within 4 x 32 x 15 x 127 x `kMost`, which is under 2^30.
template <class A>
KVFORK_INLINE void to_span_bytes(const float* values, int groups, typename A::Row& to) {
  constexpr int kMost = 4096;
  for (int first = 0; first < groups; first += kSpanGroups) {
    const int count = std::min(kSpanGroups, groups - first);
    const Factors span =
        factors_for(largest_of(values + first * kGroup, count * kGroup), kLargestByte * kMost);
    to.scale[first / kSpanGroups] = span.scale;
    for (int g = first; g < first + count; g++) {
      const float top = span.to_codes ? largest_of(values + g * kGroup, kGroup) * span.to_codes : 0;
      const int times = std::min(kMost, int(top / kLargestByte) + 1);
      store_codes(values + g * kGroup, kGroup, {span.to_codes / float(times)},
                  to.codes + g * kGroup);
      to.start[g] = times * (kHalfSums ? 0x10001 : 1);
    }
  }
}

// `zero` is the weights' code for 0.
template <class A>
void quantise_row(const float* values, int groups, int zero, void* row) {
  auto& to = *static_cast<typename A::Row*>(row);
  const int count = groups * kGroup;
  if constexpr (A::kWords) {
    to.scale[0] = to_words(values, count, to.codes);
    if (kHalfSums) to.start[0] = winograd_start(to.codes, count);
  } else {
    if (A::kScaling == Scaling::kSpan) to_span_bytes<A>(values, groups, to);
    else if (!A::kByGroup) to.scale[0] = to_bytes(values, count, to.codes);
    // Every instruction set pairs these, so that they all give the same bits.
    for (int g = 0, i = 0; A::kByGroup && g < groups; g++, i += kGroup)
      to.scale[g] = A::kLarge ? to_paired_bytes(values + i, to.codes + i)
                              : to_bytes(values + i, kGroup, to.codes + i);
    sum_row<A>(to, groups, zero);
  }
}

}  // namespace kvfork
