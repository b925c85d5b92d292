// Memory for kernels: zeroed, aligned, and not resident until it is written.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <new>
#include <stdexcept>
#include <utility>

#include "formats.h"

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
    void* memory = mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    madvise(memory, count * sizeof(T), huge_pages ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
    data_ = static_cast<T*>(memory);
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

  T* data() const { return data_; }

 private:
  T* data_ = nullptr;
  size_t count_ = 0;
};

// Rows of activations. Columns past the last stay finite, so that padded weights can meet them.
template <class T>
class Matrix {
 public:
  // The odd cache line keeps rows out of each other's cache sets.
  explicit Matrix(int columns) : stride_(round_up(columns, 4 * kPanel) + 64 / sizeof(T)) {}

  void reserve(int rows) { buffer_.reserve(size_t(rows) * stride_); }
  T* operator[](int row) const { return buffer_.data() + row * stride_; }
  ptrdiff_t stride() const { return stride_; }

 private:
  ptrdiff_t stride_;
  Buffer<T> buffer_;
};

}  // namespace kvfork
