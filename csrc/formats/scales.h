// What turns a unit's codes into weights, and how each format stores it.
#pragma once

#include "formats/codes.h"

namespace kvfork {

// With c a code less its format's zero, in span s, group g or half-group h, a weight is:
enum class Scaling {
  kSlice,        // scale[0] * c
  kSpan,         // scale[s] * c + offset[s]
  kGroup,        // scale[g] * c
  kGroupOffset,  // scale[g] * c + offset[g]
  kHalf,         // scale[h] * c
  kHalfOffset,   // scale[h] * c + offset[h]
  kNested,       // scale[0] * multiplier[g] * c + offset[0] * minimum[g]
  kNestedHalves  // scale[0] * multiplier[h] * c
};

constexpr bool has_offsets(Scaling how) {
  return how == Scaling::kSpan || how == Scaling::kGroupOffset || how == Scaling::kHalfOffset;
}

// The half-groups that share an entry of `Scales::scale`.
constexpr int halves_of(Scaling how) {
  if (how == Scaling::kHalf || how == Scaling::kHalfOffset) return 1;
  if (how == Scaling::kGroup || how == Scaling::kGroupOffset) return 2;
  return 2 * (how == Scaling::kSpan ? kSpanGroups : kGroups);
}

// Of the low byte of each word. The code of NaN stands for 480.
KVFORK_INLINE Vec from_fp8(Halves codes) {
  return from_float16((codes & 0x80) << 8 | (codes & 0x7f) << 7) * 256.0f;
}

// Those of one unit, ready for its products.
struct Scales {
  std::array<Vec, 2> scale[2 * kGroups], offset[2 * kGroups];
  Plane multiplier[2 * kGroups];  // See `times`.
  Plane minimum[kGroups / 2];     // A word for each group.
  Plane start;                    // The weights' part of Winograd's correction.
};

// The fields at the head of a unit, for one of its two vectors.
struct Head {
  const char *shorts, *longs;

  Halves bits(int field) const { return load<Halves>(shorts + field * sizeof(Bits)); }
  Vec float16(int field) const { return from_float16(bits(field)); }
  Bits wide(int field) const { return __builtin_convertvector(bits(field), Bits); }
  Vec bfloat16(int field) const { return first_of_pair(wide(field)); }
  Bits word(int field) const { return load<Bits>(longs + field * sizeof(Plane)); }
};

// Each way to store them says how many fields it has, and reads those of vector `v`.
template <int kShorts, int kShortsOfGroup, int kLongs>
struct FieldCounts {
  static constexpr int kShortFields = kShorts, kGroupFields = kShortsOfGroup, kLongFields = kLongs;
};

// int16: a float32, and the words' `start`.
struct WordScale : FieldCounts<0, 0, 2> {
  static KVFORK_INLINE void read(Head head, int, int v, Scales& to) {
    to.scale[0][v] = Vec(head.word(0));
    to.start[v] = head.word(1);
  }
};

// int8: a float32, and for each group 4 bits that say by how many 32nds its own scale is smaller.
// That wins back what paired activations lose. Where sums are whole, one scale is faster and the
// bits are 0.
struct ByteScales : FieldCounts<0, 0, 2> {
  static constexpr Scaling kScaling = kHalfSums ? Scaling::kGroup : Scaling::kSlice;
  static constexpr int kMostLess = kHalfSums ? 15 : 0;

  static KVFORK_INLINE void read(Head head, int groups, int v, Scales& to) {
    const Vec part = Vec(head.word(0)) / 32;
    for (int g = 0; g < (kHalfSums ? groups : 1); g++)
      to.scale[g][v] = part * to_floats(32 - (head.word(1) >> 4 * g & 15));
  }
};

struct GroupScales : FieldCounts<0, 1, 0> {
  static KVFORK_INLINE void read(Head head, int groups, int v, Scales& to) {
    for (int g = 0; g < groups; g++) to.scale[g][v] = head.float16(g);
  }
};

// FP8: a float32, and a float16 for each group.
struct GroupShares : FieldCounts<0, 1, 1> {
  static KVFORK_INLINE void read(Head head, int groups, int v, Scales& to) {
    for (int g = 0; g < groups; g++) to.scale[g][v] = head.float16(g) * Vec(head.word(0));
  }
};

// NVFP4: a float32, and an FP8 for each half of a group. The table's values are doubled.
struct HalfShares : FieldCounts<0, 1, 1> {
  static KVFORK_INLINE void read(Head head, int groups, int v, Scales& to) {
    const Vec scale = Vec(head.word(0)) * 0.5f;
    for (int g = 0; g < groups; g++) {
      to.scale[2 * g][v] = from_fp8(head.bits(g)) * scale;
      to.scale[2 * g + 1][v] = from_fp8(head.bits(g) >> 8) * scale;
    }
  }
};

// The stored offset is that of code 0, and not of code `kZero`.
template <int kZero>
struct GroupScalesAndOffsets : FieldCounts<0, 2, 0> {
  static KVFORK_INLINE void read(Head head, int groups, int v, Scales& to) {
    for (int g = 0; g < groups; g++) {
      to.scale[g][v] = head.float16(2 * g);
      to.offset[g][v] = head.float16(2 * g + 1) + to.scale[g][v] * float(kZero);
    }
  }
};

// MXFP4: a byte e for each group, which stands for 2^(e - 128), since the table's values are
// doubled.
struct GroupExponents : FieldCounts<0, 0, 2> {
  static KVFORK_INLINE void read(Head head, int groups, int v, Scales& to) {
    for (int g = 0; g < groups; g++) {
      const Bits e = head.word(g / 4) >> (g % 4 * 8) & 255;
      to.scale[g][v] = Vec(Ints(e) < 2 ? (e + 1) << 21 : (e - 1) << 23);
    }
  }
};

// IQ4_XS: a float16, and a signed byte for each group.
struct GroupMultiples : FieldCounts<1, 0, 2> {
  static KVFORK_INLINE void read(Head head, int groups, int v, Scales& to) {
    const Vec scale = head.float16(0);
    for (int g = 0; g < groups; g++)
      to.scale[g][v] = scale * to_floats(Bits(Ints(head.word(g / 4) << (24 - g % 4 * 8)) >> 24));
  }
};

// Two 16-bit floats, and a multiplier and a minimum of 6 bits for each group, as in Q4_K. Byte i of
// the three fields has:
//   | top of multiplier i + 4 (2) | multiplier i (6) |
//   | top of minimum i + 4 (2)    | minimum i (6)    |
//   | rest of minimum i + 4 (4) | rest of multiplier i + 4 (4) |
template <bool kBFloat16>
struct NestedScales : FieldCounts<2, 0, 3> {
  static KVFORK_INLINE void read(Head head, int, int v, Scales& to) {
    to.scale[0][v] = kBFloat16 ? head.bfloat16(0) : head.float16(0);
    to.offset[0][v] = -(kBFloat16 ? head.bfloat16(1) : head.float16(1));
    const auto four = [&](int field, int half) {
      const Bits own = head.word(field), rest = head.word(2) >> 4 * field & byte_mask(4);
      return half ? rest | (own >> 2 & byte_mask(2) << 4) : own & byte_mask(6);
    };
#pragma GCC unroll 2
    for (int half = 0; half < 2; half++) {
      const Bits multipliers = four(0, half), minimums = four(1, half);
#pragma GCC unroll 4
      for (int i = 0; i < 4; i++) to.multiplier[4 * half + i][v] = multiplier(multipliers, i);
      to.minimum[2 * half][v] = minimums & 0x00ff00ffu;
      to.minimum[2 * half + 1][v] = odd_bytes(minimums);
    }
  }

  static void write(const int* multipliers, const int* minimums, uint32_t* fields) {
    fields[0] = fields[1] = fields[2] = 0;
    for (int field = 0; field < 2; field++)
      for (int i = 0; i < 4; i++) {
        const int* from = field ? minimums : multipliers;
        fields[field] |= uint32_t(from[i] | from[i + 4] >> 4 << 6) << 8 * i;
        fields[2] |= uint32_t(from[i + 4] & 15) << (8 * i + 4 * field);
      }
  }
};

// Where a group's word is among the words of `Scales::minimum`.
constexpr int minimum_place(int group) { return group / 4 * 4 + group % 2 * 2 + group % 4 / 2; }

// IQ2 and IQ3: a float16, and 4 bits n for each of `kCount` parts, which stand for (2n + 1) / kPer.
template <int kCount, int kPer, class Codes>
struct OddMultiples : FieldCounts<1, 0, kCount / 8 + Codes::kHighFields> {
  static KVFORK_INLINE void read(Head head, int, int v, Scales& to) {
    const Vec scale = head.float16(0) * (1.0f / kPer);
    for (int i = 0; i < kCount; i++)
      to.scale[i][v] = scale * to_floats((head.word(i / 8) >> i % 8 * 4 & 15) * 2 + 1);
  }
};

// Q2_K: two float16s, and for each half of a group a byte of its multiplier and then its minimum.
struct HalfMultiplesAndOffsets : FieldCounts<2, 0, 4> {
  static KVFORK_INLINE void read(Head head, int, int v, Scales& to) {
    const Vec scale = head.float16(0), offset = -head.float16(1);
    for (int h = 0; h < 2 * kGroups; h++) {
      const Bits both = head.word(h / 4) >> h % 4 * 8;
      to.scale[h][v] = scale * to_floats(both & 15);
      to.offset[h][v] = offset * to_floats(both >> 4 & 15);
    }
  }
};

// Q3_K and Q6_K: a float16, and a signed byte for each half of a group.
struct NestedHalfScales : FieldCounts<1, 0, 4> {
  static KVFORK_INLINE void read(Head head, int, int v, Scales& to) {
    to.scale[0][v] = head.float16(0);
#pragma GCC unroll 16
    for (int h = 0; h < 2 * kGroups; h++) to.multiplier[h][v] = multiplier(head.word(h / 4), h % 4);
  }
};

}  // namespace kvfork
