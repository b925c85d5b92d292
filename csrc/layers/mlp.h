// A dense feed-forward.
#pragma once

#include "layers/activation.h"
#include "layers/workspace.h"

namespace kvfork {

class Mlp {
 public:
  Mlp(Weights& weights, const MlpSpec& spec, int hidden)
      : norm_(Norm::of(weights, spec.norm, hidden)),
        gate_up_(weights.fused(gate_and_up(spec.gate, spec.up), hidden)),
        down_(weights.linear(spec.down, hidden, spec.up.outputs)),
        output_gate_(spec.output_gate ? &weights.linear(*spec.output_gate, 1, hidden) : nullptr),
        activation_(spec.activation),
        post_norm_(Norm::of(weights, spec.post_norm, hidden)) {}

  void add_to(Workspace& work, const Matrix& to) const {
    work.normalise(norm_);
    work.inner.reshape(work.rows(), down_.inputs);
    gate_up_.run(work.threads, work.normed, 0, work.rows(), ActivateSink{activation_, work.inner});
    if (!output_gate_) return work.add_projection(down_, post_norm_, to);
    work.project_branch(down_);
    work.project(*output_gate_);
    work.each_row([&](int row) {
      work.add_row(work.branch[row], post_norm_, to[row], sigmoid(work.projected[row][0]));
    });
  }

 private:
  std::optional<Norm> norm_;
  const Linear &gate_up_, &down_, *output_gate_;
  Activation activation_;
  std::optional<Norm> post_norm_;
};

}  // namespace kvfork
