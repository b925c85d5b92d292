// One step's tokens, checked against the cache's sizes: see backends/batch.py.
#pragma once

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "cache.h"

namespace kvfork {

struct Chunk {
  const int32_t* table;  // It says only who shares what: see `Batch::slots`.
  int blocks;
  int start, count;  // Positions of the tokens to compute.
  int outputs;       // How many of the last of them need logits.
  int first_row;
  int first_segment = 0, end_segment = 0;
};

// Rows that take a state from one slot to another, or to the same.
struct Segment {
  int first_row, rows;
  std::optional<int> before;  // At position 0 there is none, and the state is zero.
  int after;
};

struct Row {
  int chunk, position;
};

struct BatchArrays {
  std::vector<int32_t> chunks;  // A start, a count and a number of outputs for each.
  std::vector<int32_t> tables;  // End to end, each as long as its tokens need.
  std::array<std::vector<int32_t>, kState> slots;  // By kind, for each entry of the tables.
  std::vector<int32_t> segments;                   // Rows and two slots for each.
};

class Batch {
 public:
  Batch(const Cache& cache, BatchArrays arrays) : cache(cache), arrays_(std::move(arrays)) {
    read_chunks();
    for (Kind kind : {kFull, kWindow}) {
      if (!cache.has(kind)) continue;
      require(arrays_.slots[kind].size() == arrays_.tables.size(),
              "the slots do not match the block tables");
      for (int32_t slot : arrays_.slots[kind]) cache.check_slot(kind, slot);
    }
    if (cache.has(kState)) read_segments();
  }

  Batch(const Batch&) = delete;

  // Where each block of a chunk's table lies.
  const int32_t* slots(Kind kind, const Chunk& chunk) const {
    return arrays_.slots[kind].data() + (chunk.table - arrays_.tables.data());
  }

  const Cache& cache;
  std::vector<Chunk> chunks;
  std::vector<Segment> segments;
  std::vector<Row> rows;
  std::vector<int> output_rows;

  std::vector<int> all_rows() const {
    std::vector<int> all(rows.size());
    std::iota(all.begin(), all.end(), 0);
    return all;
  }

 private:
  void read_chunks() {
    constexpr int kLimit = 1 << 24;
    const std::vector<int32_t>&fields = arrays_.chunks, &tables = arrays_.tables;
    size_t used = 0;
    for (size_t i = 0; i + 3 <= fields.size(); i += 3) {
      const int start = fields[i], tokens = fields[i + 1], outputs = fields[i + 2];
      require(start >= 0 && start < kLimit && tokens > 0 && tokens < kLimit - int(rows.size()),
              "a chunk's positions are out of range");
      require(outputs >= 0 && outputs <= tokens, "a chunk has more outputs than tokens");
      const int blocks = ceil_div(start + tokens, cache.block_size);
      require(used + blocks <= tables.size(), "the block tables are too short for the chunks");
      chunks.push_back({tables.data() + used, blocks, start, tokens, outputs, int(rows.size())});
      used += blocks;
      for (int t = 0; t < tokens; t++) {
        if (t >= tokens - outputs) output_rows.push_back(int(rows.size()));
        rows.push_back({int(i / 3), start + t});
      }
    }
    require(used == tables.size(), "the block tables are too long for the chunks");
  }

  void read_segments() {
    const std::vector<int32_t>& fields = arrays_.segments;
    size_t i = 0;
    for (Chunk& chunk : chunks) {
      chunk.first_segment = int(segments.size());
      for (int done = 0; done < chunk.count; done += fields[i], i += 3) {
        require(i + 3 <= fields.size() && fields[i] > 0 && fields[i] <= chunk.count - done,
                "the segments do not match the chunks");
        Segment segment{chunk.first_row + done, fields[i], {}, fields[i + 2]};
        if (chunk.start + done) cache.check_slot(kState, *(segment.before = fields[i + 1]));
        cache.check_slot(kState, segment.after);
        segments.push_back(segment);
      }
      chunk.end_segment = int(segments.size());
    }
    require(i == fields.size(), "the segments do not match the chunks");
  }

  const BatchArrays arrays_;
};

}  // namespace kvfork
