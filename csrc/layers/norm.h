// RMS normalisation.
#pragma once

#include <cmath>

#include "simd/math.h"
#include "weights.h"

namespace kvfork {

class Norm {
 public:
  Norm(Weights& weights, const NormSpec& spec, int size) : size_(size), epsilon_(spec.epsilon) {
    require(spec.size == size, "a norm does not fit its layer");
    const auto arrange = [spec](const float* values, float* to) {
      for (int i = 0; i < spec.size; i++) to[i] = (values[i] + spec.offset) * spec.scale;
    };
    weight_ = weights.vector(spec.weight, size, arrange, spec.scale);
  }

  static std::optional<Norm> of(Weights& weights, const std::optional<NormSpec>& spec, int size) {
    return spec ? std::optional(Norm(weights, *spec, size)) : std::nullopt;
  }

  // Calls `take(i, values)` for each vector of the result. Lanes past the end are zero.
  template <class Take>
  KVFORK_INLINE void apply(const float* from, const Take& take) const {
    const int size = size_;
    const float* weight = weight_;
    const float scale = 1 / std::sqrt(dot(from, from, size) / size + epsilon_);
    for (int i = 0; i < size; i += kLanes)
      take(i, load_up_to(from + i, size - i) * scale * load(weight + i));
  }

  // `row` has room for whole vectors.
  void apply_in_place(float* row) const {
    apply(row, [&](int i, Vec values) { store(row + i, values); });
  }

  // Leaves alone whatever follows the values.
  void apply_within(float* first) const {
    apply(first, [&](int i, Vec values) { store_up_to(first + i, values, size_ - i); });
  }

 private:
  int size_;
  float epsilon_;
  const float* weight_;
};

}  // namespace kvfork
