// Reads the formats of checkpoints, whose rows come with their fields end to end:
//   | codes | a scale for each span | a zero for each span, or NVFP4's multipliers |
// See `scaled_format` in models/formats.py.
#pragma once

#include <numeric>
#include <optional>
#include <string>

#include "buffer.h"
#include "formats/rounding.h"
#include "formats/scales.h"

namespace kvfork {

class Scaled {
 public:
  enum Kind { kU4, kU8, kFp8, kNvfp4 };

  static std::optional<Scaled> named(const std::string& name) {
    if (name == "NVFP4") return Scaled(kNvfp4, 0, Format::kFloat32, false);
    const size_t dash = name.find('-');
    if (dash == name.npos) return {};
    const auto has = [&](const char* part) { return name.find(part) != name.npos; };
    const Format scales = has("-float32")   ? Format::kFloat32
                          : has("-float16") ? Format::kFloat16
                                            : Format::kBFloat16;
    const Scaled found(has("U4-")   ? kU4
                       : has("U8-") ? kU8
                                    : kFp8,
                       std::stoi(name.substr(dash + 1)), scales, has("-zeros"));
    require(found.span_ >= 0 && (found.kind == kFp8 || found.span_ % kGroup == 0),
            "a span of integers is not a whole number of groups");
    return found;
  }

  Kind kind;
  bool zeros;

  // A unit of integers repeats a scale for each half of a slice, if not more often. Its fields are
  // those scales, in one short or two, and then their zeros, in bytes.
  int span_groups() const { return span_groups_; }
  int short_fields(int groups) const {
    return spans(groups) * scale_shorts() + (zeros ? ceil_div(spans(groups), 2) : 0);
  }

  // With `by_group`, each group gets a copy.
  KVFORK_INLINE void read_scales(Head head, int groups, int v, bool by_group, Scales& to) const {
    const int count = spans(groups), copies = by_group ? span_groups_ : 1;
    for (int span = 0; span < count; span++) {
      const Vec scale = scales_ == Format::kFloat16 ? head.float16(span)
                        : scales_ == Format::kBFloat16
                            ? head.bfloat16(span)
                            : Vec(head.wide(2 * span) | head.wide(2 * span + 1) << 16);
      Vec zero = splat(kind == kU4 ? 8 : 128);
      if (zeros)
        zero = to_floats(head.wide(count * scale_shorts() + span / 2) >> span % 2 * 8 & 255);
      const Vec offset = scale * (float(kind == kU4 ? 0 : 128) - zero);
      for (int at = span * copies; at < (span + 1) * copies; at++)
        to.scale[at][v] = scale, to.offset[at][v] = offset;
    }
  }

  int count(int inputs) const { return index(inputs - 1) + 1; }  // Of a row's scales.
  size_t row_bytes(int inputs) const {
    return end_of_scales(inputs) + (kind == kNvfp4 ? ceil_div(inputs, 16) : zeros * count(inputs));
  }

  void read(const uint8_t* row, int inputs, int slice, PlainSlice& to) const {
    const int first = slice * kSlice, size = std::min(kSlice, inputs - first);
    const int groups = ceil_div(size, kGroup);
    const uint8_t *scales = row + code_bytes(inputs), *rest = row + end_of_scales(inputs);
    std::memset(&to, 0, sizeof to);
    if (kind == kFp8) return round_fp8(row + first, scales, first, size, to);
    if (kind == kU8)
      for (int i = 0; i < size; i++) to.bytes[i] = row[first + i] ^ 128 ^ kByteZero;
    else
      for (int i = 0; i < ceil_div(size, 2); i++)
        to.bytes[2 * i] = row[first / 2 + i] & 15, to.bytes[2 * i + 1] = row[first / 2 + i] >> 4;
    if (kind == kNvfp4) {
      std::memcpy(to.short_fields, rest + first / 16, ceil_div(size, 16));
      return void(std::memcpy(to.long_fields, scales, 4));
    }
    uint8_t* const own = reinterpret_cast<uint8_t*>(to.short_fields);
    const int bytes = 2 * scale_shorts();
    for (int span = 0; span < spans(groups); span++) {
      const int at = index(first + span * span_groups_ * kGroup);
      std::memcpy(own + span * bytes, scales + at * bytes, bytes);
      if (zeros) own[spans(groups) * bytes + span] = rest[at];
    }
  }

 private:
  Scaled(Kind kind, int span, Format scales, bool zeros)
      : kind(kind),
        zeros(zeros),
        span_(span),
        span_groups_(std::gcd(span / kGroup, kSpanGroups)),
        scales_(scales) {}

  int scale_shorts() const { return scales_ == Format::kFloat32 ? 2 : 1; }
  int spans(int groups) const { return (groups + span_groups_ - 1) >> span_groups_ / 2; }
  int index(int input) const { return span_ ? input / span_ : 0; }
  int code_bytes(int inputs) const {
    return kind == kU4 || kind == kNvfp4 ? ceil_div(inputs, 2) : inputs;
  }
  int end_of_scales(int inputs) const {
    return code_bytes(inputs) + count(inputs) * 2 * scale_shorts();
  }

  float scale_of(const uint8_t* scales, int input) const {
    float found[kLanes];
    widen_row(scales_, scales + index(input) * 2 * scale_shorts(), 1, found);
    return found[0];
  }

  // No instruction multiplies FP8, so a group becomes bytes under a power of two. Those hold its
  // four highest binades exactly, and the rest to 1/128 of its largest weight.
  void round_fp8(const uint8_t* codes, const uint8_t* scales, int first, int size,
                 PlainSlice& to) const {
    alignas(64) uint16_t wide[kSlice] = {};
    std::copy_n(codes, size, wide);
    float units[kSlice / kGroup + kLanes] = {}, largest = 0;
    for (int g = 0, at = 0; at < size; g++, at += kGroup) {
      float values[kGroup];
      for (int i = 0; i < kGroup; i += kLanes)
        store(values + i, from_fp8(load<Halves>(wide + at + i)));
      const bool one_scale = span_ % kGroup == 0;
      for (int i = 0; !one_scale && i < std::min(kGroup, size - at); i++)
        values[i] *= scale_of(scales, first + at + i);
      const float top = largest_of(values, kGroup);
      const uint32_t binade = load<uint32_t>(&top) & 0x7f800000u;
      const Factors factors =
          one_scale ? factors_for(load<float>(&binade), 64) : factors_for(top, kLargestByte);
      store_codes(values, kGroup, factors, reinterpret_cast<int8_t*>(to.bytes) + at);
      units[g] = factors.scale * (one_scale ? scale_of(scales, first + at) : 1);
      largest = std::max(largest, std::abs(units[g]));
    }
    for (uint8_t& code : to.bytes) code ^= kByteZero;
    const Factors slice = factors_for(largest, 1 << 14);  // For all of float16's range.
    store(to.long_fields, slice.scale);
    for (int g = 0; g < kGroups; g += kLanes)
      store_up_to(to.short_fields + g, to_float16(load(units + g) * slice.to_codes), kGroups - g);
  }

  int span_, span_groups_;
  Format scales_;
};

}  // namespace kvfork
