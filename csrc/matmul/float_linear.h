// A linear layer on float weights that are packed once, in their own dtype.
#pragma once

#include "matmul/linear.h"

namespace kvfork {

// A strip's depth comes in slices whose panels fit the first cache level. Memory holds them in the
// order of use, so a step reads the weights as one stream.
template <class F>
class FloatLinear final : public Linear {
 public:
  using Stored = typename F::Stored;
  using Operand = typename F::Operand;

  // `arena` outlives the layer.
  FloatLinear(Arena& arena, int outputs, int inputs)
      : Linear(outputs, inputs, detail::kMaxRows, inputs * sizeof(Operand)),
        depth_(round_up(inputs, 2)),
        slice_(round_up(ceil_div(depth_, ceil_div(depth_, kMaxSlice)), 4)),
        weights_(arena.take<Stored>(size_t(round_up(outputs, kStrip)) * depth_)) {}

  size_t source_bytes(int) const override { return inputs * sizeof(Stored); }

  void pack(int output, const void* values) override {
    const Stored* weights = static_cast<const Stored*>(values);
    for (int k0 = 0; k0 < inputs; k0 += slice_) {
      Stored* panel = weights_ + panel_offset(output, k0);
      for (int k = 0; k < std::min(slice_, inputs - k0); k++)
        panel[k / 2 * kPairStride + panel_index<F>(k % 2, output % kPanel)] = weights[k0 + k];
    }
  }

  void unpack(int output, float* weights) const override {
    const int column = output % kPanel, lane = column % kLanes;
    for (int k0 = 0; k0 < inputs; k0 += slice_) {
      const Stored* panel = weights_ + panel_offset(output, k0) + (column - lane) * F::kPair;
      for (int k = 0; k < std::min(slice_, inputs - k0); k++)
        weights[k0 + k] = F::widen(panel + k / 2 * kPairStride, k % 2)[lane];
    }
  }

 private:
  static constexpr int kMaxSlice = kWeightsWoven ? kMaxDepth * 4 / sizeof(Stored) : kMaxDepth;
  // From two rows of a panel to the next two.
  static constexpr int kPairStride = 2 * (kWeightsWoven ? kStrip : kPanel);

  int slice_depth(int k0) const { return std::min(slice_, depth_ - k0); }

  size_t panel_offset(int output, int k0) const {
    return (size_t(output / kStrip) * depth_ + k0) * kStrip +
           output % kStrip / kPanel * (kWeightsWoven ? 2 : slice_depth(k0)) * kPanel;
  }

  void multiply(const Operands& operands, int row, int rows, int first, int last,
                float* sums) const override {
    const Operand* x = static_cast<const Operand*>(operands.at(row, 0));
    const ptrdiff_t stride = operands.stride();
    for (int k0 = 0; k0 < depth_; k0 += slice_)
      for (int strip = first; strip < last; strip++) {
        int next_strip = strip + 1, next_k0 = k0;
        if (next_strip == last) {
          const bool done = k0 + slice_ >= depth_;
          next_strip = done ? last : first;
          next_k0 = done ? 0 : k0 + slice_;
        }
        const Prefetch next{weights_ + panel_offset(next_strip * kStrip, next_k0),
                            slice_depth(next_k0) * kStrip * sizeof(Stored)};
        const Stored* panel = weights_ + panel_offset(strip * kStrip, k0);
        const int depth = slice_depth(k0);
        multiply_weights<F>({x + k0, stride, &panel, depth * kPanel, depth, depth,
                             sums + (strip - first) * rows * kStrip, kStrip, k0 > 0},
                            rows, next);
      }
  }

  const int depth_, slice_;
  Stored* const weights_;
};

}  // namespace kvfork
