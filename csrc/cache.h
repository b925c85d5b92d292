// The keys and values behind the pool's blocks.
#pragma once

#include "batch.h"
#include "threads.h"

namespace kvfork {

// Attention reads keys in tiles of this many, at absolute positions, whatever the block size.
constexpr int kTile = kPanel;
constexpr int kMaxHeadSize = 512;

// A tile is one head's keys as one panel (a column per token), then its values as panels of 16
// dimensions (a row per token). Blocks whose size is a multiple of a tile store just that, and
// are read in place. Other blocks store a token at a time, and are gathered into tiles.
template <class F>
class Cache {
 public:
  using Stored = typename F::Stored;

  Cache(int layers, int kv_heads, int head_size, int num_blocks, int block_size)
      : layers(layers),
        kv_heads(kv_heads),
        head_size(head_size),
        width(round_up(head_size, kPanel)),
        num_blocks(num_blocks),
        block_size(block_size) {
    require(layers > 0 && kv_heads > 0 && num_blocks > 0 && block_size > 0,
            "the cache's sizes must be positive");
    require(head_size > 0 && head_size <= kMaxHeadSize, "head size must be from 1 to 512");
    require(double(layers) * num_blocks * kv_heads * block_size * width < 0x1p46,
            "the cache is too large to address");
    release();
  }

  const int layers, kv_heads, head_size, width, num_blocks, block_size;

  int tile_size() const { return 2 * kTile * width; }
  bool tiled() const { return block_size % kTile == 0; }

  // Gives the memory back. What the blocks held is gone.
  void release() {
    memory_ = Buffer<Stored>(size_t(layers) * num_blocks * kv_heads * head_values());
  }

  // `pairs` is source, target, source, target... A later copy sees the earlier ones.
  void copy(Threads& threads, const int32_t* pairs, int count) {
    for (int i = 0; i < 2 * count; i++)
      require(pairs[i] >= 0 && pairs[i] < num_blocks, "a block id is outside the pool");
    threads.run(count ? layers : 0, [&](int layer, int) {
      for (int i = 0; i < count; i++)
        std::memmove(at(layer, pairs[2 * i + 1], 0), at(layer, pairs[2 * i], 0),
                     kv_heads * head_values() * sizeof(Stored));
    });
  }

  // `key` and `value` have `width` floats.
  void write(int layer, const Batch& batch, int row, int head, const float* key,
             const float* value) {
    const Chunk& chunk = batch.chunks[batch.rows[row].chunk];
    const int position = batch.rows[row].position;
    const bool last = row + 1 == chunk.first_row + chunk.count;
    Stored token[2 * kMaxHeadSize];
    for (int i = 0; i < width; i += kLanes) {
      F::narrow(token + i, load(key + i));
      F::narrow(token + width + i, load(value + i));
    }
    Stored* block = at(layer, chunk.table[position / block_size], head);
    const int slot = position % block_size;
    if (tiled()) place(block + slot / kTile * tile_size(), slot % kTile, token, last);
    else std::memcpy(block + size_t(slot) * 2 * width, token, 2 * width * sizeof(Stored));
  }

  const Stored* tile_in_place(int layer, const int32_t* table, int tile, int head) const {
    const int position = tile * kTile;
    return at(layer, table[position / block_size], head) + position % block_size * 2 * width;
  }

  // Builds the first `tokens` of a tile in `out`.
  void gather(int layer, const int32_t* table, int tile, int head, int tokens, Stored* out) const {
    for (int i = 0, position = tile * kTile; i < tokens; i++, position++) {
      const Stored* block = at(layer, table[position / block_size], head);
      place(out, i, block + size_t(position % block_size) * 2 * width, i == tokens - 1);
    }
  }

 private:
  size_t head_values() const { return size_t(block_size) * 2 * width; }

  Stored* at(int layer, int block, int head) const {
    return memory_.data() +
           ((size_t(layer) * num_blocks + block) * kv_heads + head) * head_values();
  }

  // `last` says that no token after this one is written.
  void place(Stored* tile, int slot, const Stored* token, bool last) const {
    for (int d = 0; d < width; d += F::kPair)
      std::memcpy(tile + panel_index<F>(d, slot), token + d, F::kPair * sizeof(Stored));
    for (int d0 = 0; d0 < width; d0 += kPanel) {
      Stored* panel = tile + (width + d0) * kTile;
      const Stored* values = token + width + d0;
#if defined(__AVX512BW__)
      if constexpr (F::kPair == 2) {  // Masked, since another thread may write the other token.
        const Bits pairs = __builtin_convertvector(load<Halves>(values), Bits) << slot % 2 * 16;
        const uint32_t mask = slot % 2 ? 0xaaaaaaaa : last ? 0xffffffff : 0x55555555;
        _mm512_mask_storeu_epi16(panel + slot / 2 * 2 * kPanel, mask, __m512i(pairs));
        continue;
      }
#endif
      for (int d = 0; d < kPanel; d++) panel[panel_index<F>(slot, d)] = values[d];
      // Products take two tokens at a time. The unwritten one has weight 0, but 0 x NaN is NaN.
      if (last && slot % 2 == 0)
        for (int d = 0; d < kPanel; d++) panel[panel_index<F>(slot + 1, d)] = 0;
    }
  }

  Buffer<Stored> memory_;
};

}  // namespace kvfork
