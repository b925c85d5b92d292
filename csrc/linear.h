// A linear layer on weights that are packed once, in their own dtype.
#pragma once

#include <climits>
#include <vector>

#include "buffer.h"
#include "product.h"
#include "threads.h"

namespace kvfork {

// Outputs come in strips of two panels, and a strip's depth in slices whose panels fit the first
// cache level. Memory holds them in the order of use, so a step reads the weights as one stream.
template <class F>
class Linear {
 public:
  using Stored = typename F::Stored;
  using Operand = typename F::Operand;
  static constexpr int kStrip = 2 * kPanel;

  static size_t packed_size(int outputs, int inputs) {
    return size_t(round_up(outputs, kStrip)) * round_up(inputs, 2);
  }

  // `memory` is zeroed, has `packed_size` values, and outlives the layer.
  Linear(Stored* memory, int outputs, int inputs)
      : weights_(memory),
        inputs_(inputs),
        depth_(round_up(inputs, 2)),
        slice_(round_up(ceil_div(depth_, ceil_div(depth_, kMaxSlice)), 4)),
        strips_(ceil_div(outputs, kStrip)),
        bias_(size_t(strips_) * kStrip) {}

  int inputs() const { return inputs_; }

  void pack(int output, const Stored* weights) {
    for (int k0 = 0; k0 < inputs_; k0 += slice_) {
      Stored* panel = weights_ + panel_offset(output, k0);
      for (int k = 0; k < std::min(slice_, inputs_ - k0); k++)
        panel[k / 2 * kPairStride + panel_index<F>(k % 2, output % kPanel)] = weights[k0 + k];
    }
  }

  // One output's weights, as float32: an embedding that is tied to the head needs no copy.
  void unpack(int output, float* weights) const {
    const int column = output % kPanel, lane = column % kLanes;
    for (int k0 = 0; k0 < inputs_; k0 += slice_) {
      const Stored* panel = weights_ + panel_offset(output, k0) + (column - lane) * F::kPair;
      for (int k = 0; k < std::min(slice_, inputs_ - k0); k++)
        weights[k0 + k] = F::widen(panel + k / 2 * kPairStride, k % 2)[lane];
    }
  }

  void set_bias(int output, float bias) {
    bias_[output] = bias;
    biased_ = true;
  }

  // Calls `finish(target(row, column), column, values)` with each strip of each row of the result,
  // or of its columns from `begin`, which starts a strip, to `end`.
  template <class Target, class Finish>
  void run(Threads& threads, const Operand* x, ptrdiff_t stride, int rows, const Target& target,
           const Finish& finish, int begin = 0, int end = INT_MAX) const {
    if (!rows) return;
    const int first_strip = begin / kStrip;
    const int strips = ceil_div(std::min(end, strips_ * kStrip), kStrip) - first_strip;
    // Few rows wait for memory, and want many small tasks. Many rows want a band of activations
    // that stays in the second cache level while it meets several strips.
    const int wanted = 8 * threads.count();
    int bands = ceil_div(rows, kMaxBand);
    if (bands * strips < wanted / 4)
      bands = std::min(ceil_div(rows, 6), ceil_div(wanted / 4, strips));
    const int band = std::min(rows, round_up(ceil_div(rows, bands), detail::kMaxRows));
    bands = ceil_div(rows, band);
    const bool large = size_t(band) * depth_ * sizeof(Operand) > kBandBytes;
    const int width = large ? std::clamp(bands * strips / wanted, 1, kMaxWidth) : 1;
    const int groups = ceil_div(strips, width);
    threads.run(bands * groups, [&](int task, int) {
      const int row = task / groups * band, count = std::min(band, rows - row);
      const int first = first_strip + task % groups * width;
      const int last = std::min(first_strip + strips, first + width);
      alignas(64) float sums[kMaxWidth * kMaxBand * kStrip];
      // The other cores last read where the results go, and each row lies apart.
      for (int r = 0; r < count; r++)
        fetch({target(row + r, first * kStrip), kStrip * sizeof(float)});
      accumulate(x + row * stride, stride, count, first, last, sums);
      for (int strip = first; strip < last; strip++)
        for (int r = 0; r < count; r++) {
          float* values = sums + ((strip - first) * count + r) * kStrip;
          for (int i = 0; i < kStrip && biased_; i += kLanes)
            store(values + i, load(values + i) + load(&bias_[strip * kStrip + i]));
          finish(target(row + r, strip * kStrip), strip * kStrip, values);
        }
    });
  }

 private:
  static constexpr int kMaxSlice = kWeightsWoven ? kMaxDepth * 4 / sizeof(Stored) : kMaxDepth;
  // From two rows of a panel to the next two.
  static constexpr int kPairStride = 2 * (kWeightsWoven ? kStrip : kPanel);
  static constexpr int kMaxBand = 120;  // A multiple of every tile height.
  static constexpr int kMaxWidth = 6;
  static constexpr size_t kBandBytes = 288 << 10;

  int slice_depth(int k0) const { return std::min(slice_, depth_ - k0); }

  size_t panel_offset(int output, int k0) const {
    return (size_t(output / kStrip) * depth_ + k0) * kStrip +
           output % kStrip / kPanel * (kWeightsWoven ? 2 : slice_depth(k0)) * kPanel;
  }

  void accumulate(const Operand* x, ptrdiff_t stride, int rows, int first, int last,
                  float* sums) const {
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

  Stored* weights_;
  int inputs_, depth_, slice_, strips_;
  std::vector<float> bias_;
  bool biased_ = false;
};

}  // namespace kvfork
