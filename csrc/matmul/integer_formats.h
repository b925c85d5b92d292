// The integer formats. Each is a choice of codes, scales and arithmetic, so few kernels serve all.
#pragma once

#include <string_view>

#include "buffer.h"
#include "formats/gguf.h"
#include "formats/quantisers.h"
#include "formats/scaled.h"
#include "matmul/integer_tile.h"

namespace kvfork {

struct IntegerFormat {
  // Where its weights come from: blocks of a GGUF file, or floats if `bytes` is 0.
  // A `scaled` format reads its own.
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
  void (*read_scales)(const IntegerFormat&, const char* unit, int groups, Scales& to);
  void (*quantise_row)(const float* values, int groups, int zero, void* row);
  void (*multiply_packed)(IntegerProduct&, int rows);  // Null if its codes are always unpacked.
  // Null if there is no need.
  void (*unpack)(const Plane* codes, int groups, const uint32_t* grid, Plane* to);
  void (*multiply_unpacked)(IntegerProduct&, int rows);
  std::optional<Scaled> scaled = {};

  int short_fields(int groups) const {
    const bool spans = scaled && scaled->kind <= Scaled::kU8;
    return spans ? scaled->short_fields(groups) : slice_fields + groups * group_fields;
  }
  int head_bytes(int groups) const { return (2 * short_fields(groups) + 4 * long_fields) * kUnit; }
  int unit_bytes(int groups) const { return head_bytes(groups) + groups * bits * sizeof(Plane); }
};

namespace detail {

using SpanScales = FieldCounts<0, 0, 0>;  // `Scaled` lays them out.

template <class S>
void read_scales(const IntegerFormat& format, const char* unit, int groups, Scales& __restrict to) {
  const char* longs = unit + (S::kShortFields + groups * S::kGroupFields) * sizeof(Bits);
#pragma GCC unroll 2
  for (int v = 0; v < 2; v++) {
    const Head head{unit + v * sizeof(Halves), longs + v * sizeof(Bits)};
    if constexpr (std::is_same_v<S, SpanScales>)
      format.scaled->read_scales(head, groups, v, format.scaling != Scaling::kSpan, to);
    else S::read(head, groups, v, to);
  }
}

template <class C>
constexpr bool kGridded = false;
template <int kSpan, int kHighBits>
constexpr bool kGridded<Gridded<kSpan, kHighBits>> = true;

template <class C, class S, class A>
constexpr IntegerFormat describe(std::string_view name, IntegerFormat::Source source, int zero) {
  IntegerFormat format{
      name,
      source,
      zero,
      A::kScaling,
      A::kWords,
      C::kBits,
      S::kShortFields,
      S::kGroupFields,
      S::kLongFields,
      sizeof(typename A::Row),
      pack_codes < C::kBits,
      A::kWords || kGridded < C >>
      , read_scales<S>, quantise_row<A>, nullptr, nullptr, multiply_unit<A, Unpacked<A>>};
  // Tiles of their own for the rare codes of under 4 bits would only slow the build.
  if constexpr (C::kBits >= 4) format.multiply_packed = multiply_unit<A, C>;
  if constexpr (kGridded<C>) format.unpack = C::unpack;
  else if constexpr (!std::is_same_v<C, Unpacked<A>>) format.unpack = unpack_unit<C>;
  return format;
}

}  // namespace detail

inline IntegerFormat integer_format(const std::string& name) {
  using detail::describe, detail::SpanScales;
  using namespace gguf;
  using Int16 = Arithmetic<Scaling::kSlice, 8, Codes::kWords>;
  using Int8 = Arithmetic<ByteScales::kScaling, 8, Codes::kLarge>;
  using Large = Arithmetic<Scaling::kGroup, 8, Codes::kLarge>;
  using Small = Arithmetic<Scaling::kGroup, 8, Codes::kSmall>;
  using Offset = Arithmetic<Scaling::kGroupOffset, 8, Codes::kSmall>;
  using Nested4 = Arithmetic<Scaling::kNested, 8, Codes::kSmall>;
  using Nested5 = Arithmetic<Scaling::kNested, kHalfSums ? 4 : 8, Codes::kSmall>;
  using Nested6 = Arithmetic<Scaling::kNestedHalves, 4, Codes::kSmall>;
  using Spans = Arithmetic<Scaling::kSpan, 8, Codes::kSmall>;
  using LargeOffset = Arithmetic<Scaling::kGroupOffset, 8, Codes::kLarge>;
  using Half = Arithmetic<Scaling::kHalf, 4, Codes::kSmall>;
  using LargeHalf = Arithmetic<Scaling::kHalf, 4, Codes::kLarge>;
  using HalfOffset = Arithmetic<Scaling::kHalfOffset, 4, Codes::kSmall>;
  using Table = LookedUp<NonLinear, kByteZero>;
  using Floats = LookedUp<Fp4, 16>;
  using Xxs2 = Gridded<8, 0>;
  using Xs2 = Gridded<8, 1>;
  using S2 = Gridded<8, 2>;
  using Xxs3 = Gridded<4, 0>;
  using S3 = Gridded<4, 1>;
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
      describe<Floats, GroupExponents, Small>("MXFP4", {mxfp4, 32, 17}, 16),
      describe<Packed<2>, HalfMultiplesAndOffsets, HalfOffset>("Q2_K", {q2_k, 256, 84}, 0),
      describe<Packed<3>, NestedHalfScales, Nested6>("Q3_K", {q3_k, 256, 110}, 4),
      describe<Xxs2, OddMultiples<8, 8, Xxs2>, Large>("IQ2_XXS", {xxs_block<4>, 256, 66},
                                                      kByteZero),
      describe<Xs2, OddMultiples<16, 8, Xs2>, LargeHalf>("IQ2_XS", {iq2_xs, 256, 74}, kByteZero),
      describe<S2, OddMultiples<16, 8, S2>, LargeHalf>("IQ2_S", {s_block<4>, 256, 82}, kByteZero),
      describe<Xxs3, OddMultiples<8, 4, Xxs3>, Large>("IQ3_XXS", {xxs_block<8>, 256, 98},
                                                      kByteZero),
      describe<S3, OddMultiples<8, 1, S3>, Large>("IQ3_S", {s_block<8>, 256, 110}, kByteZero),
      describe<Packed<4>, SpanScales, Spans>("U4 in spans", {}, 0),
      describe<Packed<4>, SpanScales, Offset>("U4 in groups", {}, 0),
      describe<Packed<8>, SpanScales, Large>("U8 with no zeros", {}, kByteZero),
      describe<Packed<8>, SpanScales, LargeOffset>("U8 with zeros", {}, kByteZero),
      describe<Packed<8>, GroupShares, Large>("FP8 as bytes", {}, kByteZero),
      describe<Floats, HalfShares, Half>("NVFP4", {}, 16),
  };
  std::string inner = name;
  const std::optional<Scaled> scaled = Scaled::named(name);
  if (scaled && scaled->kind == Scaled::kU4)
    inner = scaled->span_groups() == kSpanGroups ? "U4 in spans" : "U4 in groups";
  if (scaled && scaled->kind == Scaled::kU8)
    inner = scaled->zeros ? "U8 with zeros" : "U8 with no zeros";
  if (scaled && scaled->kind == Scaled::kFp8) inner = "FP8 as bytes";
  for (IntegerFormat format : kFormats)
    if (format.name == inner) return format.scaled = scaled, format;
  throw std::invalid_argument("the native kernels do not know " + name);
}

}  // namespace kvfork
