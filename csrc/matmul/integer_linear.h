// A linear layer on integer weights. Memory holds their units by strip, then slice, then output.
#pragma once

#include "formats/rotation.h"
#include "matmul/integer_formats.h"
#include "matmul/linear.h"

namespace kvfork {

class IntegerLinear final : public Linear {
 public:
  // `arena` outlives the layer. Weights that come as floats come in `dtype`. `grid` is for
  // `Gridded` codes, and `order` has the input of each column. Both are filled later.
  IntegerLinear(Arena& arena, const IntegerFormat& format, Format dtype, int outputs, int inputs,
                const uint32_t* grid = nullptr, const float* order = nullptr)
      : Linear(outputs, inputs, kTileRows, ceil_div(inputs, kSlice) * format.row_bytes),
        format_(format),
        dtype_(dtype),
        grid_(grid),
        order_(order),
        slices_(ceil_div(inputs, kSlice)),
        slice_bytes_(kUnits * format.unit_bytes(kGroups)),
        strip_bytes_((slices_ - 1) * slice_bytes_ +
                     kUnits * format.unit_bytes(groups(slices_ - 1))),
        weights_(arena.take<char>(ceil_div(outputs, kStrip) * strip_bytes_)) {
    require(!format.source.bytes || inputs % format.source.values == 0,
            "a matrix's inputs are not a whole number of its format's blocks");
  }

  size_t source_bytes(int) const override {
    const auto& source = format_.source;
    if (format_.scaled) return format_.scaled->row_bytes(inputs);
    return source.bytes ? size_t(inputs) / source.values * source.bytes
                        : inputs * stored_bytes(dtype_);
  }

  void pack(int output, const void* values) override {
    const auto& source = format_.source;
    const char* from = static_cast<const char*>(values);
    for (int slice = 0; slice < slices_; slice++) {
      const int groups = this->groups(slice), lane = output % kUnit;
      PlainSlice plain;
      if (format_.scaled) {
        format_.scaled->read(static_cast<const uint8_t*>(values), inputs, slice, plain);
      } else if (source.bytes) {
        source.read(from + size_t(slice) * kSlice / source.values * source.bytes, groups, plain);
      } else {
        alignas(64) float floats[kSlice];
        take_slice(from, dtype_, slice, floats);
        source.read(floats, groups, plain);
      }
      char* to = unit(output, slice);
      for (int i = 0; i < format_.short_fields(groups); i++, to += 2 * kUnit)
        store(to + 2 * lane, plain.short_fields[i]);
      for (int i = 0; i < format_.long_fields; i++, to += 4 * kUnit)
        store(to + 4 * lane, plain.long_fields[i]);
      format_.pack(plain, groups, reinterpret_cast<uint32_t*>(to) + lane);
    }
  }

  void unpack(int output, float* weights) const override {
    for (int slice = 0; slice < slices_; slice++) {
      Scales scales;
      Room room;
      const int groups = this->groups(slice);
      const Plane* codes = open(unit(output, slice), groups, scales, &room);
      alignas(64) float values[kSlice];
      for (int half = 0; half < 2 * groups; half++)
        unpack_half_group(codes, scales, half, output % kUnit, values + half * kGroup / 2);
      if (format_.source.rotated) rotate_back(values, groups * kGroup);
      std::copy_n(values, std::min(kSlice, inputs - slice * kSlice), weights + slice * kSlice);
    }
  }

  // The rows' slices lie by slice, then row, so that a tile finds its own together.
  void prepare(Threads& threads, const Operands& x, int first_row, int rows, int,
               int) const override {
    Operands::Prepared& to = x.prepared;
    to.first_row = first_row, to.rows = rows;
    to.codes.reserve(size_t(rows) * slices_ * format_.row_bytes);
    threads.each_row(rows, [&](int row, int) {
      for (int slice = 0; slice < slices_; slice++) {
        const float* values = static_cast<const float*>(x.at(first_row + row, slice * kSlice));
        alignas(64) float copy[kSlice];
        if (order_) {
          take_in_order(static_cast<const float*>(x.at(first_row + row, 0)), slice, copy);
          values = copy;
        } else if (format_.source.rotated || (slice + 1 == slices_ && inputs % kGroup)) {
          take_slice(x.at(first_row + row, 0), Format::kFloat32, slice, copy);
          values = copy;
        }
        format_.quantise_row(values, groups(slice), format_.zero,
                             row_of(to, slice, first_row + row));
      }
    });
  }

  bool prepares_for_others() const override { return !order_; }

 private:
  static constexpr int kUnits = kStrip / kUnit;  // In a strip.
  // Bytes from what a starved tile reads to what it fetches.
  static constexpr int kLead = kSpreadsFetches ? 20 << 10 : 4 << 10;
  using Room = Plane[kGroups * kSteps];

  int groups(int slice) const {
    return std::min(kGroups, ceil_div(inputs - slice * kSlice, kGroup));
  }

  char* unit(int output, int slice) const {
    return weights_ + output / kStrip * strip_bytes_ + slice * slice_bytes_ +
           output % kStrip / kUnit * format_.unit_bytes(groups(slice));
  }

  char* row_of(const Operands::Prepared& x, int slice, int row) const {
    return x.codes.data() + (size_t(slice) * x.rows + row - x.first_row) * format_.row_bytes;
  }

  // A slice of a row of floats, padded to whole groups, and rotated if the format is.
  void take_slice(const void* row, Format dtype, int slice, float* to) const {
    const int count = std::min(kSlice, inputs - slice * kSlice), padded = round_up(count, kGroup);
    widen_row(dtype, static_cast<const char*>(row) + slice * kSlice * stored_bytes(dtype), count,
              to);
    std::fill(to + count, to + padded, 0.0f);
    if (format_.source.rotated) rotate(to, padded);
  }

  void take_in_order(const float* row, int slice, float* to) const {
    const int count = std::min(kSlice, inputs - slice * kSlice);
    for (int i = 0; i < count; i++) to[i] = row[int(order_[slice * kSlice + i])];
    std::fill(to + count, to + round_up(count, kGroup), 0.0f);
  }

  // Reads a unit's scales. Returns its codes, unpacked if there is `room`.
  const Plane* open(const char* unit, int groups, Scales& scales, Room* room) const {
    format_.read_scales(format_, unit, groups, scales);
    const Plane* codes = reinterpret_cast<const Plane*>(unit + format_.head_bytes(groups));
    if (!room || !format_.unpack) return codes;
    format_.unpack(codes, groups, grid_, *room);
    return *room;
  }

  void unpack_half_group(const Plane* codes, const Scales& scales, int half, int lane,
                         float* to) const {
    const int g = half / 2, v = lane / kLanes, at = lane % kLanes;
    const Scaling scaling = format_.scaling;
    const int nth = half / halves_of(scaling);
    float scale = scales.scale[nth][v][at];
    float offset = has_offsets(scaling) ? scales.offset[nth][v][at] : 0;
    if (scaling == Scaling::kNestedHalves) scale *= int16_t(scales.multiplier[half][v][at]);
    if (scaling == Scaling::kNested) {
      const int place = minimum_place(g);
      scale *= int16_t(scales.multiplier[g][v][at]);
      offset =
          scales.offset[0][v][at] * int16_t(scales.minimum[place / 2][v][at] >> place % 2 * 16);
    }
    for (int i = 0, k = half * kGroup / 2; i < kGroup / 2; i++, k++) {
      const int code = format_.words ? int16_t(codes[k / 2][v][at] >> k % 2 * 16)
                                     : int8_t((codes[k / 4][v][at] >> k % 4 * 8) - format_.zero);
      to[i] = scale * code + offset;
    }
  }

  void multiply(const Operands& x, int row, int rows, int first, int last,
                float* sums) const override {
    std::fill_n(sums, (last - first) * rows * kStrip, 0.0f);
    // A few rows unpack the codes in their tiles, which then wait for memory all the same.
    // On AVX2, nibbles cost less to unpack in four tiles than in a pass of their own.
    const int most = kLanes == 8 && format_.bits == 4 ? 4 : 1 + (rows < kTileRows);
    const bool few = format_.multiply_packed && tiles_for(rows) <= most;
    const auto tiles = few ? format_.multiply_packed : format_.multiply_unpacked;
    Scales scales;
    Room room;
    for (int slice = 0; slice < slices_; slice++) {
      const int groups = this->groups(slice), bytes = format_.unit_bytes(groups);
      const int pace = ceil_div(bytes, groups * tiles_for(rows));
      for (int strip = first; strip < last; strip++) {
        const char* at = unit(strip * kStrip, slice);
        // From these units to the ones that follow them.
        const ptrdiff_t lead = last - first == 1     ? std::max(kLead, kUnits * bytes)
                               : strip + 1 < last    ? strip_bytes_
                               : slice + 1 < slices_ ? unit(first * kStrip, slice + 1) - at
                                                     : kUnits * bytes;
        for (int u = 0; u < kUnits; u++, at += bytes) {
          IntegerProduct product{open(at, groups, scales, few ? nullptr : &room),
                                 &scales,
                                 groups,
                                 row_of(x.prepared, slice, row),
                                 sums + (strip - first) * rows * kStrip + u * kUnit,
                                 reinterpret_cast<uintptr_t>(at) + lead,
                                 pace,
                                 rows <= 2};
          tiles(product, rows);
        }
      }
    }
  }

  const IntegerFormat format_;
  const Format dtype_;
  const uint32_t* const grid_;
  const float* const order_;
  const int slices_;
  const ptrdiff_t slice_bytes_, strip_bytes_;
  char* const weights_;
};

}  // namespace kvfork
