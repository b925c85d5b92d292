// The one interface to products with weights, whatever their format.
#pragma once

#include <climits>
#include <vector>

#include "matmul/operands.h"
#include "matmul/product.h"
#include "threads.h"

namespace kvfork {

constexpr int kStrip = 2 * kPanel;  // Outputs come this many at a time.

// It cuts the work into tasks, and hands the results to a *sink*, which has two methods:
//   target(row, column)          where a strip of a row will go, to be fetched ahead
//   finish(row, column, values)  takes that strip. Columns past the last are zero.
// A format supplies the packing and `multiply`.
class Linear {
 public:
  // Tasks are bands of rows, each against groups of `width` strips.
  struct Cut {
    int first_row, rows, band, first_strip, strips, width;

    int groups() const { return ceil_div(strips, width); }
    int tasks() const { return ceil_div(rows, band) * groups(); }
  };

  // `row_bytes` is what a product reads of each row of activations.
  Linear(int outputs, int inputs, int tile_rows, size_t row_bytes)
      : outputs(outputs), inputs(inputs), tile_rows_(tile_rows), row_bytes_(row_bytes) {}
  virtual ~Linear() = default;

  const int outputs, inputs;

  // Takes one output's weights, which are this many bytes of floats or of blocks.
  virtual size_t source_bytes(int output) const = 0;
  virtual void pack(int output, const void* values) = 0;

  // One output's weights, as float32: an embedding that is tied to the head needs no copy.
  virtual void unpack(int output, float* weights) const = 0;

  // Comes before the tasks of a product, with the rows and the outputs that they will have.
  virtual void prepare(Threads&, const Operands&, int /*first_row*/, int /*rows*/, int /*begin*/,
                       int /*end*/) const {}

  // Whether that serves other layers of the same format and shape.
  virtual bool prepares_for_others() const { return true; }

  void set_bias(int output, float bias) {
    bias_.resize(round_up(outputs, kStrip));
    bias_[output] = bias;
  }

  // Of some rows, and of the outputs from `begin`, which starts a strip, to `end`.
  Cut cut(int threads, int first_row, int rows, int begin = 0, int end = INT_MAX) const {
    const int first_strip = begin / kStrip;
    const int strips = ceil_div(std::min(end, outputs), kStrip) - first_strip;
    // Few rows wait for memory, and want many small tasks. Many rows want a band of activations
    // that stays in the second cache level while it meets several strips.
    const int wanted = 8 * threads;
    int bands = ceil_div(rows, kMaxBand);
    if (bands * strips < wanted / 4)
      bands = std::min(ceil_div(rows, 6), ceil_div(wanted / 4, strips));
    const int band = std::min(rows, round_up(ceil_div(rows, bands), tile_rows_));
    bands = ceil_div(rows, band);
    const bool large = band * row_bytes_ > kBandBytes;
    const int width = large ? std::clamp(bands * strips / wanted, 1, kMaxWidth) : 1;
    return {first_row, rows, band, first_strip, strips, width};
  }

  template <class Sink>
  void run_task(const Cut& cut, int task, const Operands& x, const Sink& sink) const {
    const int done = task / cut.groups() * cut.band;
    const int row = cut.first_row + done, count = std::min(cut.band, cut.rows - done);
    const int first = cut.first_strip + task % cut.groups() * cut.width;
    const int last = std::min(cut.first_strip + cut.strips, first + cut.width);
    alignas(64) float sums[kMaxWidth * kMaxBand * kStrip];
    // The other cores last read where the results go, and each row lies apart.
    for (int r = 0; r < count; r++)
      fetch({sink.target(row + r, first * kStrip), kStrip * sizeof(float)});
    multiply(x, row, count, first, last, sums);
    const bool biased = !bias_.empty();
    for (int strip = first; strip < last; strip++)
      for (int r = 0; r < count; r++) {
        float* values = sums + ((strip - first) * count + r) * kStrip;
        for (int i = 0; i < kStrip && biased; i += kLanes)
          store(values + i, load(values + i) + load(&bias_[strip * kStrip + i]));
        sink.finish(row + r, strip * kStrip, values);
      }
  }

  template <class Sink>
  void run(Threads& threads, const Operands& x, int first_row, int rows, const Sink& sink,
           int begin = 0, int end = INT_MAX) const {
    if (!rows) return;
    prepare(threads, x, first_row, rows, begin, end);
    const Cut all = cut(threads.count(), first_row, rows, begin, end);
    threads.run(all.tasks(), [&](int task, int) { run_task(all, task, x, sink); });
  }

  // Some rows against the strips from `first` to `last`. `sums` is [strip][row][column].
  virtual void multiply(const Operands& x, int row, int rows, int first, int last,
                        float* sums) const = 0;

 private:
  static constexpr int kMaxBand = 120;  // A multiple of every tile height.
  static constexpr int kMaxWidth = 6;
  static constexpr size_t kBandBytes = 288 << 10;

  const int tile_rows_;
  const size_t row_bytes_;
  std::vector<float> bias_;
};

// Runs each layer on its own rows of `x`, which are from `starts[i]` to `starts[i + 1]`. All their
// tasks are one job, so a thread whose layers have few rows helps with those that have many.
template <class Sink>
void run_each(Threads& threads, const std::vector<Linear*>& linears, const std::vector<int>& starts,
              const Operands& x, const Sink& sink) {
  if (!linears[0]->prepares_for_others()) {
    for (size_t i = 0; i < linears.size(); i++)
      linears[i]->run(threads, x, starts[i], starts[i + 1] - starts[i], sink);
    return;
  }
  linears[0]->prepare(threads, x, starts[0], starts.back() - starts[0], 0, INT_MAX);
  std::vector<std::pair<const Linear*, Linear::Cut>> used;
  std::vector<int> first_tasks{0};
  for (size_t i = 0; i < linears.size(); i++)
    if (const int rows = starts[i + 1] - starts[i]) {
      used.emplace_back(linears[i], linears[i]->cut(threads.count(), starts[i], rows));
      first_tasks.push_back(first_tasks.back() + used.back().second.tasks());
    }
  threads.run(first_tasks.back(), [&](int task, int) {
    const auto first = std::upper_bound(first_tasks.begin(), first_tasks.end(), task) - 1;
    const auto& [linear, cut] = used[first - first_tasks.begin()];
    linear->run_task(cut, task - *first, x, sink);
  });
}

struct StoreSink {
  const Matrix& to;

  float* target(int row, int column) const { return to[row] + column; }
  void finish(int row, int column, const float* values) const {
    copy_vectors(values, kStrip, target(row, column));
  }
};

struct AddSink {
  const Matrix& to;

  float* target(int row, int column) const { return to[row] + column; }
  void finish(int row, int column, const float* values) const {
    float* sums = target(row, column);
    for (int i = 0; i < kStrip; i += kLanes) store(sums + i, load(sums + i) + load(values + i));
  }
};

}  // namespace kvfork
