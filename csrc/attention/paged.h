// A step's attention, for each layer in turn. Layers of one shape share a kernel and a plan.
#pragma once

#include <map>
#include <memory>

#include "attention/kernel.h"

namespace kvfork {

class PagedAttention {
 public:
  // One layer's: give it every query, write the cache, then run it.
  struct Pass {
    AttentionKernel& kernel;
    const Plan& plan;
    const Cache& cache;
    int layer;

    void set_query(int row, int head, const float* query) const {
      kernel.set_query(plan, row, head, query);
    }

    void run(ScoreOptions scoring, const AttentionKernel::Finish& finish) const {
      require(scoring.scale > 0 && scoring.softcap >= 0, "the scale and the cap must be positive");
      kernel.run(plan, cache, layer, scoring, finish);
    }
  };

  PagedAttention(Threads& threads, const Cache& cache) : threads_(threads), cache_(cache) {}
  PagedAttention(const PagedAttention&) = delete;

  // `rows` are those of the batch that attend from now on. A pass numbers them from 0.
  void prepare(const Batch& batch, std::vector<int> rows) {
    require(&batch.cache == &cache_, "the batch was made for another cache");
    batch_ = &batch;
    rows_ = std::move(rows);
    plans_.clear();
  }

  // `row` is the batch's. `key` and `value` have the layer's `width` floats.
  void write(int layer, int row, int head, const float* key, const float* value) const {
    cache_.with_tokens(
        [&](auto f) { Tiles<decltype(f)>(cache_, layer).write(*batch_, row, head, key, value); });
  }

  // `layer` is the one whose cache is read. A window of 0 is no window.
  Pass begin(int layer, int heads, int window) {
    const LayerCache& its = cache_.layer(layer);
    require(its.kind != kState, "the layer has no keys");
    require(heads > 0 && heads % its.kv_heads == 0,
            "heads must be a multiple of the key-value heads");
    require(window >= 0, "the window must not be negative");
    std::unique_ptr<AttentionKernel>& kernel = kernels_[{heads, its.kv_heads, its.width()}];
    if (!kernel)
      cache_.with_tokens([&](auto f) {
        kernel.reset(new SharedAttention<decltype(f)>(threads_, heads, its.kv_heads, its.width()));
      });
    const Plan& plan =
        plans_
            .try_emplace({heads, its.kv_heads, its.kind, window}, *batch_, rows_, its.kind, window,
                         heads / its.kv_heads, its.kv_heads, threads_.count())
            .first->second;
    kernel->begin(plan);
    return {*kernel, plan, cache_, layer};
  }

 private:
  Threads& threads_;
  const Cache& cache_;
  const Batch* batch_ = nullptr;
  std::vector<int> rows_;
  std::map<std::array<int, 3>, std::unique_ptr<AttentionKernel>> kernels_;
  std::map<std::array<int, 4>, Plan> plans_;
};

}  // namespace kvfork
