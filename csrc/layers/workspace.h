// What the layers share during a step. Activations stay in float32 between products.
#pragma once

#include <deque>

#include "attention/paged.h"
#include "layers/norm.h"
#include "layers/rotary.h"

namespace kvfork {

class Workspace {
 public:
  Workspace(Threads& threads, const Cache& cache, Weights& weights, int hidden)
      : threads(threads),
        cache(cache),
        hidden(hidden),
        attention(threads, cache),
        normed(weights.operands()),
        sorted(weights.operands()),
        inner(weights.operands()),
        adapted_(weights.adapters().rows),
        scratch_(threads.count()) {}

  Threads& threads;
  const Cache& cache;
  const int hidden;
  PagedAttention attention;

  Matrix x;             // The residual stream.
  Operands normed;      // What a mixer or a feed-forward takes.
  Operands sorted;      // The same by expert, once for each that a row chose.
  Matrix projected;     // The results of its first product.
  Operands inner;       // What its last product takes.
  Matrix branch;        // Its result, if that cannot be added at once.
  Matrix feed_forward;  // The sum of an MLP and experts, before its norm.

  int experts_used = 0;  // In this step, by all layers.
  // If they are wanted, the experts that rows choose: [layer with experts][row][rank].
  std::optional<std::vector<int32_t>> routes;

  const Rotary& rotary(const RotarySpec& spec) {
    for (const Rotary& known : rotaries_)
      if (known.matches(spec)) return known;
    return rotaries_.emplace_back(spec);
  }

  void begin(const Batch& batch) {
    attention.prepare(batch, rows_ = batch.all_rows());
    batch_ = &batch;
    assign_adapters();
    experts_used = 0;
    x.reshape(rows(), hidden);
    for (Rotary& one : rotaries_) one.prepare(threads, batch);
  }

  const Batch& batch() const { return *batch_; }
  int rows() const { return int(rows_.size()); }
  int batch_row(int row) const { return rows_[row]; }

  // Once all the cache is written, only the rows that need logits go on, in `x` and in `operands`.
  void keep_outputs(const Operands& operands) {
    if (rows_.size() == batch_->output_rows.size()) return;
    attention.prepare(*batch_, rows_ = batch_->output_rows);
    assign_adapters();
    for (int row = 0; row < rows(); row++) {
      std::memmove(x[row], x[rows_[row]], x.stride() * sizeof(float));
      operands.copy_row(row, operands, rows_[row]);
    }
  }

  template <class Body>
  void each_row(const Body& body) const {
    threads.each_row(rows(), [&](int row, int) { body(row); });
  }

  // A thread's own floats, which may hold anything.
  float* scratch(int thread, size_t count) {
    scratch_[thread].reserve(count);
    return scratch_[thread].data();
  }

  void normalise(const Norm& norm) {
    normed.reshape(rows(), hidden);
    each_row([&](int row) {
      norm.apply(x[row], [&](int i, Vec values) { normed.set(row, i, values); });
    });
  }

  void normalise(const std::optional<Norm>& norm) { norm ? normalise(*norm) : take_unnormed(); }

  void take_unnormed() {
    normed.reshape(rows(), hidden);
    each_row([&](int row) {
      for (int i = 0; i < hidden; i += kLanes) normed.set(row, i, load(x[row] + i));
    });
  }

  // Of `normed`, into `projected`.
  void project(const Linear& linear, int begin = 0, int end = INT_MAX) {
    projected.reshape(rows(), linear.outputs);
    linear.run(threads, normed, 0, rows(), StoreSink{projected}, begin, end);
  }

  // to += post_norm(linear(inner))
  void add_projection(const Linear& linear, const std::optional<Norm>& post_norm,
                      const Matrix& to) {
    if (!post_norm) return linear.run(threads, inner, 0, rows(), AddSink{to});
    project_branch(linear);
    each_row([&](int row) { add_row(branch[row], post_norm, to[row]); });
  }

  void project_branch(const Linear& linear) {
    branch.reshape(rows(), hidden);
    linear.run(threads, inner, 0, rows(), StoreSink{branch});
  }

  void scale_row(int row, float factor) const {
    for (int i = 0; i < hidden; i += kLanes) store(x[row] + i, load(x[row] + i) * factor);
  }

  // to += norm(from) * factor. It may overwrite `from`.
  void add_row(float* from, const std::optional<Norm>& norm, float* to, float factor = 1) const {
    if (norm) norm->apply_in_place(from);
    for (int i = 0, size = hidden; i < size; i += kLanes)
      store(to + i, load(to + i) + load(from + i) * factor);
  }

 private:
  void assign_adapters() {
    adapted_.assign(batch_->adapted() ? rows() : 0,
                    [&](int row) { return batch_->adapter(rows_[row]); });
  }

  AdaptedRows& adapted_;
  const Batch* batch_ = nullptr;
  std::vector<int> rows_;
  std::deque<Rotary> rotaries_;
  std::vector<Buffer<float>> scratch_;
};

// The part of a layer in which tokens meet.
class Mixer {
 public:
  virtual ~Mixer() = default;

  // From `normed` to `inner`. The `last` mixer to write any cache has the workspace keep only the
  // output rows, as early as it can.
  virtual void run(Workspace& work, bool last) const = 0;

  virtual const Linear& output() const = 0;
};

}  // namespace kvfork
