// A short causal convolution of each channel on its own.
#pragma once

#include "batch.h"
#include "weights.h"

namespace kvfork {

// Its state is its last `taps - 1` rows of inputs, the oldest first.
class Convolution {
 public:
  // A segment's rows of inputs, and at negative indices those of the state before it.
  struct Inputs {
    const float* state;
    const Matrix& rows;
    const Segment& segment;
  };

  Convolution(Weights& weights, const ConvolutionSpec& spec, int channels)
      : channels_(channels), taps_(spec.taps) {
    require(taps_ <= kMaxTaps, "a convolution may have at most 64 taps");
    const auto by_tap = [channels, taps = taps_](const float* values, float* to) {
      for (int i = 0; i < channels * taps; i++) to[i % taps * channels + i / taps] = values[i];
    };
    weight_ = weights.vector(spec.weight, channels * taps_, by_tap);
    bias_ = weights.vector(spec.bias, channels);
    zeros_ = weights.vector({}, channels);
  }

  size_t state_values() const { return size_t(channels_) * (taps_ - 1); }

  // The layer's part of a state begins with the convolution's state.
  static Inputs inputs(Addresses states, const Matrix& rows, const Segment& segment) {
    return {segment.before ? states.at<float>(*segment.before) : nullptr, rows, segment};
  }

  // Calls `take(i, values)` for each vector of one row's `count` channels from `first` on.
  template <class Take>
  KVFORK_INLINE void apply(const Inputs& inputs, int index, int first, int count,
                           const Take& take) const {
    const int taps = taps_, channels = channels_;
    const float *rows[kMaxTaps], *weight = weight_ + first, *bias = bias_ + first;
    for (int tap = 0; tap < taps; tap++) rows[tap] = row(inputs, index + 1 - taps + tap) + first;
    for (int i = 0; i < count; i += kLanes) {
      Vec sum = load(bias + i);
      for (int tap = 0; tap < taps; tap++)
        sum = fma(load_up_to(rows[tap] + i, count - i), load(weight + tap * channels + i), sum);
      take(i, sum);
    }
  }

  // Writes some channels of the state after the segment, perhaps over the one before it.
  void keep(const Inputs& inputs, Addresses states, int first, int count) const {
    float* to = states.at<float>(inputs.segment.after) + first;
    for (int index = inputs.segment.rows + 1 - taps_; index < inputs.segment.rows; index++) {
      std::memcpy(to, row(inputs, index) + first, count * sizeof(float));
      to += channels_;
    }
  }

 private:
  static constexpr int kMaxTaps = 64;

  const float* row(const Inputs& inputs, int index) const {
    if (index >= 0) return inputs.rows[inputs.segment.first_row + index];
    return inputs.state ? inputs.state + (taps_ - 1 + index) * channels_ : zeros_;
  }

  int channels_, taps_;
  const float *weight_, *bias_, *zeros_;
};

}  // namespace kvfork
