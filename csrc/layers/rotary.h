// Rotary position embeddings.
#pragma once

#include <cmath>

#include "batch.h"
#include "spec.h"

namespace kvfork {

// A step's cosines and sines, for all the layers that turn alike.
class Rotary {
 public:
  explicit Rotary(RotarySpec spec) : spec_(std::move(spec)) {}

  bool matches(const RotarySpec& spec) const {
    return spec.frequencies == spec_.frequencies && spec.scale == spec_.scale;
  }

  int pairs() const { return int(spec_.frequencies.size()); }

  void prepare(Threads& threads, const Batch& batch) {
    const int rows = int(batch.rows.size()), half = pairs();
    table_.reshape(rows, 2 * half);
    threads.each_row(rows, [&](int row, int) {
      for (int i = 0; i < half; i++) {
        const float angle = float(batch.rows[row].position) * spec_.frequencies[i];
        table_[row][i] = std::cos(angle) * spec_.scale;
        table_[row][half + i] = std::sin(angle) * spec_.scale;
      }
    });
  }

  // `row` is the batch's.
  void rotate(int row, float* __restrict head) const {
    const int half = pairs();
    const float *cos = table_[row], *sin = cos + half;
    for (int i = 0; i < half; i++) {
      const float a = head[i], b = head[half + i];
      head[i] = a * cos[i] - b * sin[i];
      head[half + i] = b * cos[i] + a * sin[i];
    }
  }

 private:
  RotarySpec spec_;
  Matrix table_;
};

}  // namespace kvfork
