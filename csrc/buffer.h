// Memory for kernels: zeroed, aligned, and not resident until it is written.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <new>
#include <stdexcept>
#include <utility>
#include <vector>

#include "formats/floats.h"

namespace kvfork {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <class T>
class Buffer {
 public:
  Buffer() = default;

  explicit Buffer(size_t count, bool huge_pages = false) : count_(count) {
    if (!count) return;
#ifdef __SANITIZE_ADDRESS__  // The sanitizer sees overruns on the heap only.
    data_ = new (std::align_val_t(64)) T[count]();
#else
    map(nullptr, 0, huge_pages);
#endif
  }

  Buffer(Buffer&& other) noexcept { *this = std::move(other); }

  Buffer& operator=(Buffer&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(count_, other.count_);
    return *this;
  }

  ~Buffer() {
#ifdef __SANITIZE_ADDRESS__
    operator delete[](data_, std::align_val_t(64));
#else
    if (data_) munmap(data_, count_ * sizeof(T));
#endif
  }

  // Makes room for `count` values. If that takes new memory, the old values are gone.
  void reserve(size_t count) {
    if (count > count_) *this = Buffer(count + count / 2);
  }

  // Gives its pages back. It keeps its address, and holds zeros.
  void release(bool huge_pages) {
#ifdef __SANITIZE_ADDRESS__
    std::fill_n(data_, count_, T{});
#else
    map(data_, MAP_FIXED, huge_pages);
#endif
  }

  T* data() const { return data_; }

 private:
  void map(void* at, int flags, bool huge_pages) {
    void* memory = mmap(at, count_ * sizeof(T), PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | flags, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    madvise(memory, count_ * sizeof(T), huge_pages ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
    data_ = static_cast<T*>(memory);
  }

  T* data_ = nullptr;
  size_t count_ = 0;
};

// Memory for weights, handed out in the order of their use: huge pages cover it, and one layer's
// last prefetch fetches the start of the next.
class Arena {
 public:
  template <class T>
  T* take(size_t count) {
    const size_t bytes = (count * sizeof(T) + 63) / 64 * 64;
    if (bytes > left_) {
      left_ = std::max(bytes, std::min(taken_, kMostSpare));
      next_ = parts_.emplace_back(left_, true).data();
    }
    left_ -= bytes;
    taken_ += bytes;
    return reinterpret_cast<T*>(std::exchange(next_, next_ + bytes));
  }

  // What has been taken stays where it is, and holds zeros.
  void release() {
    for (Buffer<char>& part : parts_) part.release(true);
  }

 private:
  static constexpr size_t kMostSpare = 256 << 20;  // Addresses only: it is never written.

  std::vector<Buffer<char>> parts_;
  char* next_ = nullptr;
  size_t left_ = 0, taken_ = 0;
};

// Rows of activations, with room after each for the rest of a product's strip.
class Matrix {
 public:
  // The odd cache line keeps rows out of each other's cache sets.
  static int stride_for(int columns, int value_bytes) {
    return round_up(columns, 4 * kPanel) + 64 / value_bytes;
  }

  // What it held is gone.
  void reshape(int rows, int columns) {
    stride_ = stride_for(columns, sizeof(float));
    buffer_.reserve(rows * stride_);
  }

  float* operator[](int row) const { return buffer_.data() + row * stride_; }
  ptrdiff_t stride() const { return stride_; }

 private:
  ptrdiff_t stride_ = 0;
  Buffer<float> buffer_;
};

}  // namespace kvfork
