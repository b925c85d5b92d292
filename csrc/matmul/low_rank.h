// One adapter's part of a linear layer: y += B (A x). Each output stays one chain, so a row's bits
// do not depend on the rows beside it.
#pragma once

#include <memory>

#include "matmul/mixed_linear.h"

namespace kvfork {

// Of one of the matrices that a layer fuses.
struct LoraFactors {
  const float *a, *b;  // [rank, input] and [output, rank]
  int rank, inputs, outputs;
  float scale;
  Placement place = {};
};

class LowRank {
 public:
  virtual ~LowRank() = default;

  // The parts' ranks, end to end: the columns of A x.
  virtual int width() const = 0;

  // It takes this much zeroed memory, which must outlive it.
  virtual size_t bytes() const = 0;
  virtual void pack(const std::vector<LoraFactors>& parts, char* memory) = 0;

  // At most `kShrunkRows` rows of `x`, into the same rows of `shrunk`.
  static constexpr int kShrunkRows = 8;
  virtual void shrink(const Operands& x, int row, int rows, const Operands& shrunk) const = 0;

  // Adds to the sums of one strip, which are [row][column].
  virtual void expand(const Operands& shrunk, int row, int rows, int strip, float* sums) const = 0;
  virtual Prefetch of_strips(int first, int last) const = 0;
};

template <class F>
class PackedLowRank final : public LowRank {
 public:
  using Stored = typename F::Stored;
  using Operand = typename F::Operand;

  PackedLowRank(const std::vector<LoraFactors>& parts, int outputs, int inputs)
      : depth_(round_up(inputs, 2)), panels_(round_up(outputs, kStrip) / kPanel + 1) {
    for (const LoraFactors& part : parts) {
      const int stop = width_ + round_up(part.rank, 2);
      for (int row = 0; row < part.outputs; row++) {
        Panel& panel = panels_[part.place.output(row) / kPanel];
        if (!panel.stop) panel.start = width_;
        panel.stop = stop;
      }
      width_ = stop;
    }
    size_t offset = size_t(round_up(width_, kPanel)) * depth_;
    for (Panel& panel : panels_) panel.offset = std::exchange(offset, offset + panel.size());
  }

  int width() const override { return width_; }
  size_t bytes() const override { return panels_.back().offset * sizeof(Stored); }

  void pack(const std::vector<LoraFactors>& parts, char* memory) override {
    values_ = reinterpret_cast<Stored*>(memory);
    int first = 0;
    for (const LoraFactors& part : parts) {
      for (int r = 0, column = first; r < part.rank; r++, column++)
        pack_column(part.a + size_t(r) * part.inputs, part.inputs, 1,
                    values_ + size_t(column / kPanel) * kPanel * depth_, column % kPanel);
      for (int row = 0; row < part.outputs; row++) {
        const int output = part.place.output(row);
        const Panel& panel = panels_[output / kPanel];
        pack_column(part.b + size_t(row) * part.rank, part.rank, part.scale,
                    values_ + panel.offset + (first - panel.start) * kPanel, output % kPanel);
      }
      first += round_up(part.rank, 2);
    }
  }

  void shrink(const Operands& x, int row, int rows, const Operands& shrunk) const override {
    const ptrdiff_t size = ptrdiff_t(depth_) * kPanel;
    for (int column = 0; column < width_; column += kStrip) {
      alignas(64) float sums[kShrunkRows * kStrip];
      const Stored* panel = values_ + ptrdiff_t(column) * depth_;
      const int panels = column + kPanel < width_ ? 2 : 1;
      multiply<F>({static_cast<const Operand*>(x.at(row, 0)), x.stride(), &panel, size, depth_,
                   depth_, sums, kStrip, false},
                  rows, panels);
      for (int r = 0; r < rows; r++)
        for (int i = 0; i < panels * kPanel; i += kLanes)
          shrunk.set(row + r, column + i, load(sums + r * kStrip + i));
    }
  }

  void expand(const Operands& shrunk, int row, int rows, int strip, float* sums) const override {
    const Panel* const both = &panels_[2 * strip];
    const int together = both[0].start == both[1].start && both[0].stop == both[1].stop ? 2 : 1;
    for (int half = 0; half < 2; half += together) {
      const Panel& panel = both[half];
      const Stored* values = values_ + panel.offset;
      if (const int depth = panel.stop - panel.start)
        multiply<F>({static_cast<const Operand*>(shrunk.at(row, panel.start)), shrunk.stride(),
                     &values, panel.size(), depth, depth, sums + half * kPanel, kStrip, true},
                    rows, together);
    }
  }

  Prefetch of_strips(int first, int last) const override {
    const size_t start = panels_[2 * first].offset;
    return {values_ + start, (panels_[2 * last].offset - start) * sizeof(Stored)};
  }

 private:
  // Of B. It has only the columns of A x that its outputs' matrices use.
  struct Panel {
    int start = 0, stop = 0;
    size_t offset = 0;

    int size() const { return (stop - start) * kPanel; }
  };

  static void pack_column(const float* values, int count, float scale, Stored* panel, int column) {
    for (int first = 0; first < count; first += kLanes) {
      Stored some[kLanes];
      F::narrow(some, load_up_to(values + first, count - first) * scale);
      for (int k = 0; k < std::min(kLanes, count - first); k += F::kPair)
        std::memcpy(panel + panel_index<F>(first + k, column), some + k, F::kPair * sizeof(Stored));
    }
  }

  const int depth_;
  int width_ = 0;
  std::vector<Panel> panels_;  // With an empty one after the last.
  Stored* values_ = nullptr;   // The panels of A, and then those of B.
};

}  // namespace kvfork
