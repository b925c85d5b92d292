// A Llama-family decoder: a whole step in one call.
#pragma once

#include <cmath>
#include <map>

#include "attention.h"
#include "weights.h"

namespace kvfork {

struct Settings {
  float epsilon;
  std::vector<float> frequencies;  // Of the rotary embedding, one per pair of dimensions.
  float rotary_scale;
  std::vector<int> windows;  // By layer; 0 for none.
};

// Activations stay in float32; only weights and cache have the model's dtype.
template <class F>
class Decoder {
 public:
  using Operand = typename F::Operand;
  using Layer = typename Weights<F>::Layer;

  Decoder(Threads& threads, const Weights<F>& weights, Cache<F>& cache, Settings settings)
      : threads_(threads),
        weights_(weights),
        shape_(weights.shape),
        cache_(cache),
        settings_(std::move(settings)),
        attention_(threads, cache, shape_.heads),
        x_(shape_.hidden),
        projected_(weights.projected()),
        rotations_(shape_.head_size),
        normed_(shape_.hidden),
        attended_(shape_.heads * shape_.head_size),
        gated_(shape_.intermediate) {
    require(cache.layers == shape_.layers && cache.kv_heads == shape_.kv_heads &&
                cache.head_size == shape_.head_size,
            "the cache was made for another model");
    require(2 * int(settings_.frequencies.size()) == shape_.head_size,
            "there must be one rotary frequency per pair of a head's dimensions");
    require(int(settings_.windows.size()) == shape_.layers, "there must be one window per layer");
  }

  int vocab() const { return shape_.vocab; }

  // Writes the batch's cache, and keeps the final states of its output rows for `logits`.
  void forward(const Batch& batch, const int32_t* tokens, int count) {
    require(count == int(batch.rows.size()), "the tokens do not match the chunks");
    for (int i = 0; i < count; i++)
      require(tokens[i] >= 0 && tokens[i] < shape_.vocab, "a token id is outside the vocabulary");
    outputs_ = 0;
    std::vector<int> all(count);
    std::iota(all.begin(), all.end(), 0);
    std::map<int, Plan> plans;
    for (int window : settings_.windows)
      if (!plans.count(window)) plans.emplace(window, attention_.plan(batch, all, window));
    embed(batch, tokens);

    const int outputs = int(batch.output_rows.size());
    for (int i = 0; i < shape_.layers; i++) {
      const Layer& layer = weights_.layers[i];
      normalise(layer.input_norm, count);
      if (i + 1 < shape_.layers || outputs == count) {
        const Plan& plan = plans.at(settings_.windows[i]);
        attention_.begin(plan);
        project(layer, count, 0, weights_.projected());
        threads_.each_row(count, [&](int row, int) {
          set_queries(plan, layer, row);
          write_cache(batch, i, row);
        });
        mix(plan, i, count);
      } else {  // Of the last layer, the other rows need only their keys and values.
        project(layer, count, weights_.first_key(), weights_.projected());
        threads_.each_row(count, [&](int row, int) { write_cache(batch, i, row); });
        keep_rows(batch.output_rows);
        const Plan plan = attention_.plan(batch, batch.output_rows, settings_.windows[i]);
        attention_.begin(plan);
        project(layer, outputs, 0, weights_.first_key());
        threads_.each_row(outputs, [&](int row, int) { set_queries(plan, layer, row); });
        mix(plan, i, outputs);
      }
    }
    normalise(weights_.final_norm, outputs);
    outputs_ = outputs;
  }

  // The logits of `count` output rows of the last batch, from `first` on.
  void logits(int first, int count, float* out) {
    require(first >= 0 && count >= 0 && count <= outputs_ - first, "no such output rows");
    const int vocab = shape_.vocab;
    weights_.head->run(
        threads_, normed_[first], normed_.stride(), count,
        [&](int row, int column) { return out + size_t(row) * vocab + column; },
        [&](float* to, int column, const float* values) {
          if (column + kStrip <= vocab) copy_vectors(values, kStrip, to);
          else std::copy_n(values, vocab - column, to);
        });
  }

 private:
  static constexpr int kStrip = Linear<F>::kStrip;

  void embed(const Batch& batch, const int32_t* tokens) {
    const int rows = int(batch.rows.size()), half = shape_.head_size / 2;
    for (Matrix<float>* matrix : {&x_, &projected_, &rotations_}) matrix->reserve(rows);
    for (Matrix<Operand>* matrix : {&normed_, &attended_, &gated_}) matrix->reserve(rows);
    threads_.each_row(rows, [&](int row, int) {
      std::fill(x_[row] + shape_.hidden, x_[row] + round_up(shape_.hidden, kStrip), 0.0f);
      weights_.embedding().unpack(tokens[row], x_[row]);
      for (int i = 0; i < half; i++) {
        const float angle = float(batch.rows[row].position) * settings_.frequencies[i];
        rotations_[row][i] = std::cos(angle) * settings_.rotary_scale;
        rotations_[row][half + i] = std::sin(angle) * settings_.rotary_scale;
      }
    });
  }

  // `from` is zero past its `size` values, up to a whole vector.
  template <class T>
  void rms_norm(const float* from, const std::vector<float>& weight, int size, T* to) const {
    Vec squares{};
    for (int i = 0; i < size; i += kLanes) squares = fma(load(from + i), load(from + i), squares);
    const float scale = 1 / std::sqrt(sum_of(squares) / size + settings_.epsilon);
    for (int i = 0; i < size; i += kLanes)
      store_operand(to + i, load(from + i) * scale * load(&weight[i]));
  }

  void normalise(const std::vector<float>& weight, int rows) {
    threads_.each_row(
        rows, [&](int row, int) { rms_norm(x_[row], weight, shape_.hidden, normed_[row]); });
  }

  void project(const Layer& layer, int rows, int begin, int end) {
    layer.query_key_value.run(
        threads_, normed_[0], normed_.stride(), rows,
        [&](int row, int column) { return projected_[row] + column; },
        [](float* to, int, const float* values) { copy_vectors(values, kStrip, to); }, begin, end);
  }

  void add_projection(const Linear<F>& linear, const Matrix<Operand>& from, int rows) {
    linear.run(
        threads_, from[0], from.stride(), rows,
        [&](int row, int column) { return x_[row] + column; },
        [](float* x, int, const float* values) {
          for (int i = 0; i < kStrip; i += kLanes) store(x + i, load(x + i) + load(values + i));
        });
  }

  void pad_head(const float* from, float* to) const {
    copy_vectors(from, cache_.width, to);
    std::fill(to + shape_.head_size, to + cache_.width, 0.0f);
  }

  void rotate_head(const float* from, const std::vector<float>& norm, int row,
                   float* __restrict to) const {
    pad_head(from, to);
    if (!norm.empty()) rms_norm(to, norm, shape_.head_size, to);
    const int half = shape_.head_size / 2;
    const float *cos = rotations_[row], *sin = cos + half;
    for (int i = 0; i < half; i++) {
      const float a = to[i], b = to[half + i];
      to[i] = a * cos[i] - b * sin[i];
      to[half + i] = b * cos[i] + a * sin[i];
    }
  }

  void write_cache(const Batch& batch, int index, int row) {
    alignas(64) float key[kMaxHeadSize], value[kMaxHeadSize];
    for (int head = 0; head < shape_.kv_heads; head++) {
      const float* from = projected_[row] + head * shape_.head_size;
      rotate_head(from + weights_.first_key(), weights_.layers[index].key_norm, row, key);
      pad_head(from + weights_.first_value(), value);
      cache_.write(index, batch, row, head, key, value);
    }
  }

  void set_queries(const Plan& plan, const Layer& layer, int row) {
    alignas(64) float query[kMaxHeadSize];
    for (int head = 0; head < shape_.heads; head++) {
      rotate_head(projected_[row] + head * shape_.head_size, layer.query_norm, row, query);
      attention_.set_query(plan, row, head, query);
    }
  }

  // Moves some rows, in rising order, to the front.
  void keep_rows(const std::vector<int>& rows) {
    const auto move = [&](const auto& matrix) {
      for (int i = 0; i < int(rows.size()); i++)
        std::memmove(matrix[i], matrix[rows[i]], matrix.stride() * sizeof *matrix[0]);
    };
    move(x_);
    move(normed_);
    move(rotations_);
  }

  // The rest of a layer, once it has its queries and its cache.
  void mix(const Plan& plan, int index, int rows) {
    const Layer& layer = weights_.layers[index];
    const int size = shape_.head_size;
    const ScoreOptions scoring{1 / std::sqrt(float(size)), 0};
    attention_.run(plan, index, scoring, [&](int row, int head, const float* values) {
      Operand *to = attended_[row] + head * size, rest[kLanes];
      const int whole = size - size % kLanes;
      for (int d = 0; d < whole; d += kLanes) store_operand(to + d, load(values + d));
      if (whole == size) return;
      store_operand(rest, load(values + whole));
      std::copy_n(rest, size - whole, to + whole);
    });
    add_projection(layer.output, attended_, rows);

    normalise(layer.post_norm, rows);
    layer.gate_up.run(
        threads_, normed_[0], normed_.stride(), rows,
        [&](int row, int column) { return gated_[row] + column / 2; },
        [](Operand* to, int, const float* values) {
          for (int i = 0; i < kPanel; i += kLanes)
            store_operand(to + i, silu(load(values + i)) * load(values + kPanel + i));
        });
    add_projection(layer.down, gated_, rows);
  }

  Threads& threads_;
  const Weights<F>& weights_;
  const Shape shape_;
  Cache<F>& cache_;
  const Settings settings_;
  Attention<F> attention_;
  Matrix<float> x_, projected_, rotations_;
  Matrix<Operand> normed_, attended_, gated_;
  int outputs_ = 0;
};

}  // namespace kvfork
