// A linear layer that fuses matrices of different formats.
#pragma once

#include <memory>
#include <optional>

#include "matmul/linear.h"

namespace kvfork {

// Where a matrix's outputs go among those of a layer that fuses several.
struct Placement {
  int offset = 0;
  bool alternating = false;  // It takes every other panel.

  int output(int row) const { return offset + row + (alternating ? row / kPanel * kPanel : 0); }
};

// Each matrix wants its own form of the activations, so `prepare` runs them one after another, and
// `multiply` only hands on their results.
class MixedLinear final : public Linear {
 public:
  struct Part {
    std::unique_ptr<Linear> linear;
    Placement place;
  };

  MixedLinear(std::vector<Part> parts, int outputs, int inputs)
      : Linear(outputs, inputs, 1, 0),
        parts_(std::move(parts)),
        sources_(round_up(outputs, kStrip)) {
    for (const Part& part : parts_)
      for (int row = 0; row < part.linear->outputs; row++)
        sources_[part.place.output(row)] = {part.linear.get(), row};
    for (size_t output = 0; output < sources_.size(); output++)
      if (!sources_[output].linear) gaps_.push_back(int(output));
  }

  size_t source_bytes(int output) const override {
    return sources_[output].linear->source_bytes(sources_[output].row);
  }
  void pack(int output, const void* values) override {
    sources_[output].linear->pack(sources_[output].row, values);
  }
  void unpack(int output, float* weights) const override {
    sources_[output].linear->unpack(sources_[output].row, weights);
  }

  bool prepares_for_others() const override { return false; }

  void prepare(Threads& threads, const Operands& x, int first_row, int rows, int begin,
               int end) const override {
    Matrix& results = x.prepared.results;
    results.reshape(first_row + rows, outputs);
    for (int row = first_row; row < first_row + rows; row++)
      for (int gap : gaps_) results[row][gap] = 0;
    for (const Part& part : parts_)
      if (part.place.offset < end && part.place.output(part.linear->outputs - 1) >= begin)
        part.linear->run(threads, x, first_row, rows, PlaceSink{part, results});
  }

 private:
  struct Source {
    Linear* linear = nullptr;
    int row = 0;
  };

  struct PlaceSink {
    const Part& part;
    const Matrix& to;

    float* target(int row, int column) const { return to[row] + part.place.output(column); }
    void finish(int row, int column, const float* values) const {
      const int count = std::min(kStrip, part.linear->outputs - column);
      for (int i = 0; i < count; i += kLanes)
        store_up_to(target(row, column + i), load(values + i), count - i);
    }
  };

  void multiply(const Operands& x, int row, int rows, int first, int last,
                float* sums) const override {
    for (int strip = first; strip < last; strip++)
      for (int r = row; r < row + rows; r++, sums += kStrip)
        copy_vectors(x.prepared.results[r] + strip * kStrip, kStrip, sums);
  }

  const std::vector<Part> parts_;
  std::vector<Source> sources_;  // Of each output.
  std::vector<int> gaps_;
};

}  // namespace kvfork
