// Attention on its own, for a model whose other layers run elsewhere.
#pragma once

#include <map>

#include "attention.h"

namespace kvfork {

template <class F>
class PagedAttention {
 public:
  PagedAttention(Threads& threads, Cache<F>& cache, int heads, const Batch& batch)
      : threads_(threads),
        cache_(cache),
        batch_(batch),
        attention_(threads, cache, heads),
        all_(batch.rows.size()) {
    std::iota(all_.begin(), all_.end(), 0);
  }

  int rows() const { return int(all_.size()); }
  int heads() const { return attention_.heads(); }
  const Cache<F>& cache() const { return cache_; }

  // Writes the keys and values, then attends. All are [row][head][head size].
  void attend(int layer, const float* queries, const float* keys, const float* values,
              ScoreOptions scoring, int window, float* out) {
    require(layer >= 0 && layer < cache_.layers, "no layer has this index");
    require(scoring.scale > 0 && scoring.softcap >= 0, "the scale and the cap must be positive");
    if (!plans_.count(window)) plans_.emplace(window, attention_.plan(batch_, all_, window));
    const Plan& plan = plans_.at(window);
    const int size = cache_.head_size, kv_heads = cache_.kv_heads;
    attention_.begin(plan);
    threads_.each_row(rows(), [&](int row, int) {
      float first[kMaxHeadSize] = {}, second[kMaxHeadSize] = {};
      for (int head = 0; head < kv_heads; head++) {
        std::copy_n(keys + (size_t(row) * kv_heads + head) * size, size, first);
        std::copy_n(values + (size_t(row) * kv_heads + head) * size, size, second);
        cache_.write(layer, batch_, row, head, first, second);
      }
      for (int head = 0; head < heads(); head++) {
        std::copy_n(queries + (size_t(row) * heads() + head) * size, size, first);
        attention_.set_query(plan, row, head, first);
      }
    });
    attention_.run(plan, layer, scoring, [&](int row, int head, const float* result) {
      std::copy_n(result, size, out + (size_t(row) * heads() + head) * size);
    });
  }

  // Keys that one head of one layer reads: shared ones count once per team that holds them.
  int64_t keys_read(int window) const {
    int64_t keys = 0;
    for (const Plan::Run& run : attention_.plan(batch_, all_, window).runs)
      keys += run.end_key - run.first_tile * kTile;
    return keys;
  }

  int tasks(int window) const {
    return int(attention_.plan(batch_, all_, window).pieces.size()) * cache_.kv_heads;
  }

 private:
  Threads& threads_;
  Cache<F>& cache_;
  const Batch& batch_;
  Attention<F> attention_;
  std::vector<int> all_;
  std::map<int, Plan> plans_;
};

}  // namespace kvfork
