// The cache a token at a time, for moving it to other addresses, other block sizes or a file.
//
// A record is what every layer of one kind keeps for a token, as it is stored; or a whole state.
//
//   | layer 0: head 0's key and value | head 1's | ... | layer 1: head 0's | ...
//
// It holds no size and no index, so its content cannot move a read or a write.
#pragma once

#include "attention/tiles.h"

namespace kvfork {

class Records {
 public:
  struct Places {
    const int32_t *addresses, *offsets;  // An offset counts tokens. States have none.
    int count;
  };

  Records(const Cache& cache, int kind) : cache_(cache), kind_(Kind(kind % unsigned(kKinds))) {
    require(kind == kind_, "no cache is of this kind");
    for (int index : cache.layers_of(kind_)) {
      const LayerCache& layer = cache.layer(index);
      parts_.push_back({index, bytes_});
      bytes_ += layer.kv_heads * cache.token_bytes(layer) + layer.state_values * sizeof(float);
    }
  }

  size_t bytes() const { return bytes_; }

  void read(Threads& threads, Places places, char* records) const {
    move(threads, places, records, false);
  }

  void write(Threads& threads, Places places, const char* records) const {
    move(threads, places, const_cast<char*>(records), true);
  }

 private:
  struct Part {
    int layer;
    size_t start;  // In a record.
  };

  void move(Threads& threads, Places places, char* records, bool writes) const {
    for (int i = 0; i < places.count; i++) {
      cache_.check_address(kind_, places.addresses[i]);
      require(kind_ == kState || (places.offsets[i] >= 0 && places.offsets[i] < cache_.block_size),
              "an offset is outside its block");
    }
    // Neighbouring records mostly share their tiles, so a task takes a tile's worth.
    const int most = kind_ == kState ? 1 : kTile;
    threads.run(ceil_div(places.count, most), [&](int task, int) {
      const int first = task * most, count = std::min(most, places.count - first);
      const Places some{places.addresses + first, places.offsets + first, count};
      for (const Part& part : parts_) {
        char* at = records + first * bytes_ + part.start;
        if (kind_ == kState) move_state(part.layer, some.addresses[0], at, writes);
        else move_tokens(part.layer, some, at, writes);
      }
    });
  }

  void move_state(int layer, int address, char* record, bool writes) const {
    char* state = cache_.addresses(layer).at<char>(address);
    const size_t bytes = cache_.layer(layer).state_values * sizeof(float);
    std::memcpy(writes ? state : record, writes ? record : state, bytes);
  }

  void move_tokens(int index, Places places, char* records, bool writes) const {
    const LayerCache& layer = cache_.layer(index);
    const size_t size = cache_.token_bytes(layer);
    cache_.with_tokens([&](auto f) {
      const Tiles<decltype(f)> tiles(cache_, index);
      for (int head = 0; head < layer.kv_heads; head++)
        for (int i = 0; i < places.count; i++) {
          char* token = records + i * bytes_ + head * size;
          if (writes) tiles.put(places.addresses + i, places.offsets[i], head, token, false);
          else tiles.get(places.addresses + i, places.offsets[i], head, token);
        }
    });
  }

  const Cache& cache_;
  const Kind kind_;
  std::vector<Part> parts_;
  size_t bytes_ = 0;
};

}  // namespace kvfork
