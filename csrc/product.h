// The matrix product behind the weights, the attention scores and the attention values.
//
// Every output is one chain of multiply-adds in the order of the depth. So its bits do not
// depend on the rows beside it, nor on how the depth is cut into calls.
#pragma once

#include <algorithm>
#include <array>
#include <type_traits>
#include <utility>

#include "formats.h"

namespace kvfork {

constexpr int kMaxSegments = 16;
constexpr int kMaxDepth = 320;  // A float32 panel this deep fits the first cache level.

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
};

// Memory that the next product needs. It is fetched bit by bit, all through this one.
struct Prefetch {
  const void* start = nullptr;
  size_t bytes = 0;
};

inline void fetch(Prefetch memory) {
  for (size_t byte = 0; byte < memory.bytes; byte += 64)
    __builtin_prefetch(static_cast<const char*>(memory.start) + byte, 0, 2);
}

namespace detail {

constexpr int kPanelVectors = kPanel / kLanes;
constexpr int kMaxRows = std::min(8, kAccumulators / kPanelVectors);
constexpr int kMaxRowsOfTwoPanels = kAccumulators / (2 * kPanelVectors);

// Hides a pointer's history, so that the compiler derives no other pointers or loads from it.
template <class T>
KVFORK_INLINE T opaque(T pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// Memory serves two streams far apart faster than one. So a tile that mostly waits for its weights
// fetches the 64 KiB after the current ones, a line from each half in turn.
KVFORK_INLINE uintptr_t two_streams(uintptr_t address) {
  return (address | 0xffff) + 1 + (address & 0xffff) / 2 + (address & 64) * 512;
}

// With `kKeep`, it also leaves the panel in `widened`, as float32.
template <class F, int kRows, int kPanels, bool kKeep = false>
void tile(const Product<F>& p, uintptr_t ahead, size_t ahead_step, float* widened) {
  using Operand = typename F::Operand;
  constexpr int kVectors = kPanels * kPanelVectors;
  // Fetch as many cache lines as a turn reads. A tall tile is mostly one of several, which share
  // that.
  constexpr int kLines = kRows > 4 && kPanels == 1 ? 1 : kPanels * sizeof(typename F::Stored) / 2;
  const ptrdiff_t a_stride = p.a_stride, second = p.second_panel;
  const int segment_depth = p.segment_depth;
  float* const c = p.c;
  const ptrdiff_t c_stride = p.c_stride;

  Vec sums[kRows][kVectors];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; r++)
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; v++)
      sums[r][v] = p.accumulate ? load(c + r * c_stride + v * kLanes) : Vec{};

  // Three rows to a pointer, which is as far as an address reaches with one stride register.
  constexpr int kBases = ceil_div(kRows, 3);
  const Operand* a[kBases];
  for (int i = 0; i < kBases; i++) a[i] = p.a + 3 * i * a_stride;
  const ptrdiff_t stride_bytes = a_stride * sizeof(Operand);
  const auto row = [&](int r) {
    const char* base = reinterpret_cast<const char*>(a[r / 3]);
    return reinterpret_cast<const Operand*>(base + r % 3 * stride_bytes);
  };
  const auto* segment = p.segments;
  for (int left = p.depth; left > 0; left -= segment_depth) {
    const auto* b = *segment++;
    const Operand* const end = a[0] + std::min(left, segment_depth);
    do {
      const auto at = [&](int v) {
        return b + v / kPanelVectors * second + v % kPanelVectors * kLanes * F::kPair;
      };
#pragma GCC unroll 4
      for (int line = 0; line < kLines; line++) {
        const uintptr_t address = ahead + 64 * line;
        const bool starved = kPanels == 2 && kRows <= 3;
        __builtin_prefetch(reinterpret_cast<void*>(starved ? two_streams(address) : address), 0, 2);
      }
      ahead = opaque(ahead + ahead_step);
      if constexpr (std::is_same_v<Operand, float>) {
#pragma GCC unroll 2
        for (int k = 0; k < 2; k++) {
          // Hold the shorter side in registers.
          if constexpr (kRows >= kVectors) {
            Vec right[kVectors];
#pragma GCC unroll 8
            for (int v = 0; v < kVectors; v++) right[v] = F::widen(at(v), k);
            if constexpr (kKeep) {
#pragma GCC unroll 8
              for (int v = 0; v < kVectors; v++) store(widened + v * kLanes, right[v]);
              widened += kPanel;
            }
#pragma GCC unroll 8
            for (int r = 0; r < kRows; r++) {
              const Vec left = splat(row(r)[k]);
#pragma GCC unroll 8
              for (int v = 0; v < kVectors; v++)
                sums[r][v] = fma_in_place(left, right[v], sums[r][v]);
            }
          } else {
#pragma GCC unroll 8
            for (int v = 0; v < kVectors; v++) {
              const Vec right = F::widen(at(v), k);
#pragma GCC unroll 8
              for (int r = 0; r < kRows; r++)
                sums[r][v] = fma_in_place(splat(row(r)[k]), right, sums[r][v]);
            }
          }
          // Or the compiler keeps the pairs for their second half, and spills the sums.
          b = opaque(b);
        }
      } else {
#ifdef KVFORK_PAIR_DOT
#pragma GCC unroll 8
        for (int r = 0; r < kRows; r++) {
          const Bits left = Bits{} + load<uint32_t>(row(r));
#pragma GCC unroll 8
          for (int v = 0; v < kVectors; v++)
            sums[r][v] = pair_dot(left, load<Bits>(at(v)), sums[r][v]);
        }
#endif
      }
#pragma GCC unroll 3
      for (int i = 0; i < kBases; i++) a[i] = opaque(a[i] + 2);
      b += 2 * kPanel;
    } while (a[0] < end);
  }

#pragma GCC unroll 8
  for (int r = 0; r < kRows; r++)
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; v++) store(c + r * c_stride + v * kLanes, sums[r][v]);
}

template <class F, int kPanels, int... kRows>
constexpr auto tiles(std::integer_sequence<int, kRows...>) {
  return std::array{&tile<F, kRows + 1, kPanels>...};
}

// Runs all rows against `kPanels` panels, in tiles of nearly equal height.
template <class F, int kPanels, int kTallest>
KVFORK_INLINE void sweep(Product<F> p, int rows, uintptr_t ahead, size_t bytes) {
  static constexpr auto kTiles = tiles<F, kPanels>(std::make_integer_sequence<int, kTallest>{});
  const int passes = ceil_div(rows, kTallest), height = rows / passes, taller = rows % passes;
  const unsigned turns = p.depth / 2;
  const size_t step = (unsigned(bytes) + passes * turns - 1) / (passes * turns);
  for (int pass = 0; pass < passes; pass++) {
    const int count = height + (pass < taller);
    kTiles[count - 1](p, ahead, step, nullptr);
    p.a += count * p.a_stride;
    p.c += count * p.c_stride;
    ahead += step * turns;
  }
}

// Many rows widen a 16-bit panel once, in their first tile, rather than in every tile.
template <class F>
KVFORK_INLINE void sweep_panel(const Product<F>& p, int rows, uintptr_t ahead, size_t bytes) {
  if constexpr (sizeof(typename F::Stored) < sizeof(typename F::Operand) &&
                kMaxRows >= kPanelVectors) {
    if (rows >= 3 * kMaxRows && p.depth <= kMaxDepth) {
      alignas(64) float widened[kMaxDepth * kPanel];
      const size_t step = unsigned(bytes) * kMaxRows / (rows * p.depth / 2),
                   done = step * p.depth / 2;
      tile<F, kMaxRows, 1, true>(p, ahead, step, widened);
      const float* panel = widened;
      return sweep<Float32, 1, kMaxRows>(
          {p.a + kMaxRows * p.a_stride, p.a_stride, &panel, 0, p.depth, p.depth,
           p.c + kMaxRows * p.c_stride, p.c_stride, p.accumulate},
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
  if (panels == 2 && (rows <= kMaxRowsOfTwoPanels || kPanelVectors == 1))
    return sweep<F, 2, kMaxRowsOfTwoPanels>(p, rows, ahead, next.bytes);
  sweep_panel(p, rows, ahead, next.bytes / panels);
  if (panels == 1) return;
  const typename F::Stored* moved[kMaxSegments];
  for (int s = 0; s * p.segment_depth < p.depth; s++) moved[s] = p.segments[s] + p.second_panel;
  p.segments = moved;
  p.c += kPanel;
  sweep_panel(p, rows, ahead + next.bytes / 2, next.bytes / 2);
}

}  // namespace kvfork
