// A rotation of a slice that spreads each value over all of it: signs, then Hadamard's transform.
//
// Rotating both weights and activations leaves their product as it was, and leaves no outlier to
// take up the range of the codes.
#pragma once

#include <cmath>

#include "formats/codes.h"

namespace kvfork {

// Or values that are all alike would become one outlier.
inline void flip_signs(float* values, int count) {
  static constexpr auto kSigns = [] {
    std::array<uint32_t, kSlice> signs{};
    uint32_t state = 1;
    for (uint32_t& sign : signs) sign = (state = state * 1664525u + 1013904223u) & 0x80000000u;
    return signs;
  }();
  for (int i = 0; i < count; i += kLanes)
    store(values + i, load<Bits>(values + i) ^ load<Bits>(&kSigns[i]));
}

template <int kDistance = 1>
KVFORK_INLINE Vec hadamard_of_lanes(Vec v) {
  if constexpr (kDistance == kLanes) {
    return v;
  } else {
    const Bits signs = (lane_numbers() / kDistance) << 31;
    return hadamard_of_lanes<2 * kDistance>(exchange<kDistance>(v) + Vec(Bits(v) ^ signs));
  }
}

// It is its own inverse. A short slice is cut into powers of two.
inline void hadamard(float* values, int count) {
  for (int size = kSlice; size >= kGroup; size /= 2) {
    if (!(count & size)) continue;
    const float factor = 1 / std::sqrt(float(size));
    for (int i = 0; i < size; i += kLanes)
      store(values + i, hadamard_of_lanes(load(values + i) * factor));
    for (int distance = kLanes; distance < size; distance *= 2)
      for (int n = 0; n < size / 2; n += kLanes) {
        float* first = values + n + (n & -distance);
        const Vec a = load(first), b = load(first + distance);
        store(first, a + b);
        store(first + distance, a - b);
      }
    values += size;
  }
}

inline void rotate(float* values, int count) {
  flip_signs(values, count);
  hadamard(values, count);
}

inline void rotate_back(float* values, int count) {
  hadamard(values, count);
  flip_signs(values, count);
}

}  // namespace kvfork
