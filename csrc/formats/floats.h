// How weights and cache are stored, and what the left side of a product with them is made of.
//
// The right side of every product is cut into panels of 16 columns. A panel's rows follow one
// another; bfloat16 interleaves each two rows, which is what both a dot-product instruction and
// a shift-and-mask widening want.
#pragma once

#include <cstddef>

#include "simd/vector.h"

namespace kvfork {

constexpr int kPanel = 16;

constexpr int ceil_div(int n, int by) { return (n + by - 1) / by; }
constexpr int round_up(int n, int to) { return ceil_div(n, to) * to; }

KVFORK_INLINE void store_operand(float* to, Vec v) { store(to, v); }
KVFORK_INLINE void store_operand(uint16_t* to, Vec v) { store(to, to_bfloat16(v)); }

// `widen(p, row)` reads one vector of row 0 or 1 of the two rows of a panel at `p`.
struct Float32 {
  using Stored = float;
  using Operand = float;
  static constexpr int kPair = 1;
  static KVFORK_INLINE Vec widen(const Stored* p, int row) { return load(p + row * kPanel); }
  static KVFORK_INLINE void narrow(Stored* to, Vec v) { store(to, v); }
};

struct Float16 {
  using Stored = uint16_t;
  using Operand = float;
  static constexpr int kPair = 1;
  static KVFORK_INLINE Vec widen(const Stored* p, int row) {
    return from_float16(load<Halves>(p + row * kPanel));
  }
  static KVFORK_INLINE void narrow(Stored* to, Vec v) { store(to, to_float16(v)); }
};

struct BFloat16 {
  using Stored = uint16_t;
#ifdef KVFORK_PAIR_DOT
  using Operand = uint16_t;
  static KVFORK_INLINE Bits pairs(const Stored* p) { return load<Bits>(p); }
  static KVFORK_INLINE Vec dot(Bits a, Bits b, Vec sums) { return pair_dot(a, b, sums); }
#else
  using Operand = float;
#endif
  static constexpr int kPair = 2;
  static KVFORK_INLINE Vec widen(const Stored* p, int row) {
    return row ? second_of_pair(load<Bits>(p)) : first_of_pair(load<Bits>(p));
  }
  static KVFORK_INLINE void narrow(Stored* to, Vec v) { store(to, to_bfloat16(v)); }
};

enum class Format { kFloat32, kFloat16, kBFloat16 };

// Calls `action` with a value of the format's type.
template <class Action>
auto with_format(Format format, const Action& action) {
  if (format == Format::kFloat32) return action(Float32{});
  return format == Format::kFloat16 ? action(Float16{}) : action(BFloat16{});
}

inline size_t stored_bytes(Format format) {
  return with_format(format, [](auto f) { return sizeof(typename decltype(f)::Stored); });
}

// `count` values in order, as float32. `to` has room for whole vectors.
inline void widen_row(Format format, const void* from, int count, float* to) {
  if (format == Format::kFloat32) return void(std::memcpy(to, from, count * sizeof(float)));
  for (int i = 0; i < count; i += kLanes) {
    const char* at = static_cast<const char*>(from) + 2 * i;
    uint16_t end[kLanes] = {};
    if (count - i < kLanes) copy_end(end, at, 2 * (count - i));
    const Halves some = count - i < kLanes ? load<Halves>(end) : load<Halves>(at);
    store(to + i, format == Format::kFloat16 ? from_float16(some)
                                             : first_of_pair(__builtin_convertvector(some, Bits)));
  }
}

template <class F>
constexpr int panel_index(int row, int column) {
  return (row / F::kPair * kPanel + column) * F::kPair + row % F::kPair;
}

}  // namespace kvfork
