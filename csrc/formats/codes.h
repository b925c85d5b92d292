// How the integer codes of weights lie in memory.
//
// A *unit* is two vectors of outputs by a *slice* of up to 256 inputs. A slice has *groups* of 32
// inputs, and a group has 8 *steps* of 4. Each output keeps to its own lane:
//
//   unit:   | 16-bit fields of the scales | 32-bit fields | group 0 | group 1 | ...
//   group:  | plane 0 | plane 1 | ...     as many planes as a code has bits
//   plane:  | 32 bits of output 0 | of output 1 | ...
//
// Each byte of a plane holds bits of the codes that have that place in their steps.
#pragma once

#include <array>

#include "simd/integers.h"

namespace kvfork {

constexpr int kSlice = 256, kGroup = 32, kGroups = kSlice / kGroup, kSteps = kGroup / 4;
constexpr int kSpanGroups = 4;     // That may share a scale in `Scaling::kSpan`.
constexpr int kUnit = 2 * kLanes;  // Outputs.

using Plane = std::array<Bits, 2>;

// Calls `field(plane, its lowest bit, bits, their place in the code)` for each part of a step's
// codes. Most steps lie whole at the bottom of a plane, and the others fill what is left.
template <int kBits, class Field>
KVFORK_INLINE void each_field(int step, const Field& field) {
  if constexpr (kBits == 8) {
    field(step, 0, 8, 0);
  } else if constexpr (kBits == 4) {
    field(step / 2, step % 2 * 4, 4, 0);
  } else if constexpr (kBits < 4) {
    field(step / 4, step % 4 * 2, 2, 0);
    if (kBits == 3) field(2, step, 1, 2);
  } else if constexpr (kBits == 6) {
    const int first = step / 4 * 3;
    if (step % 4 < 3) return field(first + step % 4, 0, 6, 0);
    field(first, 6, 2, 0), field(first + 1, 6, 2, 2), field(first + 2, 6, 2, 4);
  } else {
    static_assert(kBits == 5);
    if (step < 5) return field(step, 0, 5, 0);
    field(step - 5, 5, 3, 0);
    if (step < 7) field(step - 2, 5, 2, 3);
    else field(3, 7, 1, 3), field(4, 7, 1, 4);
  }
}

constexpr uint32_t byte_mask(int bits) { return ((1u << bits) - 1) * 0x01010101u; }

// Codes of up to 8 bits, which stand for themselves.
template <int kWidth>
struct Packed {
  static constexpr int kBits = kWidth;

  static KVFORK_INLINE Bits step(const Plane* group, int step, int vector) {
    Bits codes{};
    each_field<kBits>(step, [&](int plane, int low, int bits, int place) {
      const Bits all = group[plane][vector];
      codes |= (low < place ? all << (place - low) : all >> (low - place)) & byte_mask(bits)
                                                                                 << place;
    });
    return codes;
  }
};

// Codes of 4 bits, which stand for `Table::kValues`. It gives those, plus `kZero`.
template <class Table, int kZero>
struct LookedUp {
  static constexpr int kBits = 4;

  static KVFORK_INLINE Bits step(const Plane* group, int step, int vector) {
    static constexpr auto kTable = [] {
      std::array<uint8_t, sizeof(Bits)> table{};
      for (size_t i = 0; i < table.size(); i++) table[i] = uint8_t(Table::kValues[i % 16] + kZero);
      return table;
    }();
    return choose_bytes(load<Bits>(&kTable), Packed<4>::step(group, step, vector));
  }
};

// A step is two planes, of its first two words and its last two.
struct Sixteen {
  static constexpr int kBits = 16;
};

// Each index chooses the sizes of `kSpan` weights from a grid, which has a byte for each. A group
// has planes of the indices' low bytes, and then one of signs: bit `step` of each byte. The
// indices' `kHighBits` are the unit's last 32-bit fields.
template <int kSpan, int kHighBits>
struct Gridded {
  static constexpr int kIndices = kGroup / kSpan, kBits = kIndices / 4 + 1;
  static constexpr int kHighFields = kGroups * kIndices * kHighBits / 32;

  static void unpack(const Plane* codes, int groups, const uint32_t* grid, Plane* __restrict to) {
    const Plane* const high = codes - kHighFields;
    for (int g = 0; g < groups; g++, codes += kBits)
      for (int s = 0; s < kSteps; s++, to++)
        for (int v = 0; v < 2; v++) {
          const int nth = s * 4 / kSpan, at = (g * kIndices + nth) * kHighBits;
          Bits index = codes[nth / 4][v] >> nth % 4 * 8 & 255;
          if (kHighBits) index |= (high[at / 32][v] >> at % 32 & ((1 << kHighBits) - 1)) << 8;
          const Bits sizes = gather(grid + s % (kSpan / 4), index * (kSpan / 4));
          const Bits minus = codes[kBits - 1][v] >> s & byte_mask(1);
          // No size is 0, so no byte carries.
          (*to)[v] = ((sizes ^ ((minus << 8) - minus)) + minus) ^ kByteZero * byte_mask(1);
        }
  }
};

constexpr int kGridWords = 2048;  // Of the largest.

// One output's slice, on its way into a unit.
struct PlainSlice {
  union {
    alignas(64) uint8_t bytes[kSlice];
    int16_t words[kSlice];  // For `Sixteen`. The planes of `Gridded` are here too, as they are.
  };
  uint16_t short_fields[3 * kGroups];
  uint32_t long_fields[4];
};

// Writes one output's lane of the planes.
template <int kBits, bool kAsTheyAre>
void pack_codes(const PlainSlice& slice, int groups, uint32_t* lane) {
  for (int group = 0; group < groups; group++, lane += kBits * kUnit) {
    uint32_t planes[kBits] = {};
    if constexpr (kAsTheyAre) {
      std::memcpy(planes, slice.words + group * 2 * kBits, sizeof planes);
    } else {
#pragma GCC unroll 8
      for (int step = 0; step < kSteps; step++) {
        const uint32_t codes = load<uint32_t>(slice.bytes + group * kGroup + 4 * step);
        each_field<kBits>(step, [&](int plane, int low, int bits, int place) {
          planes[plane] |= (codes >> place & byte_mask(bits)) << low;
        });
      }
    }
    for (int plane = 0; plane < kBits; plane++) store(lane + plane * kUnit, planes[plane]);
  }
}

}  // namespace kvfork
