// A model's weights. Layers ask for theirs as they are built, and the values come later.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "adapters.h"
#include "matmul/float_linear.h"
#include "matmul/integer_linear.h"
#include "matmul/mixed_linear.h"
#include "spec.h"

namespace kvfork {

class Weights {
 public:
  // One of the spec's matrices, in a layer that fuses several.
  struct Part {
    LinearSpec spec;
    int offset = 0;
    bool alternating = false;

    Placement place() const { return {offset, alternating}; }
    int output(int row) const { return place().output(row); }
  };

  // Turns a vector's values into what its layer works with.
  using Arrange = std::function<void(const float* values, float* to)>;

  explicit Weights(Format dtype, bool has_formats = false)
      : dtype_(dtype),
        int16_(takes_int16(dtype, has_formats)),
        any_integers_(int16_ || has_formats) {}
  Weights(const Weights&) = delete;

  // What `Operands` are to be made for.
  Format operands() const { return any_integers_ ? Format::kFloat32 : dtype_; }

  Adapters& adapters() { return adapters_; }

  // One layer for each expert, or the head. They take no adapter.
  std::vector<Linear*> stacked(const std::vector<Part>& parts, int inputs, int count) {
    std::vector<Linear*> linears;
    for (int i = 0; i < count; i++)
      linears.push_back(linears_.emplace_back(make_fused(parts, inputs, i, count)).get());
    await_values(parts, linears);
    return linears;
  }

  // A layer that all the rows of a step meet.
  const Linear& fused(const std::vector<Part>& parts, int inputs) {
    auto layer = std::make_unique<LoraLinear>(make_fused(parts, inputs), adapters_.rows);
    for (const Part& part : parts)
      adapters_.offer(part.spec.weight, part.spec.outputs, part.place(), *layer);
    await_values(parts, {layer.get()});
    return *linears_.emplace_back(std::move(layer));
  }

  const Linear& linear(const LinearSpec& spec, int outputs, int inputs) {
    require(spec.outputs == outputs, "a matrix does not fit its layer");
    return fused({{spec}}, inputs);
  }

  // A matrix whose rows are only looked up, so that it gains nothing by int16.
  const Linear& table(const LinearSpec& spec, int inputs) {
    Linear* linear = linears_.emplace_back(make(spec, false, spec.outputs, inputs)).get();
    matrices_.emplace(spec.weight, MatrixTarget{{spec}, {linear}});
    return *linear;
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

  // Packs rows `first` and on of a matrix, or of one expert's. They are as a `Piece` has them.
  void set_matrix(Threads& threads, WeightId id, int expert, int first, const uint8_t* values,
                  int rows, size_t row_bytes) {
    each_target(matrices_, id, [&](const MatrixTarget& target) {
      require(expert >= 0 && expert < int(target.linears.size()), "no expert has this index");
      Linear& linear = *target.linears[expert];
      require(first >= 0 && rows <= target.part.spec.outputs - first &&
                  row_bytes == linear.source_bytes(target.part.output(0)),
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

  // For `Gridded` codes of a format: a byte for each weight of each entry.
  void set_grid(const std::string& format, const uint8_t* sizes, size_t bytes) {
    require(bytes <= sizeof(Grid), "a grid is too large");
    std::memcpy(grids_[format].data(), sizes, bytes);
  }

  // The matrices' memory, until they are set again.
  void release() { arena_.release(); }

 private:
  using Grid = std::array<uint32_t, kGridWords>;

  struct MatrixTarget {
    Part part;
    std::vector<Linear*> linears;
  };

  struct VectorTarget {
    int count;
    std::function<void(const float*)> set;
  };

  void await_values(const std::vector<Part>& parts, const std::vector<Linear*>& linears) {
    for (const Part& part : parts) {
      matrices_.emplace(part.spec.weight, MatrixTarget{part, linears});
      if (!part.spec.bias) continue;
      const auto set_biases = [part, linears](const float* values) {
        for (Linear* linear : linears)
          for (int row = 0; row < part.spec.outputs; row++)
            linear->set_bias(part.output(row), *values++);
      };
      const int count = part.spec.outputs * int(linears.size());
      vectors_.emplace(*part.spec.bias, VectorTarget{count, set_biases});
    }
  }

  // Operands in bfloat16 would not do for a model's other formats.
  static bool takes_int16(Format dtype, bool has_formats) {
    return with_format(dtype, [&](auto f) {
      using F = decltype(f);
      return kBetterAsWords<F> || (has_formats && sizeof(typename F::Operand) == 2);
    });
  }

  // Of one of `count` experts. Matrices with one order share it.
  const float* order_of(std::optional<WeightId> id, int inputs, int expert, int count) {
    if (!id) return nullptr;
    const auto checked = [=](const float* values, float* to) {
      const auto inside = [=](float input) { return input >= 0 && input < inputs; };
      require(std::all_of(values, values + count * inputs, inside), "an order names no input");
      std::copy_n(values, count * inputs, to);
    };
    if (!orders_.count(*id)) orders_[*id] = vector(id, count * inputs, checked);
    return orders_[*id] + size_t(expert) * inputs;
  }

  std::unique_ptr<Linear> make(const LinearSpec& spec, bool int16, int outputs, int inputs,
                               int expert = 0, int count = 1) {
    const std::optional<std::string>& format = spec.format;
    if (format ? *format != "float32" : int16) {
      const std::string name = format.value_or("int16");
      return std::make_unique<IntegerLinear>(arena_, integer_format(name), dtype_, outputs, inputs,
                                             grids_[name].data(),
                                             order_of(spec.order, inputs, expert, count));
    }
    return with_format(format ? Format::kFloat32 : dtype_, [&](auto f) -> std::unique_ptr<Linear> {
      return std::make_unique<FloatLinear<decltype(f)>>(arena_, outputs, inputs);
    });
  }

  std::unique_ptr<Linear> make_fused(const std::vector<Part>& parts, int inputs, int expert = 0,
                                     int count = 1) {
    int outputs = 0;
    bool mixed = false;
    for (const Part& part : parts) {
      require(any_integers_ || !part.spec.format, "a matrix has a format, and its model has none");
      outputs = std::max(outputs, part.output(part.spec.outputs - 1) + 1);
      mixed |= part.spec.format != parts[0].spec.format || part.spec.order != parts[0].spec.order;
    }
    if (!mixed) return make(parts[0].spec, int16_, outputs, inputs, expert, count);
    std::vector<MixedLinear::Part> apart;
    for (const Part& part : parts)
      apart.push_back(
          {make(part.spec, int16_, part.spec.outputs, inputs, expert, count), part.place()});
    return std::make_unique<MixedLinear>(std::move(apart), outputs, inputs);
  }

  template <class Targets, class Action>
  static void each_target(const Targets& targets, WeightId id, const Action& action) {
    const auto [first, end] = targets.equal_range(id);
    require(first != end, "no weight has this number");
    for (auto at = first; at != end; ++at) action(at->second);
  }

  const Format dtype_;
  const bool int16_, any_integers_;
  Adapters adapters_{dtype_, operands()};
  Arena arena_;
  std::vector<std::unique_ptr<Linear>> linears_;
  std::deque<std::vector<float>> values_;
  std::map<std::string, Grid> grids_;
  std::map<WeightId, const float*> orders_;
  std::multimap<WeightId, MatrixTarget> matrices_;
  std::multimap<WeightId, VectorTarget> vectors_;
};

}  // namespace kvfork
