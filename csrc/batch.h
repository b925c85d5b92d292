// One step's tokens, checked against the cache's sizes: see backends/batch.py.
#pragma once

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "cache.h"

namespace kvfork {

// Blocks that the same chunks hold: those from `start` to `stop` of their tables.
struct SharedRun {
  int start, stop;
  int first;  // Where its blocks begin among the batch's.
  bool operator==(const SharedRun& other) const { return first == other.first; }
  bool operator<(const SharedRun& other) const { return first < other.first; }
};

// The address of each block of one table, which is a path through the runs.
class BlockTable {
 public:
  BlockTable(const int32_t* addresses)
      : addresses_(addresses), begin_(&kWhole), end_(&kWhole + 1) {}
  BlockTable(const int32_t* addresses, const std::vector<SharedRun>& runs)
      : addresses_(addresses), begin_(runs.data()), end_(begin_ + runs.size()) {}

  int32_t operator[](int index) const {
    const SharedRun* run = std::partition_point(
        begin_, end_ - 1, [&](const SharedRun& one) { return one.stop <= index; });
    return addresses_[run->first + index - run->start];
  }

 private:
  static constexpr SharedRun kWhole{0, 1 << 24, 0};
  const int32_t* addresses_;
  const SharedRun *begin_, *end_;
};

struct Chunk {
  std::vector<SharedRun> runs;
  int start, count;  // Positions of the tokens to compute.
  int outputs;       // How many of the last of them need logits.
  int first_row;
  int first_segment = 0, end_segment = 0;

  int blocks() const { return runs.empty() ? 0 : runs.back().stop; }
};

// Rows that take a state from one address to another, or to the same.
struct Segment {
  int first_row, rows;
  std::optional<int> before;  // At position 0 there is none, and the state is zero.
  int after;
};

struct Row {
  int chunk, position;
};

struct BatchArrays {
  std::vector<int32_t> chunks;   // A start, a count and a number of outputs for each.
  std::vector<int32_t> runs;     // A start, a number of blocks and a number of holders for each.
  std::vector<int32_t> holders;  // The runs' chunks, end to end.
  std::array<std::vector<int32_t>, kState> addresses;  // By kind: of the runs' blocks, end to end.
  std::vector<int32_t> segments;                       // Rows and two addresses for each.
  std::vector<int32_t> adapters = {};                  // A slot for each chunk, or none at all.
};

class Batch {
 public:
  Batch(const Cache& cache, BatchArrays arrays) : cache(cache), arrays_(std::move(arrays)) {
    read_chunks();
    const size_t blocks = read_runs();
    for (Kind kind : {kFull, kWindow}) {
      if (!cache.has(kind)) continue;
      require(arrays_.addresses[kind].size() == blocks, "the addresses do not match the runs");
      for (int32_t address : arrays_.addresses[kind]) cache.check_address(kind, address);
    }
    if (cache.has(kState)) read_segments();
    require(!adapted() || arrays_.adapters.size() == chunks.size(),
            "the adapters do not match the chunks");
  }

  Batch(const Batch&) = delete;

  BlockTable table(Kind kind, const Chunk& chunk) const {
    return {arrays_.addresses[kind].data(), chunk.runs};
  }

  bool adapted() const { return !arrays_.adapters.empty(); }
  int adapter(int row) const { return arrays_.adapters[rows[row].chunk]; }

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
  static constexpr int kLimit = 1 << 24;

  void read_chunks() {
    const std::vector<int32_t>& fields = arrays_.chunks;
    for (size_t i = 0; i + 3 <= fields.size(); i += 3) {
      const int start = fields[i], tokens = fields[i + 1], outputs = fields[i + 2];
      require(start >= 0 && start < kLimit && tokens > 0 && tokens < kLimit - int(rows.size()),
              "a chunk's positions are out of range");
      require(outputs >= 0 && outputs <= tokens, "a chunk has more outputs than tokens");
      chunks.push_back({{}, start, tokens, outputs, int(rows.size())});
      for (int t = 0; t < tokens; t++) {
        if (t >= tokens - outputs) output_rows.push_back(int(rows.size()));
        rows.push_back({int(i / 3), start + t});
      }
    }
  }

  // Returns the number of their blocks.
  size_t read_runs() {
    const std::vector<int32_t>&fields = arrays_.runs, &holders = arrays_.holders;
    size_t blocks = 0, held = 0;
    for (size_t i = 0; i + 3 <= fields.size(); i += 3) {
      const int start = fields[i], count = fields[i + 1];
      require(start >= 0 && start < kLimit && count > 0 && count < kLimit && blocks < 1u << 30,
              "a run's blocks are out of range");
      for (int left = fields[i + 2]; left > 0; left--) {
        require(held < holders.size() && size_t(holders[held]) < chunks.size(),
                "a run's holder is no chunk");
        Chunk& chunk = chunks[holders[held++]];
        require(chunk.blocks() == start, "a chunk's runs do not follow one another");
        chunk.runs.push_back({start, start + count, int(blocks)});
      }
      blocks += count;
    }
    for (const Chunk& chunk : chunks)
      require(chunk.blocks() == ceil_div(chunk.start + chunk.count, cache.block_size),
              "a chunk's blocks do not match its tokens");
    return blocks;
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
        if (chunk.start + done) cache.check_address(kState, *(segment.before = fields[i + 1]));
        cache.check_address(kState, segment.after);
        segments.push_back(segment);
      }
      chunk.end_segment = int(segments.size());
    }
    require(i == fields.size(), "the segments do not match the chunks");
  }

  const BatchArrays arrays_;
};

}  // namespace kvfork
