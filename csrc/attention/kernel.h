// Attention that reads each run of shared keys once, for all the queries that hold it.
//
// A query meets the same keys in the same order however they are shared, batched or recomputed,
// so its result has the same bits.
#pragma once

#include <functional>

#include "attention/softmax.h"

namespace kvfork {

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
class SharedAttention final : public AttentionKernel {
 public:
  using Stored = typename F::Stored;
  using Operand = typename F::Operand;

  SharedAttention(Threads& threads, int heads, int kv_heads, int width)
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
      scratch.queue = FetchQueue(kTile * width * sizeof(Stored));
      if (kIntegers) scratch.scales.reserve(std::max(1, kMaxTeamQueries / group_));
    }
  }

  void begin(const Plan& plan) override {
    queries_.reserve(plan.places.size() * heads() * width_);
    if (kIntegers) query_scales_.reserve(plan.places.size() * heads());
    totals_.reserve(plan.places.size() * heads() * partial_size_);
    for (const Plan::Round& round : plan.rounds)
      partials_.reserve(size_t(round.partials) * heads() * partial_size_);
  }

  void set_query(const Plan& plan, int row, int head, const float* query) override {
    const size_t index = first_query(plan, head / group_, plan.place_of[row]) + head % group_;
    Operand* to = queries_.data() + index * width_;
    if constexpr (kIntegers) {
      PaddedHead padded(query, width_);
      F::spread(padded.values, width_);
      int16_t words[kMaxHeadSize];
      query_scales_.data()[index] = to_words(padded.values, padded.count, words);
      for (int d = 0; d < width_; d += kLanes) store(to + d, load<Halves>(words + d));
    } else {
      for (int d = 0; d < width_; d += kLanes) store_operand(to + d, load(query + d));
    }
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
  static constexpr bool kIntegers = kIntegerTokens<F>;
  using Multiplied = typename F::Multiplied;
  // Weights overwrite the scores that they come from.
  static constexpr int kWeightStride = kScoreStride * sizeof(float) / sizeof(Operand);

  struct alignas(64) Scratch {
    Buffer<float> scores, partials;
    Buffer<Stored> tiles;
    Buffer<SpanScales> scales;  // For each place of the task.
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

  size_t first_query(const Plan& plan, int kv_head, int place) const {
    return (kv_head * plan.places.size() + place) * group_;
  }

  // Where a piece's partial results wait if the spans before them are not folded yet.
  float* set_aside(const Plan::Piece& piece, int kv_head) const {
    const int places = piece.end_place - piece.first_place;
    const size_t index = size_t(piece.partial) * kv_heads_ + kv_head * places;
    return partials_.data() + index * group_ * partial_size_;
  }

  // A partial result is the weighted values, then its `PartialField`s.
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
        const BlockTable& table = plan.places[run.earliest].table;
        for (int tile = run.first_tile; tile * kTile < run.end_key; tile++) {
          const Stored* at = tiles.tile(table, tile, kv_head);
          queue.push(at + half * width_ * kTile);
          if (F::kScaleValues && !half) fetch({at + 2 * width_ * kTile, 1});
        }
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
      if (low >= high) continue;
      const SpanScores span{scores_at(task, place),
                            group_,
                            low,
                            high,
                            partial_at(task.partials, piece, place),
                            width_};
      if constexpr (kIntegers)
        weigh_words(span, scoring,
                    query_scales_.data() + first_query(task.plan, task.kv_head, place),
                    task.scratch.scales.data()[place - piece.first_place], F::kLargestValue);
      else weigh_floats<Operand>(span, scoring);
    }
    for (const Plan::Run* run = first; run < end; run++) add_values(task, *run);
  }

  // Points `tiles` at the run's tiles, and returns how many there are.
  int find_tiles(const Task& task, const Plan::Run& run, const Stored** tiles) const {
    const Plan::Place& place = task.plan.places[run.earliest];
    const int count = ceil_div(run.end_key, kTile) - run.first_tile;
    for (int i = 0, tile = run.first_tile; i < count; i++, tile++) {
      if (task.tiles.in_place()) {
        tiles[i] = task.tiles.tile(place.table, tile, task.kv_head);
      } else {
        Stored* copy = task.scratch.tiles.data() + i * Tiles<F>::size(width_);
        task.tiles.gather(place.table, tile, task.kv_head, place.first_key, run.end_key, copy);
        tiles[i] = copy;
      }
    }
    return count;
  }

  void score(const Task& task, const Plan::Run& run) {
    const Stored* tiles[kSpanTiles];
    const int count = find_tiles(task, run, tiles);
    const int queries = (run.end_place - run.first_place) * group_;
    const Operand* a =
        queries_.data() + first_query(task.plan, task.kv_head, run.first_place) * width_;
    float* scores = scores_at(task, run.first_place) + run.first_tile % kSpanTiles * kTile;
    // Few queries need two tiles to fill the pipeline.
    const int stride = queries <= detail::kMaxRowsOfTwoPanels || kLanes == kPanel ? 2 : 1;
    for (int i = 0; i < count; i += stride) {
      const int panels = std::min(stride, count - i);
      use(task, panels);
      multiply<Multiplied>({a, width_, tiles + i, tiles[i + panels - 1] - tiles[i], width_, width_,
                            scores + i * kTile, kScoreStride, false, &task.scratch.queue},
                           queries, panels);
    }
    if constexpr (kIntegers)
      for (int i = 0; i < count; i++)
        for (int token = 0; token < kTile; token += kLanes) {
          Vec keys, values;
          F::scales(tiles[i], width_, token, keys, values);
          const int at = (run.first_tile % kSpanTiles + i) * kTile + token;
          for (int place = run.first_place; place < run.end_place; place++) {
            SpanScales& to = task.scratch.scales.data()[place - task.piece.first_place];
            store(to.keys + at, keys), store(to.values + at, values);
          }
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
      multiply<Multiplied>({weights, kWeightStride, panels, kPanel * kTile, kTile, depth,
                            partial + d, partial_size_, true, &task.scratch.queue},
                           (run.end_place - run.first_place) * group_,
                           std::min(2, (width_ - d) / kPanel));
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
      const float unit = part[width + kUnitOfValues];
      const auto values = [&](int d) {
        return kIntegers ? to_floats(load<Bits>(part + d)) * unit : load(part + d);
      };
      if (piece.span == first_span) {
        for (int d = 0; d < width; d += kLanes) store(total + d, values(d));
        for (int field : {kTop, kSum}) total[width + field] = part[width + field];
      } else {
        const Vec old_top = splat(total[width + kTop]), its_top = splat(part[width + kTop]);
        const Vec top = max(old_top, its_top), fade = exp2(-abs(old_top - its_top));
        const Vec old_share = old_top == top ? splat(1) : fade;
        const Vec its_share = old_top == top ? fade : splat(1);
        const float sum = total[width + kSum] * old_share[0] + part[width + kSum] * its_share[0];
        for (int d = 0; d < width; d += kLanes)
          store(total + d, fma(values(d), its_share, load(total + d) * old_share));
        total[width + kTop] = top[0];
        total[width + kSum] = sum;
      }
      if (piece.span == last_span) {
        const int head = kv_head * group + q;
        const float sunk = sinks ? std::exp2(sinks[head] * kLog2e - total[width + kTop]) : 0;
        const float inverse = 1 / (total[width + kSum] + sunk);
        for (int d = 0; d < width; d += kLanes) store(total + d, load(total + d) * inverse);
        finish(keys.row, head, total);
      }
    }
  }

  Threads& threads_;
  const int kv_heads_, group_, width_, partial_size_;
  std::vector<Scratch> scratch_;
  Buffer<Operand> queries_;
  Buffer<float> query_scales_, partials_, totals_;
};

}  // namespace kvfork
