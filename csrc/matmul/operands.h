// The left side of a product with weights: rows of activations, in the form that it takes them.
#pragma once

#include "buffer.h"

namespace kvfork {

class Operands {
 public:
  explicit Operands(Format weights)
      : value_bytes_(
            with_format(weights, [](auto f) { return sizeof(typename decltype(f)::Operand); })) {}

  // What it held is gone.
  void reshape(int rows, int columns) {
    stride_ = Matrix::stride_for(columns, value_bytes());
    buffer_.reserve(rows * stride_ * value_bytes());
    // Products take two columns at a time. The spare one has weight 0, but 0 x NaN is NaN.
    for (int row = 0; row < rows && columns % 2; row++)
      std::memset(at(row, columns), 0, value_bytes());
  }

  // Sets a vector of values, or the `left` that there is room for.
  KVFORK_INLINE void set(int row, int column, Vec values, int left = kLanes) const {
    void* to = at(row, column);
    if (value_bytes() == sizeof(float)) store_up_to(static_cast<float*>(to), values, left);
    else store_up_to(static_cast<uint16_t*>(to), to_bfloat16(values), left);
  }

  void copy_row(int row, const Operands& from, int source) const {
    std::memmove(at(row, 0), from.at(source, 0), stride_ * value_bytes());
  }

  void* at(int row, int column) const {
    return buffer_.data() + (row * stride_ + column) * value_bytes();
  }

  ptrdiff_t stride() const { return stride_; }
  int value_bytes() const { return kAllFloat32 ? sizeof(float) : value_bytes_; }

  // What `Linear::prepare` leaves for the tasks of one product.
  struct Prepared {
    Buffer<char> codes;
    int first_row = 0, rows = 0;  // Those that `codes` holds.
    Matrix results;
  };
  mutable Prepared prepared;

 private:
  static constexpr bool kAllFloat32 = sizeof(BFloat16::Operand) == sizeof(float);

  int value_bytes_;
  ptrdiff_t stride_ = 0;
  Buffer<char> buffer_;
};

}  // namespace kvfork
