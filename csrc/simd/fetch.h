// Bringing memory into cache before it is needed. A core has room for a few dozen misses at a
// time, so fetching more than that at once is no better than waiting for it.
#pragma once

#include <algorithm>
#include <vector>

#include "simd/vector.h"

namespace kvfork {

struct Prefetch {
  const void* start = nullptr;
  size_t bytes = 0;
};

KVFORK_INLINE void fetch(Prefetch memory) {
  for (size_t byte = 0; byte < memory.bytes; byte += 64)
    __builtin_prefetch(static_cast<const char*>(memory.start) + byte, 0, 2);
}

// Parts of memory that lie far apart, in the order of their use. Arithmetic calls `step` as it
// goes.
class FetchQueue {
 public:
  static constexpr size_t kStep = 256;

  // `part_bytes` is a multiple of `kStep`.
  explicit FetchQueue(size_t part_bytes = 0) : part_bytes_(part_bytes) {}

  size_t size() const { return parts_.size(); }
  void push(const void* part) { parts_.push_back(static_cast<const char*>(part)); }

  void drop(size_t count) {
    parts_.erase(parts_.begin(), parts_.begin() + count);
    if (begun_ <= count) at_ = end_;
    begun_ -= std::min(begun_, count);
  }

  KVFORK_INLINE void step() {
    if (at_ == end_) {
      if (begun_ == parts_.size()) return;
      at_ = parts_[begun_++];
      end_ = at_ + part_bytes_;
    }
    fetch({at_, kStep});
    at_ += kStep;
  }

  // Fetches what the steps have left of the first `count` parts.
  void reach(size_t count) {
    count = std::min(count, parts_.size());
    while (begun_ < count || (begun_ == count && at_ != end_)) step();
  }

 private:
  std::vector<const char*> parts_;
  size_t part_bytes_, begun_ = 0;
  const char *at_ = nullptr, *end_ = nullptr;
};

}  // namespace kvfork
