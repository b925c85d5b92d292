// Attention that reads each run of shared keys once, for all the queries that hold it.
//
// A query meets the same keys in the same order however they are shared, batched or recomputed,
// so its result has the same bits.
#pragma once

#include <cmath>
#include <functional>

#include "attention/plan.h"
#include "simd/math.h"

namespace kvfork {

struct ScoreOptions {
  float scale;
  float softcap;                 // 0 for none.
  const float* sinks = nullptr;  // For each head, a score that has no value.
};

// For the layers that have one number of heads, of one width.
class AttentionKernel {
 public:
  using Finish = std::function<void(int row, int head, const float* values)>;

  virtual ~AttentionKernel() = default;

  // Makes room for the plan's queries, which `set_query` then gives.
  virtual void begin(const Plan& plan) = 0;

  // `query` has the layer's `width` floats, zero past the head size.
  virtual void set_query(const Plan& plan, int row, int head, const float* query) = 0;

  // Calls `finish` for each query.
  virtual void run(const Plan& plan, const Cache& cache, int layer, ScoreOptions scoring,
                   const Finish& finish) = 0;
};

template <class F>
class FloatAttention final : public AttentionKernel {
 public:
  using Stored = typename F::Stored;
  using Operand = typename F::Operand;

  FloatAttention(Threads& threads, int heads, int kv_heads, int width)
      : threads_(threads),
        kv_heads_(kv_heads),
        group_(heads / kv_heads),
        width_(width),
        partial_size_(width_ + kPanel),
        scratch_(threads.count()) {
    for (Scratch& scratch : scratch_) {
      const size_t queries = std::max(kMaxTeamQueries, group_);
      scratch.scores.reserve(queries * kScoreStride);
      scratch.partials.reserve(queries * partial_size_);
      scratch.tiles.reserve(kSpanTiles * Tiles<F>::size(width));
      scratch.queue = FetchQueue(Tiles<F>::size(width) * sizeof(Stored) / 2);
    }
  }

  void begin(const Plan& plan) override {
    queries_.reserve(plan.places.size() * heads() * width_);
    totals_.reserve(plan.places.size() * heads() * partial_size_);
    for (const Plan::Round& round : plan.rounds)
      partials_.reserve(size_t(round.partials) * heads() * partial_size_);
  }

  void set_query(const Plan& plan, int row, int head, const float* query) override {
    Operand* to = query_at(plan, head / group_, plan.place_of[row]) + head % group_ * width_;
    for (int d = 0; d < width_; d += kLanes) store_operand(to + d, load(query + d));
  }

  void run(const Plan& plan, const Cache& cache, int layer, ScoreOptions scoring,
           const Finish& finish) override {
    const Tiles<F> tiles(cache, layer);
    const int kv_heads = kv_heads_;
    for (const Plan::Round& round : plan.rounds) {
      const int tasks = (round.end_piece - round.first_piece) * kv_heads;
      std::vector<std::atomic<bool>> folded(tasks);
      const auto is_folded = [&](int piece, int kv_head) -> std::atomic<bool>& {
        return folded[(piece - round.first_piece) * kv_heads + kv_head];
      };
      // A thread mostly takes one head's spans in order, so it can fold each while it is in cache.
      const auto locate = [&](int task) {
        task += round.first_piece * kv_heads;
        const Plan::Piece& any = plan.pieces[task / kv_heads];
        const int nth = task - any.first_of_team * kv_heads, spans = any.spans_of_team;
        return std::pair(any.first_of_team + nth % spans, nth / spans);
      };
      for (Scratch& scratch : scratch_) scratch.queued = -1;
      threads_.run(tasks, [&](int task, int thread) {
        Scratch& scratch = scratch_[thread];
        // The thread will probably take the next task too, so this one fetches ahead for it.
        scratch.queue.drop(scratch.queued == task ? scratch.used : scratch.queue.size());
        for (int next = task + (scratch.queued == task); next < std::min(tasks, task + 2); next++) {
          const auto [index, kv_head] = locate(next);
          enqueue(plan, plan.pieces[index], tiles, kv_head, scratch.queue);
        }
        scratch.queued = task + 1;
        scratch.used = 0;

        const auto [index, kv_head] = locate(task);
        const Plan::Piece& piece = plan.pieces[index];
        const bool in_turn = index == piece.first_of_team || is_folded(index - 1, kv_head);
        float* partials = in_turn ? scratch.partials.data() : set_aside(piece, kv_head);
        const Task work{plan, piece, tiles, kv_head, scratch, partials};
        attend(work, scoring);
        if (!in_turn) return;
        for (int place = piece.first_place; place < piece.end_place; place++)
          fold(plan, piece, kv_head, place, partials, scoring.sinks, finish);
        is_folded(index, kv_head).store(true, std::memory_order_release);
      });
      if (std::find(folded.begin(), folded.end(), false) == folded.end()) continue;
      threads_.run(round.end_merge - round.first_merge, [&](int task, int) {
        const Plan::Merge& merge = plan.merges[round.first_merge + task];
        for (int index = merge.first_piece; index < merge.end_piece; index++)
          for (int kv_head = 0; kv_head < kv_heads; kv_head++) {
            if (is_folded(index, kv_head)) continue;
            const Plan::Piece& piece = plan.pieces[index];
            for (int place = merge.first_place; place < merge.end_place; place++)
              fold(plan, piece, kv_head, place, set_aside(piece, kv_head), scoring.sinks, finish);
          }
      });
    }
  }

 private:
  static constexpr int kScoreStride = kSpan + kPanel;
  // Weights overwrite the scores that they come from.
  static constexpr int kWeightStride = kScoreStride * sizeof(float) / sizeof(Operand);

  struct alignas(64) Scratch {
    Buffer<float> scores, partials;
    Buffer<Stored> tiles;
    FetchQueue queue;
    int queued;   // The task whose tiles are the last in the queue.
    size_t used;  // Of the queue, by the running task.
  };

  struct Task {
    const Plan& plan;
    const Plan::Piece& piece;
    const Tiles<F>& tiles;
    int kv_head;
    Scratch& scratch;
    float* partials;
  };

  int heads() const { return group_ * kv_heads_; }

  Operand* query_at(const Plan& plan, int kv_head, int place) const {
    return queries_.data() + (kv_head * plan.places.size() + place) * group_ * width_;
  }

  // Where a piece's partial results wait if the spans before them are not folded yet.
  float* set_aside(const Plan::Piece& piece, int kv_head) const {
    const int places = piece.end_place - piece.first_place;
    const size_t index = size_t(piece.partial) * kv_heads_ + kv_head * places;
    return partials_.data() + index * group_ * partial_size_;
  }

  // A partial result is the weighted values, then the largest score and the sum of the weights.
  float* partial_at(float* partials, const Plan::Piece& piece, int place) const {
    return partials + (place - piece.first_place) * group_ * partial_size_;
  }

  float* scores_at(const Task& task, int place) const {
    return task.scratch.scores.data() + (place - task.piece.first_place) * group_ * kScoreStride;
  }

  // Tiles lie far apart, so nothing fetches them ahead unless we do: the keys, then the values.
  void enqueue(const Plan& plan, const Plan::Piece& piece, const Tiles<F>& tiles, int kv_head,
               FetchQueue& queue) const {
    if (!tiles.in_place()) return;
    for (int half = 0; half < 2; half++)
      for (int r = piece.first_run; r < piece.end_run; r++) {
        const Plan::Run& run = plan.runs[r];
        const int32_t* slots = plan.places[run.earliest].slots;
        for (int tile = run.first_tile; tile * kTile < run.end_key; tile++)
          queue.push(tiles.tile(slots, tile, kv_head) + half * width_ * kTile);
      }
  }

  // Notes that `count` more parts of the queue are about to be read.
  void use(const Task& task, int count) const {
    constexpr int kLead = 4;
    if (task.tiles.in_place()) task.scratch.queue.reach((task.scratch.used += count) + kLead);
  }

  void attend(const Task& task, ScoreOptions scoring) {
    const Plan::Piece& piece = task.piece;
    const Plan::Run *first = task.plan.runs.data() + piece.first_run,
                    *end = task.plan.runs.data() + piece.end_run;
    for (const Plan::Run* run = first; run < end; run++) score(task, *run);
    for (int place = piece.first_place; place < piece.end_place; place++) {
      const Plan::Place& keys = task.plan.places[place];
      const int low = std::max(0, keys.first_key - piece.span * kSpan);
      const int high = std::min(kSpan, keys.end_key - piece.span * kSpan);
      if (low < high)
        weigh(scores_at(task, place), low, high, scoring, partial_at(task.partials, piece, place));
    }
    for (const Plan::Run* run = first; run < end; run++) add_values(task, *run);
  }

  // Points `tiles` at the run's tiles, and returns how many there are.
  int find_tiles(const Task& task, const Plan::Run& run, const Stored** tiles) const {
    const Plan::Place& place = task.plan.places[run.earliest];
    const int count = ceil_div(run.end_key, kTile) - run.first_tile;
    for (int i = 0, tile = run.first_tile; i < count; i++, tile++) {
      if (task.tiles.in_place()) {
        tiles[i] = task.tiles.tile(place.slots, tile, task.kv_head);
      } else {
        Stored* copy = task.scratch.tiles.data() + i * Tiles<F>::size(width_);
        task.tiles.gather(place.slots, tile, task.kv_head, place.first_key, run.end_key, copy);
        tiles[i] = copy;
      }
    }
    return count;
  }

  void score(const Task& task, const Plan::Run& run) {
    const Stored* tiles[kSpanTiles];
    const int count = find_tiles(task, run, tiles);
    const int queries = (run.end_place - run.first_place) * group_;
    const Operand* a = query_at(task.plan, task.kv_head, run.first_place);
    float* scores = scores_at(task, run.first_place) + run.first_tile % kSpanTiles * kTile;
    // Few queries need two tiles to fill the pipeline.
    const int stride = queries <= detail::kMaxRowsOfTwoPanels || kLanes == kPanel ? 2 : 1;
    for (int i = 0; i < count; i += stride) {
      const int panels = std::min(stride, count - i);
      use(task, panels);
      multiply<F>({a, width_, tiles + i, tiles[i + panels - 1] - tiles[i], width_, width_,
                   scores + i * kTile, kScoreStride, false, &task.scratch.queue},
                  queries, panels);
    }
  }

  // Turns a place's scores from `low` to `high` into weights, and starts its partial results.
  __attribute__((noinline)) void weigh(float* all_scores, int low, int high, ScoreOptions scoring,
                                       float* partials) const {
    constexpr int kVectors = 4, kStep = kVectors * kLanes;
    const int first = low / kStep * kStep, end = round_up(high, kStep);
    const int width = width_, size = partial_size_, group = group_;
    const float scale = (scoring.softcap ? scoring.softcap : scoring.scale) * kLog2e;
    // All the largest scores come first, so that no exponential waits for its own.
    for (int q = 0; q < group; q++) {
      float *scores = all_scores + q * kScoreStride, *partial = partials + q * size;
      if (scoring.softcap)
        for (int k = first; k < end; k += kLanes)
          store(scores + k, tanh(load(scores + k) * (scoring.scale / scoring.softcap)));
      std::fill(scores + first, scores + low, -INFINITY);
      std::fill(scores + high, scores + end, -INFINITY);
      Vec tops = splat(-INFINITY);
      for (const float* s = scores + first; s < scores + end; s += kStep)
        tops = max(tops, max(max(load(s), load(s + kLanes)),
                             max(load(s + 2 * kLanes), load(s + 3 * kLanes))));
      partial[width] = max_of(tops) * scale;
    }
    for (int q = 0; q < group; q++) {
      float *scores = all_scores + q * kScoreStride, *partial = partials + q * size;
      Operand* weights = reinterpret_cast<Operand*>(scores);
      const Vec shift = splat(-partial[width]);
      Vec sums{};
      for (int k = first; k < end; k += kStep) {
        Vec w[kVectors];
        for (int v = 0; v < kVectors; v++)
          w[v] = fma(load(scores + k + v * kLanes), splat(scale), shift);
        exp2_each<sizeof(Operand) == 2>(w);
        for (int v = 0; v < kVectors; v++) store_operand(weights + k + v * kLanes, w[v]);
        sums += (w[0] + w[1]) + (w[2] + w[3]);
      }
      for (int d = 0; d < width; d += kLanes) store(partial + d, Vec{});
      partial[width + 1] = sum_of(sums);
    }
  }

  void add_values(const Task& task, const Plan::Run& run) {
    const Stored* panels[kSpanTiles];
    const int count = find_tiles(task, run, panels);
    use(task, count);
    const int depth = round_up(run.end_key - run.first_tile * kTile, 2);
    const Operand* weights = reinterpret_cast<Operand*>(scores_at(task, run.first_place)) +
                             run.first_tile % kSpanTiles * kTile;
    float* partial = partial_at(task.partials, task.piece, run.first_place);
    for (int d = 0; d < width_; d += 2 * kPanel) {
      for (int i = 0; i < count; i++) panels[i] += (d ? 2 * kPanel : width_) * kTile;
      multiply<F>({weights, kWeightStride, panels, kPanel * kTile, kTile, depth, partial + d,
                   partial_size_, true, &task.scratch.queue},
                  (run.end_place - run.first_place) * group_, std::min(2, (width_ - d) / kPanel));
    }
  }

  // Merges a place's partial results from one piece into its totals.
  void fold(const Plan& plan, const Plan::Piece& piece, int kv_head, int place, float* partials,
            const float* sinks, const Finish& finish) {
    const Plan::Place& keys = plan.places[place];
    const int first_span = keys.first_key / kSpan, last_span = (keys.end_key - 1) / kSpan;
    if (piece.span < first_span || piece.span > last_span) return;
    const int width = width_, size = partial_size_, group = group_;
    const float* part = partial_at(partials, piece, place);
    float* total = totals_.data() + (size_t(place) * heads() + kv_head * group) * size;
    for (int q = 0; q < group; q++, part += size, total += size) {
      if (piece.span == first_span) {
        for (int d = 0; d < size; d += kLanes) store(total + d, load(part + d));
      } else {
        const Vec old_top = splat(total[width]), its_top = splat(part[width]);
        const Vec top = max(old_top, its_top), fade = exp2(-abs(old_top - its_top));
        const Vec old_share = old_top == top ? splat(1) : fade;
        const Vec its_share = old_top == top ? fade : splat(1);
        const float sum = total[width + 1] * old_share[0] + part[width + 1] * its_share[0];
        for (int d = 0; d < width; d += kLanes)
          store(total + d, fma(load(part + d), its_share, load(total + d) * old_share));
        total[width] = top[0];
        total[width + 1] = sum;
      }
      if (piece.span == last_span) {
        const int head = kv_head * group + q;
        const float sunk = sinks ? std::exp2(sinks[head] * kLog2e - total[width]) : 0;
        const float inverse = 1 / (total[width + 1] + sunk);
        for (int d = 0; d < width; d += kLanes) store(total + d, load(total + d) * inverse);
        finish(keys.row, head, total);
      }
    }
  }

  Threads& threads_;
  const int kv_heads_, group_, width_, partial_size_;
  std::vector<Scratch> scratch_;
  Buffer<Operand> queries_;
  Buffer<float> partials_, totals_;
};

}  // namespace kvfork
