// Attention on its own, for a model whose other layers run elsewhere.
#pragma once

#include "attention/paged.h"

namespace kvfork {

class StandaloneAttention {
 public:
  StandaloneAttention(Threads& threads, const Batch& batch)
      : batch(batch), threads_(threads), attention_(threads, batch.cache) {
    attention_.prepare(batch, batch.all_rows());
  }

  const Batch& batch;

  // Writes the keys and values, then attends. All are [row][head][head size].
  void attend(int layer, int heads, const float* queries, const float* keys, const float* values,
              ScoreOptions scoring, int window, float* out) {
    const PagedAttention::Pass pass = attention_.begin(layer, heads, window);
    const int size = batch.cache.layer(layer).head_size;
    const int kv_heads = batch.cache.layer(layer).kv_heads;
    threads_.each_row(int(batch.rows.size()), [&](int row, int) {
      float first[kMaxHeadSize] = {}, second[kMaxHeadSize] = {};
      for (int head = 0; head < kv_heads; head++) {
        std::copy_n(keys + (size_t(row) * kv_heads + head) * size, size, first);
        std::copy_n(values + (size_t(row) * kv_heads + head) * size, size, second);
        attention_.write(layer, row, head, first, second);
      }
      for (int head = 0; head < heads; head++) {
        std::copy_n(queries + (size_t(row) * heads + head) * size, size, first);
        pass.set_query(row, head, first);
      }
    });
    pass.run(scoring, [&](int row, int head, const float* result) {
      std::copy_n(result, size, out + (size_t(row) * heads + head) * size);
    });
  }

  // Keys that one head of a layer reads: shared ones count once per team that holds them.
  int64_t keys_read(int layer, int heads, int window) {
    int64_t keys = 0;
    for (const Plan::Run& run : attention_.begin(layer, heads, window).plan.runs)
      keys += run.end_key - run.first_tile * kTile;
    return keys;
  }

  int tasks(int layer, int heads, int window) {
    const Plan& plan = attention_.begin(layer, heads, window).plan;
    return int(plan.pieces.size()) * batch.cache.layer(layer).kv_heads;
  }

 private:
  Threads& threads_;
  PagedAttention attention_;
};

}  // namespace kvfork
