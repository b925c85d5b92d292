// How one layer's keys and values lie in a block.
#pragma once

#include "batch.h"
#include "cache.h"

namespace kvfork {

// Attention reads keys in tiles of this many, at absolute positions, whatever the block size.
constexpr int kTile = kPanel;

// A tile is one head's keys as one panel (a column per token), then its values as panels of 16
// dimensions (a row per token), then any scales. Blocks whose size is a multiple of a tile store
// just that, and are read in place. Other blocks store a token at a time, and are gathered.
template <class F>
class Tiles {
 public:
  using Stored = typename F::Stored;

  Tiles(const Cache& cache, int layer)
      : addresses_(cache.addresses(layer)),
        kind_(cache.layer(layer).kind),
        width_(cache.layer(layer).width()),
        block_size_(cache.block_size) {}

  static int token_size(int width) { return 2 * width + F::kScaleValues; }
  static int size(int width) { return kTile * token_size(width); }
  bool in_place() const { return block_size_ % kTile == 0; }

  // `key` and `value` have the layer's `width` floats.
  void write(const Batch& batch, int row, int head, const float* key, const float* value) const {
    const Chunk& chunk = batch.chunks[batch.rows[row].chunk];
    const int position = batch.rows[row].position;
    const bool last = row + 1 == chunk.first_row + chunk.count;
    Stored token[kMaxToken];
    F::encode(key, value, width_, token);
    put(batch.table(kind_, chunk), position, head, token, last);
  }

  void put(const BlockTable& table, int position, int head, const void* token, bool last) const {
    if (in_place()) place(tile(table, position / kTile, head), position % kTile, token, last);
    else std::memcpy(at(table, position, head), token, token_size(width_) * sizeof(Stored));
  }

  KVFORK_OUTLINE void get(const BlockTable& table, int position, int head, void* token) const {
    const int width = width_, index = position % kTile;
    if (!in_place())
      return void(
          std::memcpy(token, at(table, position, head), token_size(width) * sizeof(Stored)));
    const Stored* from = tile(table, position / kTile, head);
    Stored* to = static_cast<Stored*>(token);
    for (int d = 0; d < width; d += F::kPair)
      std::memcpy(to + d, from + d * kTile + index * F::kPair, F::kPair * sizeof(Stored));
    for (int d0 = width; d0 < 2 * width; d0 += kPanel) {
      const Stored* row = from + d0 * kTile + panel_index<F>(index, 0);
      for (int d = 0; d < kPanel; d++) store(to + d0 + d, row[d * F::kPair]);
    }
    std::memcpy(to + 2 * width, from + scales_of(index), kScaleBytes);
  }

  Stored* tile(const BlockTable& table, int index, int head) const {
    return at(table, index * kTile, head);
  }

  // Builds a tile in `out`, up to `end_key`. Blocks before `first_key` may hold anything, so zeros
  // stand in for them.
  void gather(const BlockTable& table, int index, int head, int first_key, int end_key,
              Stored* out) const {
    static constexpr Stored kZeros[kMaxToken] = {};
    const int end = std::min(end_key, (index + 1) * kTile);
    for (int key = index * kTile; key < end; key++)
      place(out, key % kTile, key < first_key ? kZeros : at(table, key, head), key == end - 1);
  }

 private:
  static constexpr int kMaxToken = 2 * kMaxHeadSize + F::kScaleValues;
  static constexpr size_t kScaleBytes = F::kScaleValues * sizeof(Stored);

  int scales_of(int index) const { return 2 * width_ * kTile + index * F::kScaleValues; }

  Stored* at(const BlockTable& table, int position, int head) const {
    return addresses_.at<Stored>(table[position / block_size_]) +
           (size_t(head) * block_size_ + position % block_size_) * token_size(width_);
  }

  // `last` says that no token after this one is written.
  KVFORK_OUTLINE void place(Stored* tile, int index, const void* bytes, bool last) const {
    const Stored* token = static_cast<const Stored*>(bytes);
    const int width = width_;
    for (int d = 0; d < width; d += F::kPair)
      std::memcpy(tile + d * kTile + index * F::kPair, token + d, F::kPair * sizeof(Stored));
    std::memcpy(tile + scales_of(index), token + 2 * width, kScaleBytes);
    for (int d0 = 0; d0 < width; d0 += kPanel) {
      Stored* panel = tile + (width + d0) * kTile;
      const Stored* values = token + width + d0;
#if defined(__AVX512BW__)
      if constexpr (F::kPair == 2 && sizeof(Stored) == 2) {
        // Masked, since another thread may write the other token.
        const Bits pairs = __builtin_convertvector(load<Halves>(values), Bits) << index % 2 * 16;
        const uint32_t mask = index % 2 ? 0xaaaaaaaa : last ? 0xffffffff : 0x55555555;
        _mm512_mask_storeu_epi16(panel + index / 2 * 2 * kPanel, mask, __m512i(pairs));
        continue;
      }
#endif
      for (int d = 0; d < kPanel; d++) panel[panel_index<F>(index, d)] = load<Stored>(values + d);
      // Products take two tokens at a time. The unwritten one has weight 0, but 0 x NaN is NaN.
      if (!kIntegerTokens<F> && last && index % 2 == 0)
        for (int d = 0; d < kPanel; d++) panel[panel_index<F>(index + 1, d)] = 0;
    }
  }

  Addresses addresses_;
  Kind kind_;
  int width_, block_size_;
};

}  // namespace kvfork
