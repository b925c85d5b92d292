// The packed weights of a Llama-family decoder.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "linear.h"

namespace kvfork {

struct Shape {
  int layers, hidden, intermediate, heads, kv_heads, head_size, vocab;
  bool tied;  // The embedding is the head.
};

template <class F>
class Weights {
 public:
  using Stored = typename F::Stored;

  struct Layer {
    // Gate and up alternate by panel, so that a strip has both sides of its activations.
    Linear<F> query_key_value, output, gate_up, down;
    std::vector<float> input_norm, post_norm, query_norm, key_norm;
  };

  explicit Weights(Shape shape) : shape(shape) {
    for (int size : {shape.layers, shape.hidden, shape.intermediate, shape.vocab})
      require(size > 0 && size <= 1 << 24, "the model's sizes are out of range");
    for (int size : {shape.heads, shape.kv_heads, shape.head_size})
      require(size > 0 && size <= 1 << 10, "the model's heads are out of range");
    // One allocation in the order of use: huge pages cover it, and each layer's last prefetch
    // fetches the start of the next.
    memory_ = Buffer<Stored>(lay_out(nullptr), true);
    lay_out(memory_.data());
  }

  // Packs rows `first` and on of a matrix with `columns` columns.
  void set_matrix(Threads& threads, const std::string& name, int layer, int first,
                  const Stored* values, int rows, int columns) {
    const Target target = find(name, layer);
    require(first >= 0 && rows <= target.rows - first && columns == target.linear->inputs(),
            "a weight matrix has the wrong shape");
    threads.run(ceil_div(rows, kPanel), [&](int task, int) {
      for (int row = task * kPanel; row < std::min(rows, (task + 1) * kPanel); row++)
        target.linear->pack(target.output(first + row), values + size_t(row) * columns);
    });
  }

  void set_bias(const std::string& name, int layer, const float* values, int count) {
    const Target target = find(name, layer);
    require(count == target.rows, "a bias has the wrong shape");
    for (int row = 0; row < count; row++) target.linear->set_bias(target.output(row), values[row]);
  }

  void set_norm(const std::string& name, int layer, const float* values, int count) {
    Layer& at = layer_at(layer);
    const bool per_head = name == "query_norm" || name == "key_norm";
    std::vector<float>* norm = name == "norm"             ? &final_norm
                               : name == "attention_norm" ? &at.input_norm
                               : name == "mlp_norm"       ? &at.post_norm
                               : name == "query_norm"     ? &at.query_norm
                               : name == "key_norm"       ? &at.key_norm
                                                          : nullptr;
    require(norm, "no norm has this name");
    require(count == (per_head ? shape.head_size : shape.hidden), "a norm has the wrong shape");
    norm->assign(values, values + count);
    norm->resize(round_up(count, kPanel));
  }

  // Keys start a strip, since the last layer needs them for more rows than it needs queries.
  int first_key() const { return round_up(shape.heads * shape.head_size, Linear<F>::kStrip); }
  int first_value() const { return first_key() + shape.kv_heads * shape.head_size; }
  int projected() const { return first_value() + shape.kv_heads * shape.head_size; }

  const Linear<F>& embedding() const { return embedding_ ? *embedding_ : *head; }

  const Shape shape;
  std::vector<Layer> layers;
  std::vector<float> final_norm;
  std::optional<Linear<F>> head;

 private:
  // Where the rows of one of the checkpoint's matrices go.
  struct Target {
    Linear<F>* linear;
    int rows, offset;
    bool alternating;

    int output(int row) const { return offset + row + (alternating ? row / kPanel * kPanel : 0); }
  };

  // Returns the number of values. With no memory, that is all it is good for.
  size_t lay_out(Stored* memory) {
    size_t used = 0;
    const auto next = [&](int outputs, int inputs) {
      Linear<F> linear(memory ? memory + used : nullptr, outputs, inputs);
      used += Linear<F>::packed_size(outputs, inputs);
      return linear;
    };
    const int hidden = shape.hidden, queries = shape.heads * shape.head_size;
    final_norm.assign(round_up(hidden, kPanel), 1.0f);
    layers.clear();
    for (int i = 0; i < shape.layers; i++)
      layers.push_back({next(projected(), hidden),
                        next(hidden, queries),
                        next(2 * round_up(shape.intermediate, kPanel), hidden),
                        next(hidden, shape.intermediate),
                        final_norm,
                        final_norm,
                        {},
                        {}});
    head = next(shape.vocab, hidden);
    if (!shape.tied) embedding_ = next(shape.vocab, hidden);
    return used;
  }

  Layer& layer_at(int layer) {
    require(layer >= 0 && layer < shape.layers, "no layer has this index");
    return layers[layer];
  }

  Target find(const std::string& name, int layer) {
    Layer& at = layer_at(layer);
    const int keys = shape.kv_heads * shape.head_size;
    if (name == "query") return {&at.query_key_value, shape.heads * shape.head_size, 0, false};
    if (name == "key") return {&at.query_key_value, keys, first_key(), false};
    if (name == "value") return {&at.query_key_value, keys, first_value(), false};
    if (name == "output") return {&at.output, shape.hidden, 0, false};
    if (name == "gate") return {&at.gate_up, shape.intermediate, 0, true};
    if (name == "up") return {&at.gate_up, shape.intermediate, kPanel, true};
    if (name == "down") return {&at.down, shape.hidden, 0, false};
    if (name == "embedding") return {embedding_ ? &*embedding_ : &*head, shape.vocab, 0, false};
    require(name == "head", "no weight has this name");
    return {&*head, shape.vocab, 0, false};
  }

  Buffer<Stored> memory_;
  std::optional<Linear<F>> embedding_;
};

}  // namespace kvfork
