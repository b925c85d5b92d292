// The one stretch of memory behind the pool's blocks and states: see backends/layout.py.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "formats/tokens.h"
#include "threads.h"

namespace kvfork {

enum Kind { kFull, kWindow, kState, kKinds };

// A kind's block or state at address i begins `start + i * stride` bytes into the memory.
struct Region {
  size_t start = 0, stride = 0;
  int capacity = 0;
};

struct LayerCache {
  Kind kind;
  size_t offset;  // Of its part of a block or a state, in bytes.
  int kv_heads, head_size;
  size_t state_values;

  int width() const { return round_up(head_size, kPanel); }
};

struct Layout {
  Format format;   // The model's. States are float32.
  bool quantised;  // Keys and values are int8.
  int block_size;
  size_t size;
  std::array<Region, kKinds> regions;
  std::vector<std::optional<LayerCache>> layers;
};

// One layer's part of each block or state.
struct Addresses {
  char* first;
  size_t stride;

  template <class T>
  T* at(int address) const {
    return reinterpret_cast<T*>(first + address * stride);
  }
};

// Kinds lie over one another, so whatever a holder has not written may be any bits.
class Cache {
 public:
  explicit Cache(Layout layout) : block_size(layout.block_size), layout_(std::move(layout)) {
    require(block_size > 0 && block_size <= 1 << 24, "the block size is out of range");
    require(layout_.size < size_t(1) << 48, "the cache is too large to address");
    for (const Region& region : layout_.regions)
      require(region.capacity >= 0 &&
                  region.start + double(region.stride) * region.capacity <= layout_.size,
              "a kind's addresses lie outside the cache");
    for (const std::optional<LayerCache>& layer : layout_.layers) {
      if (!layer) continue;
      require(layer->head_size <= kMaxHeadSize, "head size must be from 1 to 512");
      const double bytes = double(token_bytes(*layer)) * layer->kv_heads * block_size +
                           double(layer->state_values) * sizeof(float);
      require(layer->offset + bytes <= layout_.regions[layer->kind].stride,
              "a layer's cache lies outside its block or state");
    }
    release();
  }

  const int block_size;

  template <class Action>
  auto with_tokens(const Action& action) const {
    return kvfork::with_tokens(layout_.format, layout_.quantised, action);
  }

  const LayerCache& layer(int index) const {
    require(index >= 0 && index < int(layout_.layers.size()) && layout_.layers[index],
            "no layer with this index has a cache");
    return *layout_.layers[index];
  }

  std::vector<int> layers_of(Kind kind) const {
    std::vector<int> found;
    for (size_t i = 0; i < layout_.layers.size(); i++)
      if (layout_.layers[i] && layout_.layers[i]->kind == kind) found.push_back(int(i));
    return found;
  }

  // Of one head's key and value.
  size_t token_bytes(const LayerCache& layer) const {
    return with_tokens([&](auto t) {
      return (2 * layer.width() + t.kScaleValues) * sizeof(typename decltype(t)::Stored);
    });
  }

  // Until the next `release`.
  Addresses addresses(int index) const {
    const Region& region = layout_.regions[layer(index).kind];
    return {memory_.data() + region.start + layer(index).offset, region.stride};
  }

  bool has(Kind kind) const { return layout_.regions[kind].stride; }

  void check_address(Kind kind, int address) const {
    require(address >= 0 && address < layout_.regions[kind].capacity,
            "an address is outside the pool");
  }

  // Gives the memory back. What it held is gone.
  void release() { memory_ = Buffer<char>(layout_.size); }

  // Each copy is a kind, a source and a target. A later copy sees the earlier ones.
  void copy(Threads& threads, const int32_t* fields, int count) {
    const auto kind_of = [&](int i) { return Kind(fields[3 * i]); };
    for (int i = 0; i < count; i++) {
      require(fields[3 * i] >= 0 && fields[3 * i] < kKinds, "no cache is of this kind");
      for (int field : {1, 2}) check_address(kind_of(i), fields[3 * i + field]);
    }
    // Each task takes one part of every copy, which keeps the order only within a kind.
    constexpr size_t kPart = 16 << 10;
    for (int first = 0, end = 0; first < count; first = end) {
      while (end < count && kind_of(end) == kind_of(first)) end++;
      const Region& region = layout_.regions[kind_of(first)];
      threads.run(int((region.stride + kPart - 1) / kPart), [&](int part, int) {
        const Addresses parts{memory_.data() + region.start + part * kPart, region.stride};
        for (int i = first; i < end; i++)
          std::memmove(parts.at<char>(fields[3 * i + 2]), parts.at<char>(fields[3 * i + 1]),
                       std::min(kPart, region.stride - part * kPart));
      });
    }
  }

 private:
  const Layout layout_;
  Buffer<char> memory_;
};

}  // namespace kvfork
