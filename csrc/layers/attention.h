// An attention layer.
#pragma once

#include "layers/workspace.h"

namespace kvfork {

class AttentionMixer final : public Mixer {
 public:
  AttentionMixer(Weights& weights, Workspace& work, const AttentionSpec& spec, int layer)
      : spec_(spec),
        layer_(spec.reads.value_or(layer)),
        width_(round_up(spec.head_size, kPanel)),
        query_stride_(spec.head_size * (spec.gated ? 2 : 1)),
        // Keys start a strip, since the last layer needs them for more rows than it needs queries.
        first_key_(round_up(spec.query.outputs + (spec.head_gate ? spec.heads : 0), kStrip)),
        first_value_(first_key_ + (spec.value ? spec.value->outputs : 0)),
        projection_(weights.fused(parts(), work.hidden)),
        output_(weights.linear(spec.output, work.hidden, spec.heads * spec.head_size)),
        query_norm_(Norm::of(weights, spec.query_norm, spec.head_size)),
        key_norm_(Norm::of(weights, spec.key_norm, spec.head_size)),
        value_norm_(Norm::of(weights, spec.value_norm, spec.head_size)),
        joint_query_norm_(Norm::of(weights, spec.joint_query_norm, spec.heads * spec.head_size)),
        joint_key_norm_(Norm::of(weights, spec.joint_key_norm, spec.kv_heads * spec.head_size)),
        rotary_(spec.rotary ? &work.rotary(*spec.rotary) : nullptr),
        scoring_{scale(), spec.softcap.value_or(0),
                 spec.sinks ? weights.vector(spec.sinks, spec.heads) : nullptr} {
    const LayerCache& cache = work.cache.layer(layer_);
    require(cache.kv_heads == spec.kv_heads && cache.head_size == spec.head_size,
            "the cache was made for another model");
    require(spec.reads ? layer_ < layer && !spec.key : spec.key.has_value(),
            "a layer has keys or reads those of an earlier one");
    require(!(joint_query_norm_ || joint_key_norm_) || (spec.value && !spec.gated),
            "a norm of all heads needs values of their own, and no gates among the queries");
    require(!rotary_ || 2 * rotary_->pairs() <= spec.head_size,
            "a head has fewer dimensions than are to be rotated");
  }

  const Linear& output() const override { return output_; }

  void run(Workspace& work, bool last) const override {
    const bool thins = last && work.rows() > int(work.batch().output_rows.size());
    if (thins) {  // The other rows need only their keys and values.
      work.project(projection_, first_key_);
      work.each_row([&](int row) { write_cache(work, row); });
      work.keep_outputs(work.normed);
    }
    work.project(projection_, 0, thins ? first_key_ : INT_MAX);
    const auto pass = work.attention.begin(layer_, spec_.heads, spec_.window.value_or(0));
    work.each_row([&](int row) {
      set_queries(work, pass, row);
      if (spec_.key && !thins) write_cache(work, row);
    });
    work.inner.reshape(work.rows(), output_.inputs);
    pass.run(scoring_, [this, &work](int row, int head, const float* values) {
      const int size = spec_.head_size;
      const float* gate = work.projected[row] + head * query_stride_ + size;
      const float* head_gates = work.projected[row] + spec_.query.outputs;
      for (int d = 0; d < size; d += kLanes) {
        Vec result = load(values + d);
        if (spec_.gated) result = times_sigmoid(result, load(gate + d));
        if (spec_.head_gate) result = times_sigmoid(result, splat(head_gates[head]));
        work.inner.set(row, head * size + d, result, size - d);
      }
    });
  }

 private:
  std::vector<Weights::Part> parts() const {
    const auto fits = [&](const std::optional<LinearSpec>& part) {
      return !part || part->outputs == int64_t(spec_.kv_heads) * spec_.head_size;
    };
    require(spec_.query.outputs == int64_t(spec_.heads) * query_stride_ && fits(spec_.key) &&
                fits(spec_.value) && (!spec_.head_gate || spec_.head_gate->outputs == spec_.heads),
            "a matrix does not fit its layer");
    std::vector<Weights::Part> parts{{spec_.query}};
    if (spec_.head_gate) parts.push_back({*spec_.head_gate, spec_.query.outputs});
    if (spec_.key) parts.push_back({*spec_.key, first_key_});
    if (spec_.value) parts.push_back({*spec_.value, first_value_});
    return parts;
  }

  // The usual scale is worked out in float32, whose last bit seeded results depend on.
  float scale() const {
    const bool usual = spec_.scale == std::pow(double(spec_.head_size), -0.5);
    return usual ? 1 / std::sqrt(float(spec_.head_size)) : float(spec_.scale);
  }

  // Leaves a head in `to`, with zeros up to the cache's width.
  void take_head(const float* from, const std::optional<Norm>& norm, float* to) const {
    copy_vectors(from, width_, to);
    std::fill(to + spec_.head_size, to + width_, 0.0f);
    if (norm) norm->apply_in_place(to);
  }

  void write_cache(const Workspace& work, int row) const {
    alignas(64) float key[kMaxHeadSize], value[kMaxHeadSize];
    if (joint_key_norm_) joint_key_norm_->apply_within(work.projected[row] + first_key_);
    for (int head = 0; head < spec_.kv_heads; head++) {
      const float* from = work.projected[row] + head * spec_.head_size;
      take_head(from + first_key_, key_norm_, key);
      if (rotary_) rotary_->rotate(row, key);
      take_head(from + first_value_, value_norm_, value);
      work.attention.write(layer_, row, head, key, value);
    }
  }

  void set_queries(const Workspace& work, const PagedAttention::Pass& pass, int row) const {
    alignas(64) float query[kMaxHeadSize];
    if (joint_query_norm_) joint_query_norm_->apply_within(work.projected[row]);
    float growth = 1;
    if (spec_.query_growth) {
      const auto [beta, period] = *spec_.query_growth;
      const int position = work.batch().rows[work.batch_row(row)].position;
      growth += beta * std::log(float(1 + position / period));
    }
    for (int head = 0; head < spec_.heads; head++) {
      take_head(work.projected[row] + head * query_stride_, query_norm_, query);
      if (rotary_) rotary_->rotate(work.batch_row(row), query);
      for (int d = 0; d < width_ && growth != 1; d += kLanes)
        store(query + d, load(query + d) * growth);
      pass.set_query(row, head, query);
    }
  }

  const AttentionSpec spec_;
  const int layer_;  // Whose cache it reads.
  const int width_, query_stride_, first_key_, first_value_;
  const Linear &projection_, &output_;
  const std::optional<Norm> query_norm_, key_norm_, value_norm_, joint_query_norm_, joint_key_norm_;
  const Rotary* const rotary_;
  const ScoreOptions scoring_;
};

}  // namespace kvfork
