// One step's tokens, checked against the cache's sizes.
#pragma once

#include <algorithm>
#include <vector>

#include "buffer.h"

namespace kvfork {

struct Chunk {
  const int32_t* table;
  int blocks;
  int start, count;  // Positions of the tokens to compute.
  int outputs;       // How many of the last of them need logits.
  int first_row;
};

struct Row {
  int chunk, position;
};

class Batch {
 public:
  // `chunks` has a start, a count and a number of outputs for each. `tables` is their tables end
  // to end, each as long as its tokens need.
  Batch(const int32_t* chunk_fields, int count, const int32_t* tables, size_t table_size,
        int num_blocks, int block_size)
      : num_blocks(num_blocks), block_size(block_size), tables_(tables, tables + table_size) {
    constexpr int kLimit = 1 << 24;
    require(block_size > 0 && block_size <= kLimit, "the block size is out of range");
    for (int32_t block : tables_)
      require(block >= 0 && block < num_blocks, "a block id is outside the pool");
    size_t used = 0;
    for (int i = 0; i < count; i++, chunk_fields += 3) {
      const int start = chunk_fields[0], tokens = chunk_fields[1], outputs = chunk_fields[2];
      require(start >= 0 && start < kLimit && tokens > 0 && tokens < kLimit - int(rows.size()),
              "a chunk's positions are out of range");
      require(outputs >= 0 && outputs <= tokens, "a chunk has more outputs than tokens");
      const int blocks = ceil_div(start + tokens, block_size);
      require(used + blocks <= table_size, "the block tables are too short for the chunks");
      chunks.push_back({tables_.data() + used, blocks, start, tokens, outputs, int(rows.size())});
      used += blocks;
      for (int t = 0; t < tokens; t++) {
        if (t >= tokens - outputs) output_rows.push_back(int(rows.size()));
        rows.push_back({i, start + t});
      }
    }
    require(used == table_size, "the block tables are too long for the chunks");
  }

  Batch(const Batch&) = delete;

  const int num_blocks, block_size;
  std::vector<Chunk> chunks;
  std::vector<Row> rows;
  std::vector<int> output_rows;

 private:
  std::vector<int32_t> tables_;
};

}  // namespace kvfork
