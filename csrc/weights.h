// A model's weights. Layers ask for theirs as they are built, and the values come later.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "matmul/float_linear.h"
#include "spec.h"

namespace kvfork {

class Weights {
 public:
  // Where one of the spec's matrices goes among the outputs of a layer that fuses several.
  struct Part {
    LinearSpec spec;
    int offset = 0;
    bool alternating = false;  // It takes every other panel.

    int output(int row) const { return offset + row + (alternating ? row / kPanel * kPanel : 0); }
  };

  // Turns a vector's values into what its layer works with.
  using Arrange = std::function<void(const float* values, float* to)>;

  explicit Weights(Format format) : format(format) {}
  Weights(const Weights&) = delete;

  const Format format;

  // One layer for each expert.
  std::vector<Linear*> stacked(const std::vector<Part>& parts, int inputs, int count) {
    int outputs = 0;
    for (const Part& part : parts)
      outputs = std::max(outputs, part.output(part.spec.outputs - 1) + 1);
    std::vector<Linear*> linears;
    for (int i = 0; i < count; i++) {
      with_format(format, [&](auto f) {
        linears_.push_back(std::make_unique<FloatLinear<decltype(f)>>(arena_, outputs, inputs));
      });
      linears.push_back(linears_.back().get());
    }
    for (const Part& part : parts) {
      matrices_.emplace(part.spec.weight, MatrixTarget{part, linears});
      if (!part.spec.bias) continue;
      const auto set_biases = [part, linears](const float* values) {
        for (Linear* linear : linears)
          for (int row = 0; row < part.spec.outputs; row++)
            linear->set_bias(part.output(row), *values++);
      };
      vectors_.emplace(*part.spec.bias, VectorTarget{part.spec.outputs * count, set_biases});
    }
    return linears;
  }

  const Linear& fused(const std::vector<Part>& parts, int inputs) {
    return *stacked(parts, inputs, 1)[0];
  }

  const Linear& linear(const LinearSpec& spec, int outputs, int inputs) {
    require(spec.outputs == outputs, "a matrix does not fit its layer");
    return fused({{spec}}, inputs);
  }

  // Room for `count` values and a vector of zeros. They are `initial` until they are set.
  const float* vector(std::optional<WeightId> id, int count, Arrange arrange = {},
                      float initial = 0) {
    float* to = values_.emplace_back(count + kLanes).data();
    std::fill_n(to, count, initial);
    const auto set = [=](const float* values) {
      if (arrange) arrange(values, to);
      else std::copy_n(values, count, to);
    };
    if (id) vectors_.emplace(*id, VectorTarget{count, set});
    return to;
  }

  // Packs rows `first` and on of a matrix, or of one expert's. They have the model's dtype.
  void set_matrix(Threads& threads, WeightId id, int expert, int first, const uint8_t* values,
                  int rows, size_t row_bytes) {
    each_target(matrices_, id, [&](const MatrixTarget& target) {
      require(expert >= 0 && expert < int(target.linears.size()), "no expert has this index");
      Linear& linear = *target.linears[expert];
      require(first >= 0 && rows <= target.part.spec.outputs - first &&
                  row_bytes == linear.inputs * stored_bytes(format),
              "a weight matrix has the wrong shape");
      threads.run(ceil_div(rows, kPanel), [&](int task, int) {
        for (int row = task * kPanel; row < std::min(rows, (task + 1) * kPanel); row++)
          linear.pack(target.part.output(first + row), values + row * row_bytes);
      });
    });
  }

  void set_vector(WeightId id, const float* values, int count) {
    each_target(vectors_, id, [&](const VectorTarget& target) {
      require(count == target.count, "a vector of weights has the wrong shape");
      target.set(values);
    });
  }

 private:
  struct MatrixTarget {
    Part part;
    std::vector<Linear*> linears;
  };

  struct VectorTarget {
    int count;
    std::function<void(const float*)> set;
  };

  template <class Targets, class Action>
  static void each_target(const Targets& targets, WeightId id, const Action& action) {
    const auto [first, end] = targets.equal_range(id);
    require(first != end, "no weight has this number");
    for (auto at = first; at != end; ++at) action(at->second);
  }

  Arena arena_;
  std::vector<std::unique_ptr<Linear>> linears_;
  std::deque<std::vector<float>> values_;
  std::multimap<WeightId, MatrixTarget> matrices_;
  std::multimap<WeightId, VectorTarget> vectors_;
};

}  // namespace kvfork
