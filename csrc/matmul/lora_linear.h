// A linear layer of any format, whose rows may each have an adapter.
#pragma once

#include "matmul/low_rank.h"

namespace kvfork {

constexpr int kAdapterSlots = 256;

// The adapters of the rows that are being computed. All layers share it.
class AdaptedRows {
 public:
  struct Band {
    int row, rows, slot;
  };

  explicit AdaptedRows(Format format) : format(format), shrunk(format) {}

  const Format format;  // Of adapters: bfloat16 or float32.
  std::vector<Band> runs;
  std::vector<Band> tasks;  // The same rows, a few at a time.
  Operands shrunk;

  template <class SlotOf>
  void assign(int rows, const SlotOf& slot_of) {
    runs.clear(), tasks.clear();
    for (int row = 0; row < rows; row++) {
      const int slot = slot_of(row);
      require(slot >= 0 && slot < kAdapterSlots, "no adapter has this slot");
      add(runs, row, slot, INT_MAX), add(tasks, row, slot, LowRank::kShrunkRows);
    }
  }

 private:
  static void add(std::vector<Band>& bands, int row, int slot, int most) {
    if (!bands.empty() && bands.back().slot == slot && bands.back().rows < most) bands.back().rows++;
    else bands.push_back({row, 1, slot});
  }
};

class LoraLinear final : public Linear {
 public:
  LoraLinear(std::unique_ptr<Linear> base, AdaptedRows& rows)
      : Linear(*base), base_(std::move(base)), rows_(rows) {}

  std::unique_ptr<LowRank> make(const std::vector<LoraFactors>& parts) const {
    if (rows_.format == Format::kFloat32)
      return std::make_unique<PackedLowRank<Float32>>(parts, outputs, inputs);
    return std::make_unique<PackedLowRank<BFloat16>>(parts, outputs, inputs);
  }

  void set(int slot, const LowRank* adapter) { adapters_[slot] = adapter; }

  size_t source_bytes(int output) const override { return base_->source_bytes(output); }
  void pack(int output, const void* values) override { base_->pack(output, values); }
  void unpack(int output, float* weights) const override { base_->unpack(output, weights); }

  void prepare(Threads& threads, const Operands& x, int first_row, int rows, int begin,
               int end) const override {
    base_->prepare(threads, x, first_row, rows, begin, end);
    int width = 0;
    for (const auto& run : rows_.runs)
      if (adapters_[run.slot]) width = std::max(width, adapters_[run.slot]->width());
    if (!width) return;
    rows_.shrunk.reshape(first_row + rows, width);
    threads.run(int(rows_.tasks.size()), [&](int task, int) {
      const auto [row, count, slot] = rows_.tasks[task];
      if (adapters_[slot]) adapters_[slot]->shrink(x, row, count, rows_.shrunk);
    });
  }

  void multiply(const Operands& x, int row, int rows, int first, int last,
                float* sums) const override {
    each_run(row, rows,
             [&](const LowRank& adapter, int, int) { fetch(adapter.of_strips(first, last)); });
    base_->multiply(x, row, rows, first, last, sums);
    each_run(row, rows, [&](const LowRank& adapter, int start, int count) {
      for (int strip = first; strip < last; strip++)
        adapter.expand(rows_.shrunk, start, count, strip,
                       sums + ((strip - first) * rows + start - row) * kStrip);
    });
  }

 private:
  // Those parts of some rows that have an adapter for this layer.
  template <class Action>
  void each_run(int row, int rows, const Action& action) const {
    const auto& runs = rows_.runs;
    auto run = std::partition_point(runs.begin(), runs.end(),
                                    [&](const auto& one) { return one.row + one.rows <= row; });
    for (; run != runs.end() && run->row < row + rows; ++run)
      if (const LowRank* adapter = adapters_[run->slot]) {
        const int start = std::max(row, run->row);
        action(*adapter, start, std::min(row + rows, run->row + run->rows) - start);
      }
  }

  const std::unique_ptr<Linear> base_;
  AdaptedRows& rows_;
  std::array<const LowRank*, kAdapterSlots> adapters_{};
};

}  // namespace kvfork
