// The left side of an integer product: a row of activations, a slice at a time.
#pragma once

#include <type_traits>

#include "formats/rounding.h"
#include "formats/scales.h"

namespace kvfork {

// How a product is summed. Formats that differ only in how they are stored have the same one.
//
// A *chain* is the steps that are summed before a scale is applied. Where sums are in halves, each
// half gets two products a step, of a code less its zero and at most 127, and must end within
// ±32,767. So chains of 8 steps take codes within ±16, and chains of 4 within ±32. Larger codes
// are multiplied as words there.
template <Scaling kHow, int kChainSteps, bool kOfWords>
struct Arithmetic {
  static constexpr Scaling kScaling = kHow;
  static constexpr int kChain = kChainSteps;
  static constexpr bool kWords = kOfWords;
  // Do activations have a scale for each group? Each format gets what GGUF's own products give it.
  static constexpr bool kByGroup = kHow == Scaling::kGroup || kHow == Scaling::kGroupOffset;

  using Code = std::conditional_t<kWords, int16_t, int8_t>;

  struct alignas(64) Row {
    Code codes[kSlice];
    // What each chain's sum starts at: it undoes the weights' zero, or Winograd's extra products.
    uint32_t start[2 * kGroups];
    float scale[kGroups];
    union {
      float sum[kGroups];         // Of a group's values, for `Scales::offset`.
      int16_t code_sum[kGroups];  // Of its codes, for `Scales::minimum`.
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

// `zero` is the weights' code for 0. With `kWide`, activations have 16 bits.
template <class A, bool kWide>
void quantise_row(const float* values, int groups, int zero, void* row) {
  auto& to = *static_cast<typename A::Row*>(row);
  const int count = groups * kGroup, span = A::kByGroup ? kGroup : count;
  for (int i = 0; i < count; i += span) {
    if constexpr (kWide) to.scale[0] = to_words(values, count, to.codes);
    else to.scale[i / kGroup] = to_bytes(values + i, span, to.codes + i);
    if constexpr (A::kWords && kHalfSums) to.start[i / kGroup] = winograd_start(to.codes + i, span);
  }
  if constexpr (!A::kWords) {
    uint32_t sums[2 * kGroups];
    half_group_sums(to.codes, count, sums);
    // Sums in halves are two words, which are worked on apart.
    const auto low = [](uint32_t sum) { return kHalfSums ? int16_t(sum) : int32_t(sum); };
    const auto high = [](uint32_t sum) { return kHalfSums ? int16_t(sum >> 16) : 0; };
    const auto start = [&](int low, int high) {
      return kHalfSums ? uint16_t(-zero * low) | uint32_t(-zero * high) << 16 : -zero * low;
    };
    int total = 0;
    if (A::kScaling == Scaling::kNested) std::memset(to.code_sum, 0, sizeof to.code_sum);
    for (int g = 0; g < groups; g++) {
      const uint32_t a = sums[2 * g], b = sums[2 * g + 1];
      const int lows = low(a) + low(b), highs = high(a) + high(b);
      if (A::kScaling == Scaling::kSlice) to.start[0] = start(total += lows, 0);
      if (A::kByGroup) to.start[g] = start(lows, highs);
      if (A::kScaling == Scaling::kGroupOffset) to.sum[g] = to.scale[g] * float(lows + highs);
      if (A::kScaling == Scaling::kNested) to.code_sum[minimum_place(g)] = int16_t(lows + highs);
      if (A::kScaling != Scaling::kNestedHalves) continue;
      to.start[2 * g] = start(low(a), high(a));
      to.start[2 * g + 1] = start(low(b), high(b));
    }
  }
}

}  // namespace kvfork
