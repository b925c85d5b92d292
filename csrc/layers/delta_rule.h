// A layer that mixes tokens by the gated delta rule.
//
// It goes token by token in prefill too, so no result depends on where a chunk or a segment ends.
#pragma once

#include "layers/convolution.h"
#include "layers/delta_state.h"
#include "layers/workspace.h"

namespace kvfork {

// Its part of a state is the convolution's state, then that of each value head.
class DeltaRuleMixer final : public Mixer {
 public:
  DeltaRuleMixer(Weights& weights, Workspace& work, const DeltaRuleSpec& spec, int layer)
      : spec_(checked(spec)),
        layer_(layer),
        group_(spec.value_heads / spec.key_heads),
        first_gate_(spec.query_key_value.outputs),
        first_beta_(first_gate_ + spec.gate.outputs),
        first_decay_(first_beta_ + spec.value_heads),
        projection_(weights.fused({{spec.query_key_value},
                                   {spec.gate, first_gate_},
                                   {spec.beta, first_beta_},
                                   {spec.decay, first_decay_}},
                                  work.hidden)),
        output_(weights.linear(spec.output, work.hidden, spec.gate.outputs)),
        convolution_(weights, spec.convolution, spec.query_key_value.outputs),
        log_rate_(weights.vector(spec.log_rate, spec.value_heads)),
        decay_bias_(weights.vector(spec.decay_bias, spec.value_heads)),
        norm_(weights, spec.norm, spec.value_size) {
    require(work.cache.layer(layer).state_values == state_offset(spec.value_heads),
            "the cache was made for another model");
  }

  const Linear& output() const override { return output_; }

  void run(Workspace& work, bool last) const override {
    work.project(projection_);
    work.inner.reshape(work.rows(), output_.inputs);
    const Batch& batch = work.batch();
    // A key head's task has the channels of the convolution that it needs to itself.
    work.threads.run(int(batch.chunks.size()) * spec_.key_heads, [&](int task, int thread) {
      const Chunk& chunk = batch.chunks[task / spec_.key_heads];
      for (int s = chunk.first_segment; s < chunk.end_segment; s++)
        mix(work, batch.segments[s], task % spec_.key_heads, thread);
    });
    if (last) work.keep_outputs(work.inner);
  }

 private:
  static constexpr int kTokens = 16;  // They meet a band of a state while it is in cache.

  static const DeltaRuleSpec& checked(const DeltaRuleSpec& spec) {
    const int64_t keys = int64_t(spec.key_heads) * spec.key_size;
    const int64_t values = int64_t(spec.value_heads) * spec.value_size;
    require(spec.value_heads % spec.key_heads == 0,
            "value heads must be a multiple of the key heads");
    require(spec.query_key_value.outputs == 2 * keys + values && spec.gate.outputs == values &&
                spec.beta.outputs == spec.value_heads && spec.decay.outputs == spec.value_heads,
            "a matrix does not fit its layer");
    return spec;
  }

  int value_head(int key_head, int nth) const {
    return spec_.tiled ? nth * spec_.key_heads + key_head : key_head * group_ + nth;
  }

  size_t state_offset(int head) const {
    return convolution_.state_values() + size_t(head) * spec_.key_size * spec_.value_size;
  }

  void mix(Workspace& work, const Segment& segment, int key_head, int thread) const {
    const int keys = spec_.key_size, values = spec_.value_size;
    const int query_channel = key_head * keys, key_channel = query_channel + spec_.key_heads * keys;
    const int first_value = 2 * spec_.key_heads * keys;
    const int key_room = round_up(keys, kPanel), value_room = round_up(values, kBandColumns);
    const int token_room = 2 * key_room + value_room;
    float* const scratch = work.scratch(thread, kTokens * token_room + keys * kBandColumns);
    const Addresses states = work.cache.addresses(layer_);
    const auto inputs = Convolution::inputs(states, work.projected, segment);
    float* const after = states.at<float>(segment.after);

    DeltaToken tokens[kTokens];
    for (int done = 0; done < segment.rows; done += kTokens) {
      const int count = std::min(kTokens, segment.rows - done), row = segment.first_row + done;
      for (int t = 0; t < count; t++) {
        float *query = scratch + t * token_room, *key = query + key_room;
        convolve(inputs, done + t, query_channel, keys, query);
        convolve(inputs, done + t, key_channel, keys, key);
        set_length(query, 1 / std::sqrt(float(keys)));
        set_length(key, 1);
        tokens[t] = {query, key, dot(query, key, keys), 0, 0, key + key_room};
      }
      for (int nth = 0; nth < group_; nth++) {
        const int head = value_head(key_head, nth);
        for (int t = 0; t < count; t++) {
          convolve(inputs, done + t, first_value + head * values, values, tokens[t].values);
          set_gates(work.projected[row + t], head, tokens[t]);
        }
        const float* before = done ? after : inputs.state;
        advance_state(tokens, count, keys, values, before ? before + state_offset(head) : nullptr,
                      after + state_offset(head), scratch + kTokens * token_room);
        for (int t = 0; t < count; t++) finish(work, row + t, head, tokens[t].values);
      }
    }
    convolution_.keep(inputs, states, query_channel, keys);
    convolution_.keep(inputs, states, key_channel, keys);
    for (int nth = 0; nth < group_; nth++)
      convolution_.keep(inputs, states, first_value + value_head(key_head, nth) * values, values);
  }

  void convolve(const Convolution::Inputs& inputs, int index, int first, int count,
                float* to) const {
    convolution_.apply(inputs, index, first, count,
                       [&](int i, Vec values) { store(to + i, silu(values)); });
  }

  void set_length(float* head, float length) const {
    const int size = spec_.key_size;
    const float scale = length / std::sqrt(dot(head, head, size) + 1e-6f);
    for (int i = 0; i < size; i += kLanes) store(head + i, load(head + i) * scale);
  }

  void set_gates(const float* projected, int head, DeltaToken& token) const {
    const float step = projected[first_decay_ + head] + decay_bias_[head];
    const float softplus = std::max(step, 0.0f) + std::log1p(std::exp(-std::abs(step)));
    token.decay = exp2(splat(-std::exp(log_rate_[head]) * softplus * kLog2e))[0];
    token.beta = sigmoid(projected[first_beta_ + head]);
  }

  void finish(const Workspace& work, int row, int head, const float* results) const {
    const int size = spec_.value_size;
    const float* gate = work.projected[row] + first_gate_ + head * size;
    norm_.apply(results, [&](int i, Vec values) {
      work.inner.set(row, head * size + i, values * silu(load(gate + i)), size - i);
    });
  }

  const DeltaRuleSpec spec_;
  const int layer_, group_, first_gate_, first_beta_, first_decay_;
  const Linear &projection_, &output_;
  const Convolution convolution_;
  const float *log_rate_, *decay_bias_;
  const Norm norm_;
};

}  // namespace kvfork
