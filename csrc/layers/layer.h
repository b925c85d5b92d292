// One layer: a mixer, a feed-forward, and the norms around them.
#pragma once

#include <memory>

#include "layers/attention.h"
#include "layers/delta_rule.h"
#include "layers/experts.h"
#include "layers/layer_inputs.h"
#include "layers/mlp.h"
#include "layers/short_conv.h"

namespace kvfork {

class Layer {
 public:
  Layer(Weights& weights, Workspace& work, const LayerSpec& spec, int index,
        const std::optional<LayerInputs>& inputs)
      : mixer_norm_(Norm::of(weights, spec.mixer_norm, work.hidden)),
        mixer_post_norm_(Norm::of(weights, spec.mixer_post_norm, work.hidden)),
        feed_forward_post_norm_(Norm::of(weights, spec.feed_forward_post_norm, work.hidden)),
        scale_(spec.scale ? weights.vector(spec.scale, 1) : nullptr) {
    if (const auto* attention = std::get_if<AttentionSpec>(&spec.mixer))
      mixer_.reset(new AttentionMixer(weights, work, *attention, index));
    else if (const auto* convolution = std::get_if<ShortConvSpec>(&spec.mixer))
      mixer_.reset(new ShortConvMixer(weights, work, *convolution, index));
    else
      mixer_.reset(new DeltaRuleMixer(weights, work, std::get<DeltaRuleSpec>(spec.mixer), index));
    if (spec.mlp) mlp_.emplace(weights, *spec.mlp, work.hidden);
    if (spec.experts) experts_.emplace(weights, *spec.experts, work.hidden);
    if (!spec.layer_input) return;
    require(inputs.has_value(), "the model has no inputs for its layers");
    input_.emplace(weights, *spec.layer_input, work.hidden, *inputs, index);
  }

  // `last` says that no later layer writes any cache.
  void run(Workspace& work, bool last) const {
    work.normalise(mixer_norm_);
    mixer_->run(work, last);
    work.add_projection(mixer_->output(), mixer_post_norm_, work.x);
    feed_forward(work);
    if (input_) input_->add_to_x(work);
    if (scale_) work.each_row([&](int row) { work.scale_row(row, *scale_); });
  }

 private:
  void feed_forward(Workspace& work) const {
    const bool apart = feed_forward_post_norm_ || (mlp_ && experts_);
    Matrix& sum = apart ? work.feed_forward : work.x;
    if (apart) {
      sum.reshape(work.rows(), work.hidden);
      work.each_row([&](int row) { std::fill_n(sum[row], sum.stride(), 0.0f); });
    }
    if (mlp_) mlp_->add_to(work, sum);
    if (experts_) experts_->add_to(work, sum);
    if (apart)
      work.each_row([&](int row) { work.add_row(sum[row], feed_forward_post_norm_, work.x[row]); });
  }

  std::optional<Norm> mixer_norm_, mixer_post_norm_, feed_forward_post_norm_;
  const float* scale_;
  std::unique_ptr<Mixer> mixer_;
  std::optional<Mlp> mlp_;
  std::optional<Experts> experts_;
  std::optional<LayerInput> input_;
};

}  // namespace kvfork
