// The integer formats. Each is a choice of codes, scales and arithmetic, so few kernels serve all.
#pragma once

#include <string_view>

#include "buffer.h"
#include "formats/gguf.h"
#include "formats/quantisers.h"
#include "matmul/integer_tile.h"

namespace kvfork {

struct IntegerFormat {
  // Where its weights come from: blocks of a GGUF file, or floats if `bytes` is 0.
  struct Source {
    void (*read)(const void* slice, int groups, PlainSlice& to);
    int values = 0, bytes = 0;
    bool rotated = false;
  };

  std::string_view name;  // As in models/formats.py.
  Source source;
  int zero;  // The code of a weight of 0.

  Scaling scaling;
  bool words;
  int bits, slice_fields, group_fields, long_fields, row_bytes;
  void (*pack)(const PlainSlice&, int groups, uint32_t* lane);
  void (*read_scales)(const char* unit, int groups, Scales& to);
  void (*quantise_row)(const float* values, int groups, int zero, void* row);
  void (*multiply_packed)(IntegerProduct&, int rows);
  void (*unpack)(const Plane* codes, int groups, Plane* to);  // Null if there is no need.
  void (*multiply_unpacked)(IntegerProduct&, int rows);

  int short_fields(int groups) const { return slice_fields + groups * group_fields; }
  int head_bytes(int groups) const { return (2 * short_fields(groups) + 4 * long_fields) * kUnit; }
  int unit_bytes(int groups) const { return head_bytes(groups) + groups * bits * sizeof(Plane); }
};

namespace detail {

template <class S>
void read_scales(const char* unit, int groups, Scales& __restrict to) {
  const char* longs = unit + (S::kShortFields + groups * S::kGroupFields) * sizeof(Bits);
#pragma GCC unroll 2
  for (int v = 0; v < 2; v++)
    S::read({unit + v * sizeof(Halves), longs + v * sizeof(Bits)}, groups, v, to);
}

template <class C, class S, class A>
constexpr IntegerFormat describe(std::string_view name, IntegerFormat::Source source, int zero) {
  IntegerFormat format{name,
                       source,
                       zero,
                       A::kScaling,
                       A::kWords,
                       C::kBits,
                       S::kShortFields,
                       S::kGroupFields,
                       S::kLongFields,
                       sizeof(typename A::Row),
                       pack_codes<C::kBits>,
                       read_scales<S>,
                       quantise_row<A>,
                       multiply_unit<A, C>,
                       nullptr,
                       multiply_unit<A, Unpacked<A>>};
  if constexpr (!std::is_same_v<C, Unpacked<A>>) format.unpack = unpack_unit<C>;
  return format;
}

}  // namespace detail

inline const IntegerFormat& integer_format(std::string_view name) {
  using detail::describe;
  using namespace gguf;
  using Int16 = Arithmetic<Scaling::kSlice, 8, Codes::kWords>;
  using Int8 = Arithmetic<ByteScales::kScaling, 8, Codes::kLarge>;
  using Large = Arithmetic<Scaling::kGroup, 8, Codes::kLarge>;
  using Small = Arithmetic<Scaling::kGroup, 8, Codes::kSmall>;
  using Offset = Arithmetic<Scaling::kGroupOffset, 8, Codes::kSmall>;
  using Nested4 = Arithmetic<Scaling::kNested, 8, Codes::kSmall>;
  using Nested5 = Arithmetic<Scaling::kNested, kHalfSums ? 4 : 8, Codes::kSmall>;
  using Nested6 = Arithmetic<Scaling::kNestedHalves, 4, Codes::kSmall>;
  using Table = LookedUp<NonLinear, kByteZero>;
  static constexpr IntegerFormat kFormats[] = {
      describe<Sixteen, WordScale, Int16>("int16", {quantise_int16}, 0),
      describe<Packed<8>, ByteScales, Int8>("int8", {quantise_int8, 0, 0, true}, kByteZero),
      describe<Packed<5>, NestedScales<true>, Nested5>("int5", {quantise_nested<5>, 0, 0, true}, 0),
      describe<Packed<4>, NestedScales<true>, Nested4>("int4", {quantise_nested<4>, 0, 0, true}, 0),
      describe<Packed<8>, GroupScales, Large>("Q8_0", {small_blocks<8, 1>, 32, 34}, kByteZero),
      describe<Packed<4>, GroupScales, Small>("Q4_0", {small_blocks<4, 1>, 32, 18}, 8),
      describe<Packed<5>, GroupScales, Small>("Q5_0", {small_blocks<5, 1>, 32, 22}, 16),
      describe<Packed<4>, GroupScalesAndOffsets<0>, Offset>("Q4_1", {small_blocks<4, 2>, 32, 20},
                                                            0),
      describe<Packed<5>, GroupScalesAndOffsets<16>, Offset>("Q5_1", {small_blocks<5, 2>, 32, 24},
                                                             16),
      describe<Packed<4>, NestedScales<false>, Nested4>("Q4_K", {nested_block<4>, 256, 144}, 0),
      describe<Packed<5>, NestedScales<false>, Nested5>("Q5_K", {nested_block<5>, 256, 176}, 0),
      describe<Packed<6>, NestedHalfScales, Nested6>("Q6_K", {q6_k, 256, 210}, 32),
      describe<Table, GroupScales, Large>("IQ4_NL", {small_blocks<4, 1>, 32, 18}, kByteZero),
      describe<Table, GroupMultiples, Large>("IQ4_XS", {iq4_xs, 256, 136}, kByteZero),
      describe<LookedUp<Fp4, 16>, GroupExponents, Small>("MXFP4", {mxfp4, 32, 17}, 16),
  };
  for (const IntegerFormat& format : kFormats)
    if (format.name == name) return format;
  throw std::invalid_argument("the native kernels do not know " + std::string(name));
}

}  // namespace kvfork
