// The matrix product behind the weights, the attention scores and the attention values.
//
// Every output is one chain of multiply-adds in the order of the depth. So its bits do not
// depend on the rows beside it, nor on how the depth is cut into calls.
#pragma once

#include <algorithm>
#include <array>
#include <type_traits>
#include <utility>

#include "formats/floats.h"
#include "simd/fetch.h"

namespace kvfork {

constexpr int kMaxSegments = 16;
constexpr int kMaxDepth = 320;  // A float32 panel this deep fits the first cache level.

// Where a vector spans a panel, every tile reads both panels of a layer's strip. They then
// alternate, two rows at a time, so that memory is read in the order of its addresses.
constexpr bool kWeightsWoven = kLanes == kPanel;

// C (+)= A x B, where B is one or two panels, each of which may lie in several segments.
template <class F>
struct Product {
  const typename F::Operand* a;
  ptrdiff_t a_stride;
  const typename F::Stored* const* segments;
  ptrdiff_t second_panel;    // Its distance from the first.
  int segment_depth, depth;  // Both even.
  float* c;
  ptrdiff_t c_stride;
  bool accumulate;
  FetchQueue* queue = nullptr;  // It takes a step for every 16 of a tile's depth.
};

namespace detail {

constexpr int kPanelVectors = kPanel / kLanes;
constexpr int kMaxRows = std::min(8, kAccumulators / kPanelVectors);
constexpr int kMaxRowsOfTwoPanels = kAccumulators / (2 * kPanelVectors);

// Hides an address's history, so that the compiler derives no other addresses or loads from it.
template <class T>
KVFORK_INLINE T opaque(T pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// Unless its panels are woven, a starved tile does best with two streams far apart. It fetches the
// 64 KiB after its weights, a line from each half in turn.
KVFORK_INLINE uintptr_t two_streams(uintptr_t address) {
  return (address | 0xffff) + 1 + (address & 0xffff) / 2 + (address & 64) * 512;
}

// Runs `count` tiles, one below the other. With `kKeep`, it leaves the panel in `widened`, as
// float32. A `kStarved` tile mostly waits for its weights.
template <class F, int kRows, int kPanels, bool kKeep = false, bool kStarved = false,
          bool kWoven = false>
void tile(const Product<F>& p, int count, uintptr_t ahead, size_t ahead_step, float* widened) {
  using Operand = typename F::Operand;
  constexpr int kVectors = kPanels * kPanelVectors;
  // Fetch as many cache lines as a turn reads. A tall tile is mostly one of several, which share
  // that.
  constexpr int kLines = kWoven != kWeightsWoven     ? 0
                         : kRows > 4 && kPanels == 1 ? 1
                                                     : kPanels * sizeof(typename F::Stored) / 2;
  using Stored = typename F::Stored;
  const ptrdiff_t stride = p.a_stride * sizeof(Operand);
  ptrdiff_t strides[] = {0, stride, 2 * stride};
  const ptrdiff_t second = kWoven ? 2 * kPanel : p.second_panel;
  constexpr int kTurnSize = (kWoven ? 4 : 2) * kPanel;
  const Operand* top = p.a;
  float* c = p.c;
  do {
    Vec sums[kRows][kVectors];
    const auto each_sum = [&](auto action) __attribute__((always_inline)) {
      float* at = c;
#pragma GCC unroll 8
      for (int r = 0; r < kRows; r++, at = opaque(at + p.c_stride))
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; v++) action(at + v * kLanes, sums[r][v]);
      return at;
    };
    if (p.accumulate) each_sum([](float* at, Vec& sum) { sum = load(at); });
    else each_sum([](float*, Vec& sum) { sum = Vec{}; });

    // Three rows to a pointer, which is as far as an address reaches with one stride register.
    constexpr int kBases = ceil_div(kRows, 3);
    const Operand* a[kBases];
    for (int i = 0; i < kBases; i++) a[i] = top + 3 * i * p.a_stride;
    const Stored* b;
    // A turn takes two steps of the depth.
    const auto turns = [&](auto many) __attribute__((always_inline)) {
      constexpr int kTurns = many;
#pragma GCC unroll 2
      for (int turn = 0; turn < kTurns; turn++) {
        const auto left = [&](int r, int k) {
          return reinterpret_cast<const Operand*>(
              reinterpret_cast<const char*>(a[r / 3] + 2 * turn + k) + strides[r % 3]);
        };
        const auto right = [&](int v) {
          return b + (turn * kTurnSize + v % kPanelVectors * kLanes * F::kPair) +
                 v / kPanelVectors * second;
        };
#pragma GCC unroll 4
        for (int line = 0; line < kLines; line++) {
          uintptr_t address = ahead + 64 * line;
          if (kStarved && !kWoven) address = two_streams(address);
          __builtin_prefetch(reinterpret_cast<void*>(address), 0, kStarved && kWoven ? 3 : 2);
        }
        ahead = opaque(ahead + ahead_step);
        if constexpr (std::is_same_v<Operand, float>) {
#pragma GCC unroll 2
          for (int k = 0; k < 2; k++) {
            // Or the compiler spends a register on each sum of a stride and an offset.
            for (int i : {1, 2}) strides[i] = opaque(strides[i]);
            // Hold the shorter side in registers.
            if constexpr (kRows >= kVectors) {
              Vec held[kVectors];
#pragma GCC unroll 8
              for (int v = 0; v < kVectors; v++) held[v] = F::widen(right(v), k);
              if constexpr (kKeep) {
#pragma GCC unroll 8
                for (int v = 0; v < kVectors; v++)
                  store(widened + (2 * turn + k) * kPanel + v * kLanes, held[v]);
              }
#pragma GCC unroll 8
              for (int r = 0; r < kRows; r++) {
                const Vec one = splat(*left(r, k));
#pragma GCC unroll 8
                for (int v = 0; v < kVectors; v++)
                  sums[r][v] = fma_in_place(one, held[v], sums[r][v]);
              }
            } else {
#pragma GCC unroll 8
              for (int v = 0; v < kVectors; v++) {
                const Vec one = F::widen(right(v), k);
#pragma GCC unroll 8
                for (int r = 0; r < kRows; r++)
                  sums[r][v] = fma_in_place(splat(*left(r, k)), one, sums[r][v]);
              }
            }
            // Or the compiler keeps the pairs for their second half, and spills the sums.
            b = opaque(b);
          }
        } else {
          Bits held[kVectors];
#pragma GCC unroll 8
          for (int v = 0; v < kVectors; v++) held[v] = F::pairs(right(v));
#pragma GCC unroll 8
          for (int r = 0; r < kRows; r++) {
            const Bits pair = Bits{} + load<uint32_t>(left(r, 0));
#pragma GCC unroll 8
            for (int v = 0; v < kVectors; v++) sums[r][v] = F::dot(pair, held[v], sums[r][v]);
          }
        }
      }
#pragma GCC unroll 3
      for (int i = 0; i < kBases; i++) a[i] = opaque(a[i] + 2 * kTurns);
      b += kTurns * kTurnSize;
      if constexpr (kKeep) widened += 2 * kTurns * kPanel;
    };
    const auto* segment = p.segments;
    const Operand* const last = top + p.depth;
    do {
      b = *segment++;
      if (!kWoven && p.queue)
        for (int k = 0; k < p.segment_depth; k += kPanel) p.queue->step();
      const Operand* const end = std::min(last, a[0] + p.segment_depth);
      const Operand* const whole = end - size_t(end - a[0]) % 4;
      while (a[0] < whole) turns(std::integral_constant<int, 2>{});
      while (__builtin_expect(a[0] < end, false)) turns(std::integral_constant<int, 1>{});
    } while (a[0] < last);
    c = each_sum([](float* at, Vec& sum) { store(at, sum); });
    top += kRows * p.a_stride;
  } while (--count);
}

template <class F, int kPanels, bool kStarved, bool kWoven, int... kRows>
constexpr auto tiles(std::integer_sequence<int, kRows...>) {
  return std::array{&tile<F, kRows + 1, kPanels, false, kStarved, kWoven>...};
}

// Runs all rows against `kPanels` panels, in tiles of nearly equal height.
template <class F, int kPanels, int kTallest, bool kStarved = false, bool kWoven = false>
KVFORK_INLINE void sweep(Product<F> p, int rows, uintptr_t ahead, size_t bytes) {
  static constexpr auto kTiles =
      tiles<F, kPanels, kStarved, kWoven>(std::make_integer_sequence<int, kTallest>{});
  const int passes = ceil_div(rows, kTallest), height = rows / passes, taller = rows % passes;
  const unsigned turns = p.depth / 2;
  const size_t step = (unsigned(bytes) + passes * turns - 1) / (passes * turns);
  if (taller) {
    kTiles[height](p, taller, ahead, step, nullptr);
    p.a += taller * (height + 1) * p.a_stride;
    p.c += taller * (height + 1) * p.c_stride;
  }
  kTiles[height - 1](p, passes - taller, ahead + taller * turns * step, step, nullptr);
}

// Many rows widen a 16-bit panel once, in their first tile, rather than in every tile.
template <class F>
KVFORK_INLINE void sweep_panel(const Product<F>& p, int rows, uintptr_t ahead, size_t bytes) {
  if constexpr (sizeof(typename F::Stored) == 2 && sizeof(typename F::Operand) == 4 &&
                kMaxRows >= kPanelVectors) {
    if (rows >= 3 * kMaxRows && p.depth <= kMaxDepth) {
      alignas(64) float widened[kMaxDepth * kPanel];
      const size_t step = unsigned(bytes) * kMaxRows / (rows * p.depth / 2),
                   done = step * p.depth / 2;
      tile<F, kMaxRows, 1, true>(p, 1, ahead, step, widened);
      const float* panel = widened;
      return sweep<Float32, 1, kMaxRows>(
          {p.a + kMaxRows * p.a_stride, p.a_stride, &panel, 0, p.depth, p.depth,
           p.c + kMaxRows * p.c_stride, p.c_stride, p.accumulate, p.queue},
          rows - kMaxRows, ahead + done, bytes - done);
    }
  }
  sweep<F, 1, kMaxRows>(p, rows, ahead, bytes);
}

}  // namespace detail

template <class F>
void multiply(Product<F> p, int rows, int panels, Prefetch next = {}) {
  using namespace detail;
  // Fetching what is already in cache is the cheapest way to fetch nothing.
  const auto ahead = reinterpret_cast<uintptr_t>(next.bytes ? next.start : p.segments[0]);
  if (panels == 1) return sweep_panel(p, rows, ahead, next.bytes);
  if (rows <= kMaxRowsOfTwoPanels || kPanelVectors == 1)
    return sweep<F, 2, kMaxRowsOfTwoPanels>(p, rows, ahead, next.bytes);

  // A few rows more than a tile meet both panels at once: two half tiles would have too few sums.
  const int tall = rows <= kMaxRows + kMaxRowsOfTwoPanels ? std::min(rows, kMaxRows) : rows;
  const size_t bytes = next.bytes * tall / (2 * rows);
  sweep_panel(p, tall, ahead, bytes);
  const typename F::Stored* moved[kMaxSegments];
  for (int s = 0; s * p.segment_depth < p.depth; s++) moved[s] = p.segments[s] + p.second_panel;
  Product<F> second = p;
  second.segments = moved;
  second.c += kPanel;
  sweep_panel(second, tall, ahead + bytes, bytes);
  if (tall == rows) return;
  p.a += tall * p.a_stride;
  p.c += tall * p.c_stride;
  sweep<F, 2, kMaxRowsOfTwoPanels>(p, rows - tall, ahead + 2 * bytes, next.bytes - 2 * bytes);
}

// A product with a strip of a layer's weights, which come from memory.
template <class F>
void multiply_weights(const Product<F>& p, int rows, Prefetch next) {
  using namespace detail;
  const auto ahead = reinterpret_cast<uintptr_t>(next.start);
  if constexpr (kWeightsWoven) {
    if (rows > kMaxRows) return sweep<F, 2, kMaxRows, false, true>(p, rows, ahead, next.bytes);
    constexpr int kLead = 8192;  // In bytes.
    sweep<F, 2, kMaxRows, true, true>(p, rows, reinterpret_cast<uintptr_t>(p.segments[0]) + kLead,
                                      p.depth * 2 * kPanel * sizeof(typename F::Stored));
  } else {
    constexpr int kStarvedRows = std::min(3, kMaxRowsOfTwoPanels);
    if (rows <= kStarvedRows) return sweep<F, 2, kStarvedRows, true>(p, rows, ahead, next.bytes);
    multiply(p, rows, 2, next);
  }
}

}  // namespace kvfork
