// The register tile of an integer product: a few rows against one unit of weights.
//
// Integer sums are exact, and each output takes its scales in the order of the depth. So its bits
// depend neither on the tile nor on the instruction set, wherever that has a fused multiply-add.
//
// Where words are multiplied and added by separate instructions, the multiplier is what limits
// them. Winograd's form halves its work: x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1, and
// the last two terms are summed once for a row and once for an output.
#pragma once

#include "matmul/integer_operands.h"
#include "matmul/product.h"

namespace kvfork {

constexpr int kTileRows = kAccumulators >= 16 ? 8 : 4;

// On AVX2, tiles do best to fetch a line between steps, and not a group's at once. That has not
// been timed on the other sets.
constexpr bool kSpreadsFetches = kLanes == 8;

// One unit against some rows. Tiles move `rows`, `sums` and `ahead` on.
struct IntegerProduct {
  const Plane* codes;
  const Scales* scales;
  int groups;
  const void* rows;
  float* sums;  // It adds to them. Rows are `kSumsStride` apart.
  uintptr_t ahead;
  int pace;      // It fetches this many bytes from `ahead` for each group.
  bool starved;  // One short tile has all the rows, and mostly waits for memory.
};

constexpr int kSumsStride = 2 * kPanel;

// The codes that an arithmetic takes with no unpacking.
template <class A>
using Unpacked = std::conditional_t<A::kWords, Sixteen, Packed<8>>;

namespace detail {

#define KVFORK_EACH(r, v)                                 \
  _Pragma("GCC unroll 8") for (int r = 0; r < kRows; r++) \
      _Pragma("GCC unroll 2") for (int v = 0; v < 2; v++)

KVFORK_INLINE Bits broadcast(const void* from) { return Bits{} + load<uint32_t>(from); }

template <class A, class C, int kRows>
class IntegerTile {
 public:
  static void run(IntegerProduct& p, int count) {
    const Row* rows = static_cast<const Row*>(p.rows);
    const Scales& scales = *p.scales;
    const int groups = p.groups, burst = std::max(0, ceil_div(p.pace, 64) - kSpread);
    const int rest = kSpreadsFetches ? p.pace - 64 * burst : 0;
    uintptr_t ahead = p.ahead;
    const bool starved = kRows <= 2 && p.starved;
    const int apart = starved ? 64 : 128;
    float* out = p.sums;
    for (; count; count--, rows += kRows, out += kRows * kSumsStride) {
      Sums sums, nested;
      Plane* const totals = opaque(nested);  // There are no registers to spare for them.
      if (kNested || kSpans) KVFORK_EACH(r, v) totals[r][v] = Bits{};
      if (kScaling == Scaling::kSlice) begin(sums, rows, scales, 0);
      const Plane* group = p.codes;
      for (int g = 0; g < groups; g++, group += C::kBits, ahead += rest) {
        for (int line = 0; line < burst; line++, ahead += 64) fetch_line(ahead);
        // A starved tile's even lines come from one stream, and its odd ones from the other.
        const uintptr_t even = starved ? two_streams(ahead & ~64) : ahead;
        const uintptr_t odd = starved ? two_streams(ahead | 64) : ahead + 64;
#pragma GCC unroll 2
        for (int first = 0; first < kSteps; first += A::kChain) {
          const int chain = g * (kSteps / A::kChain) + first / A::kChain;
          if (kScaling != Scaling::kSlice) begin(sums, rows, scales, chain);
          const typename A::Code* x = opaque(rows->codes + g * kGroup);
#pragma GCC unroll 8
          for (int s = first; s < first + A::kChain; s++) {
            const int begun = ceil_div(s * kSpread, kSteps),
                      end = ceil_div((s + 1) * kSpread, kSteps);
#pragma GCC unroll 4
            for (int line = begun; line < end; line++)
              fetch_line((line % 2 ? odd : even) + line / 2 * apart);
            step(sums, C::kBits == 4 ? group : opaque(group), s, x + 4 * s, s == first);
          }
          if (A::kByGroup) add_scaled(sums, rows, scales, chain, g, opaque(out));
          const Plane& multiplier = scales.multiplier[kScaling == Scaling::kNested ? g : chain];
          if (kNested) KVFORK_EACH(r, v) totals[r][v] += times(sums[r][v], multiplier[v]);
          if (kSpans)
            KVFORK_EACH(r, v) totals[r][v] += times(sums[r][v], broadcast(rows[r].start + g));
        }
        if (kSpans && (g % kSpanGroups == kSpanGroups - 1 || g + 1 == groups)) {
          add_scaled(totals, rows, scales, g / kSpanGroups, g / kSpanGroups, opaque(out));
          KVFORK_EACH(r, v) totals[r][v] = Bits{};
        }
      }
      if (kScaling == Scaling::kSlice) add_scaled(sums, rows, scales, 0, 0, out);
      if (kNested) add_nested(totals, rows, scales, out);
    }
    p.rows = rows, p.sums = out, p.ahead = ahead;
  }

 private:
  using Row = typename A::Row;
  using Sums = Plane[kRows];
  static constexpr Scaling kScaling = A::kScaling;
  static constexpr bool kNested =
      kScaling == Scaling::kNested || kScaling == Scaling::kNestedHalves;
  static constexpr bool kSpans = kScaling == Scaling::kSpan;
  static constexpr bool kWinograd = kHalfSums && A::kWords;

  // The lines that a group fetches between its steps. A plane is a line. Tall tiles come in twos or
  // more, and small codes are unpacked only for many.
  static constexpr int kSpread = !kSpreadsFetches                  ? 0
                                 : !std::is_same_v<C, Unpacked<A>> ? C::kBits + 1
                                 : !A::kWords && !A::kLarge        ? 1
                                 : kRows < kTileRows               ? C::kBits + 1
                                                                   : C::kBits / 2 + 1;

  static KVFORK_INLINE void fetch_line(uintptr_t at) {
    __builtin_prefetch(reinterpret_cast<void*>(at), 0, 2);
  }

  static KVFORK_INLINE void begin(Sums& sums, const Row* rows, const Scales& scales, int chain) {
    KVFORK_EACH(r, v) {
      if (kWinograd) sums[r][v] = broadcast(&rows[r].start[chain]) + scales.start[v];
      else if (A::kWords || A::kFromNothing) sums[r][v] = Bits{};
      else sums[r][v] = broadcast(&rows[r].start[chain]);
    }
  }

  static KVFORK_INLINE void step(Sums& sums, const Plane* group, int s, const typename A::Code* x,
                                 bool first) {
    constexpr int kStride = sizeof(Row) / sizeof(*x);
    if constexpr (A::kWords) {
      const Plane left = {group[2 * s][0], group[2 * s + 1][0]};
      const Plane right = {group[2 * s][1], group[2 * s + 1][1]};
#pragma GCC unroll 8
      for (int r = 0; r < kRows; r++) {
        Bits &a = sums[r][0], &b = sums[r][1];
        const Bits x0 = broadcast(x + r * kStride), x1 = broadcast(x + r * kStride + 2);
        if (kWinograd) {
          const Bits one = word_products(add_words(x0, left[1]), add_words(x1, left[0]));
          const Bits two = word_products(add_words(x0, right[1]), add_words(x1, right[0]));
          a = add_in_place(a, one), b = add_in_place(b, two);
        } else {
          a = dot_words(a, x0, left[0]), b = dot_words(b, x0, right[0]);
          a = dot_words(a, x1, left[1]), b = dot_words(b, x1, right[1]);
        }
      }
    } else {
      const Plane codes = {C::step(group, s, 0), C::step(group, s, 1)};
      KVFORK_EACH(r, v) {
        const Bits four = broadcast(x + r * kStride);
        Bits& sum = sums[r][v];
        if (A::kLarge) sum = dot_large_bytes(sum, codes[v], four);
        else if (first && A::kFromNothing) sum = byte_products(codes[v], four);
        else sum = dot_bytes(sum, codes[v], four);
      }
    }
  }

  // Under the weights' scale `nth`, and the rows' `own`.
  static KVFORK_INLINE void add_scaled(const Plane* sums, const Row* rows, const Scales& scales,
                                       int nth, int own, float* out) {
    const std::array<Vec, 2> scale = scales.scale[nth];
    KVFORK_EACH(r, v) {
      float* to = out + r * kSumsStride + v * kLanes;
      const Vec exact = to_floats(A::kHalves && !kSpans ? whole(sums[r][v]) : sums[r][v]);
      Vec sum = fma(exact, scale[v] * rows[r].scale[own], load(to));
      if (has_offsets(kScaling)) sum = fma(scales.offset[nth][v], splat(rows[r].sum[nth]), sum);
      store(to, sum);
    }
  }

  static KVFORK_INLINE void add_nested(const Plane* totals, const Row* rows, const Scales& scales,
                                       float* out) {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; r++) {
      // Read once, which the compiler cannot see across the stores.
      Bits code_sums[kGroups / 2];
      for (int i = 0; i < kGroups / 2; i++) code_sums[i] = broadcast(rows[r].code_sum + 2 * i);
      const Vec scale = splat(rows[r].scale[0]);
#pragma GCC unroll 2
      for (int v = 0; v < 2; v++) {
        Vec sum = to_floats(totals[r][v]) * scales.scale[0][v];
        if (kScaling == Scaling::kNested) {
          Bits least = word_products(scales.minimum[0][v], code_sums[0]);
#pragma GCC unroll 4
          for (int i = 1; i < kGroups / 2; i++)
            least = dot_words(least, scales.minimum[i][v], code_sums[i]);
          sum = fma(to_floats(least), scales.offset[0][v], sum);
        }
        float* to = out + r * kSumsStride + v * kLanes;
        store(to, fma(sum, scale, load(to)));
      }
    }
  }
};

#undef KVFORK_EACH

}  // namespace detail

// How many tiles `multiply_unit` runs.
inline int tiles_for(int rows) { return rows / kTileRows + __builtin_popcount(rows % kTileRows); }

template <class A, class C, int kRows = kTileRows>
void multiply_unit(IntegerProduct& p, int rows) {
  if (rows >= kRows) detail::IntegerTile<A, C, kRows>::run(p, rows / kRows);
  if constexpr (kRows > 1) multiply_unit<A, C, kRows / 2>(p, rows % kRows);
}

// Turns a unit's codes into bytes, once for many rows.
template <class C>
void unpack_unit(const Plane* group, int groups, const uint32_t*, Plane* __restrict to) {
  for (int g = 0; g < groups; g++, group += C::kBits)
#pragma GCC unroll 8
    for (int s = 0; s < kSteps; s++) *to++ = {C::step(group, s, 0), C::step(group, s, 1)};
}

}  // namespace kvfork
