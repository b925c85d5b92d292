// An embedding of each token for each layer, and the part of a layer that takes it.
#pragma once

#include "layers/activation.h"
#include "layers/workspace.h"

namespace kvfork {

class LayerInputs {
 public:
  LayerInputs(Weights& weights, const LayerInputsSpec& spec, const ModelSpec& model)
      : spec_(spec),
        embedding_(weights.table(spec.embedding, spec.projection.outputs)),
        projection_(weights.fused({{spec.projection}}, model.hidden())),
        norm_(weights, spec.norm, size()) {
    require(spec.embedding.outputs >= model.vocab() &&
                size_t(projection_.outputs) == model.layers.size() * size(),
            "the layers' inputs do not fit the model");
  }

  int size() const { return spec_.norm.size; }
  const float* of(int batch_row, int layer) const { return values_[batch_row] + layer * size(); }

  // While `x` is still the embedding.
  void prepare(Workspace& work, const int32_t* tokens) {
    const int width = projection_.outputs, size = this->size();
    work.take_unnormed();
    work.project(projection_);
    values_.reshape(work.rows(), width);
    work.each_row([&](int row) {
      float* projected = work.projected[row];
      embedding_.unpack(tokens[row], values_[row]);
      for (int i = 0; i < width; i++) projected[i] *= spec_.projection_scale;
      for (int first = 0; first < width; first += size)
        norm_.apply(projected + first, [&](int i, Vec normed) {
          float* at = values_[row] + first + i;
          store_up_to(at, (normed + load(at) * spec_.embedding_scale) * spec_.scale, size - i);
        });
    });
  }

 private:
  LayerInputsSpec spec_;
  const Linear &embedding_, &projection_;
  Norm norm_;
  Matrix values_;
};

class LayerInput {
 public:
  LayerInput(Weights& weights, const LayerInputSpec& spec, int hidden, const LayerInputs& inputs,
             int layer)
      : inputs_(inputs),
        layer_(layer),
        gate_(weights.linear(spec.gate, inputs.size(), hidden)),
        down_(weights.linear(spec.down, hidden, inputs.size())),
        activation_(spec.activation),
        post_norm_(Norm(weights, spec.post_norm, hidden)) {}

  void add_to_x(Workspace& work) const {
    const int size = inputs_.size();
    work.take_unnormed();
    work.project(gate_);
    work.inner.reshape(work.rows(), size);
    work.each_row([&](int row) {
      const float *gate = work.projected[row], *input = inputs_.of(work.batch_row(row), layer_);
      for (int i = 0; i < size; i += kLanes)
        work.inner.set(row, i, activate(activation_, load(gate + i), load(input + i)), size - i);
    });
    work.add_projection(down_, post_norm_, work.x);
  }

 private:
  const LayerInputs& inputs_;
  int layer_;
  const Linear &gate_, &down_;
  Activation activation_;
  std::optional<Norm> post_norm_;
};

}  // namespace kvfork
