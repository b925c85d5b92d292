// Runs a spec: a whole step in one call.
#pragma once

#include "layers/layer.h"

namespace kvfork {

class Decoder {
 public:
  Decoder(Threads& threads, const Cache& cache, const ModelSpec& spec, Format format)
      : weights(format, spec.has_formats),
        work_(threads, cache, weights, spec.hidden()),
        embedding_scale_(spec.embedding_scale),
        logit_scale_(spec.logit_scale),
        softcap_(spec.softcap),
        norm_(weights, spec.norm, spec.hidden()) {
    require(!spec.layers.empty(), "the model has no layers");
    if (spec.layer_inputs) inputs_.emplace(weights, *spec.layer_inputs, spec);
    for (const LayerSpec& layer : spec.layers) {
      const auto* attention = std::get_if<AttentionSpec>(&layer.mixer);
      if (!(attention && attention->reads)) last_writer_ = layers_.size();
      layers_.emplace_back(weights, work_, layer, int(layers_.size()), inputs_);
    }
    LinearSpec head = spec.head;
    if (spec.tied) head.weight = spec.embedding.weight, head.format = spec.embedding.format;
    require(head.outputs == spec.vocab(), "a matrix does not fit its layer");
    head_ = weights.stacked({{head}}, spec.hidden(), 1)[0];
    embedding_ = spec.tied ? head_ : &weights.table(spec.embedding, spec.hidden());
  }

  Weights weights;

  int vocab() const { return head_->outputs; }
  int hidden_size() const { return work_.hidden; }
  int experts_used() const { return work_.experts_used; }
  const std::optional<std::vector<int32_t>>& routes() const { return work_.routes; }

  // Writes the batch's cache, and keeps the final states of its output rows for `logits`.
  // If it is `routed`, every row goes through every layer, and their experts are kept.
  void forward(const Batch& batch, const int32_t* tokens, int count, bool routed = false) {
    require(count == int(batch.rows.size()), "the tokens do not match the chunks");
    for (int i = 0; i < count; i++)
      require(tokens[i] >= 0 && tokens[i] < vocab(), "a token id is outside the vocabulary");
    outputs_ = 0;
    work_.begin(batch);
    work_.routes = routed ? std::optional(std::vector<int32_t>{}) : std::nullopt;
    work_.each_row([&](int row) {
      std::fill(work_.x[row] + work_.hidden, work_.x[row] + work_.x.stride(), 0.0f);
      embedding_->unpack(tokens[row], work_.x[row]);
      work_.scale_row(row, embedding_scale_);
    });
    if (inputs_) inputs_->prepare(work_, tokens);
    for (size_t i = 0; i < layers_.size(); i++) layers_[i].run(work_, i == last_writer_ && !routed);
    if (routed) work_.keep_outputs(work_.normed);
    work_.normalise(norm_);
    outputs_ = work_.rows();
  }

  // The logits of `count` output rows of the last batch, from `first` on.
  void logits(int first, int count, float* out) {
    check_outputs(first, count);
    const LogitSink sink{out, first, vocab(), logit_scale_, softcap_};
    head_->run(work_.threads, work_.normed, first, count, sink);
  }

  // Their states after the final norm, before any rounding for the head.
  void hidden(int first, int count, float* out) const {
    check_outputs(first, count);
    const int size = work_.hidden;
    for (int row = first; row < first + count; row++, out += size)
      norm_.apply(work_.x[row], [&](int i, Vec values) { store_up_to(out + i, values, size - i); });
  }

 private:
  void check_outputs(int first, int count) const {
    require(first >= 0 && count >= 0 && count <= outputs_ - first, "no such output rows");
  }

  struct LogitSink {
    float* out;
    int first_row, vocab;
    float scale;
    std::optional<float> softcap;

    float* target(int row, int column) const {
      return out + size_t(row - first_row) * vocab + column;
    }

    void finish(int row, int column, const float* values) const {
      float* to = target(row, column);
      for (int i = 0, count = std::min(kStrip, vocab - column); i < count; i += kLanes) {
        const Vec logits = load(values + i) * scale;
        store_up_to(to + i, softcap ? tanh(logits * (1 / *softcap)) * *softcap : logits, count - i);
      }
    }
  };

  Workspace work_;
  const float embedding_scale_, logit_scale_;
  const std::optional<float> softcap_;
  const Norm norm_;
  std::optional<LayerInputs> inputs_;
  std::deque<Layer> layers_;
  size_t last_writer_ = 0;
  const Linear *head_, *embedding_;
  int outputs_ = 0;
};

}  // namespace kvfork
