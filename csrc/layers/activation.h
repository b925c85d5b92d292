// Joins the gate of a feed-forward with its values.
#pragma once

#include "simd/math.h"
#include "weights.h"

namespace kvfork {

KVFORK_INLINE Vec activate(const Activation& activation, Vec gate, Vec value) {
  if (activation.kind == Activation::kSilu) return silu(gate) * value;
  if (activation.kind == Activation::kGelu) return gelu(gate) * value;
  const Vec limit = splat(activation.limit);
  gate = gate > limit ? limit : gate;
  value = value > limit ? limit : value < -limit ? -limit : value;
  return times_sigmoid(gate, gate * activation.alpha) * (value + 1.0f);
}

// Gate and up alternate by panel, so that a strip has both sides of its activations.
inline std::vector<Weights::Part> gate_and_up(const LinearSpec& gate, const LinearSpec& up) {
  require(gate.outputs == up.outputs, "a matrix does not fit its layer");
  return {{gate, 0, true}, {up, kPanel, true}};
}

// For a layer of `gate_and_up`.
struct ActivateSink {
  Activation activation;
  const Operands& to;

  const void* target(int row, int column) const { return to.at(row, column / 2); }
  void finish(int row, int column, const float* values) const {
    for (int i = 0; i < kPanel; i += kLanes)
      to.set(row, column / 2 + i,
             activate(activation, load(values + i), load(values + kPanel + i)));
  }
};

}  // namespace kvfork
