// Reads GGUF's blocks. Each function takes those of one output's slice, and changes no value.
#pragma once

#include "formats/codes.h"

namespace kvfork::gguf {

struct NonLinear {
  static constexpr int8_t kValues[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                         1,    13,   25,  38,  53,  69,  89,  113};
};

// Twice the values of a float with two bits of exponent and one of fraction.
struct Fp4 {
  static constexpr int8_t kValues[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
};

// The low halves of `count` bytes, and then their high halves.
KVFORK_INLINE void nibbles(const uint8_t* __restrict from, int count, uint8_t* __restrict to) {
  for (int i = 0; i < count; i++) to[i] = from[i] & 15, to[count + i] = from[i] >> 4;
}

// Q4_0, Q4_1, Q5_0, Q5_1, Q8_0 and IQ4_NL: | float16s | fifth bits | codes |
template <int kBits, int kFloats>
void small_blocks(const void* blocks, int groups, PlainSlice& to) {
  const uint8_t* from = static_cast<const uint8_t*>(blocks);
  for (int g = 0; g < groups; g++, from += 2 * kFloats + 4 * kBits) {
    std::memcpy(to.short_fields + g * kFloats, from, 2 * kFloats);
    const uint8_t* rest = from + 2 * kFloats;
    uint8_t* codes = to.bytes + g * kGroup;
    if (kBits == 8)
      for (int i = 0; i < kGroup; i += 8)
        store(codes + i, load<uint64_t>(rest + i) ^ kByteZero * 0x0101010101010101u);
    else nibbles(rest + 4 * (kBits - 4), 16, codes);
    // The product puts each of four bits at the bottom of its own byte.
    for (int i = 0; i < kGroup && kBits == 5; i += 4) {
      const uint32_t fifth = (load<uint32_t>(rest) >> i & 15) * 0x204081u & 0x01010101u;
      store(codes + i, load<uint32_t>(codes + i) | fifth << 4);
    }
  }
}

// | exponent | codes |
inline void mxfp4(const void* blocks, int groups, PlainSlice& to) {
  const uint8_t* from = static_cast<const uint8_t*>(blocks);
  to.long_fields[0] = to.long_fields[1] = 0;
  for (int g = 0; g < groups; g++, from += 17) {
    to.long_fields[g / 4] |= uint32_t(from[0]) << g % 4 * 8;
    nibbles(from + 1, 16, to.bytes + g * kGroup);
  }
}

// Q4_K and Q5_K: | two float16s | 12 bytes of scales | fifth bits, a byte for 8 groups | codes |
template <int kBits>
void nested_block(const void* block, int, PlainSlice& to) {
  const uint8_t* from = static_cast<const uint8_t*>(block);
  std::memcpy(to.short_fields, from, 4);
  std::memcpy(to.long_fields, from + 4, 12);
  for (int g = 0; g < kGroups; g += 2)
    nibbles(from + 16 + 32 * (kBits - 4) + 16 * g, kGroup, to.bytes + g * kGroup);
  for (int i = 0; i < kSlice && kBits == 5; i += 4) {
    const uint32_t fifth = load<uint32_t>(from + 16 + i % kGroup) >> i / kGroup & byte_mask(1);
    store(to.bytes + i, load<uint32_t>(to.bytes + i) | fifth << 4);
  }
}

// | low 4 bits | top 2 bits, a byte for 4 groups | 16 multipliers | float16 |
inline void q6_k(const void* block, int, PlainSlice& to) {
  const uint8_t* from = static_cast<const uint8_t*>(block);
  for (int half = 0; half < 2; half++) {
    uint8_t* codes = to.bytes + 128 * half;
    nibbles(from + 64 * half, 64, codes);
    for (int i = 0; i < 128; i += 4) {
      const uint32_t tops = load<uint32_t>(from + 128 + 32 * half + i % kGroup);
      store(codes + i, load<uint32_t>(codes + i) | (tops >> i / kGroup * 2 & byte_mask(2)) << 4);
    }
  }
  std::memcpy(to.long_fields, from + 192, 16);
  std::memcpy(to.short_fields, from + 208, 2);
}

// Each 32 bytes have 32 codes in their lowest two bits, the next 32 above those, and so on.
KVFORK_INLINE void two_bits(const uint8_t* from, uint8_t* to) {
  for (int i = 0; i < kSlice; i += 4)
    store(to + i, load<uint32_t>(from + i / 128 * 32 + i % 32) >> i / 32 % 4 * 2 & byte_mask(2));
}

// | 16 bytes of multipliers and minimums | codes | two float16s |
inline void q2_k(const void* block, int, PlainSlice& to) {
  const uint8_t* from = static_cast<const uint8_t*>(block);
  std::memcpy(to.long_fields, from, 16);
  two_bits(from + 16, to.bytes);
  std::memcpy(to.short_fields, from + 80, 4);
}

// | third bits, a byte for 8 groups | low 2 bits | the multipliers' low 4, and top 2 | float16 |
inline void q3_k(const void* block, int, PlainSlice& to) {
  const uint8_t* from = static_cast<const uint8_t*>(block);
  two_bits(from + 32, to.bytes);
  for (int i = 0; i < kSlice; i += 4) {
    const uint32_t third = load<uint32_t>(from + i % kGroup) >> i / kGroup & byte_mask(1);
    store(to.bytes + i, load<uint32_t>(to.bytes + i) | third << 2);
  }
  int8_t multipliers[2 * kGroups];
  for (int h = 0; h < 2 * kGroups; h++)
    multipliers[h] = int8_t(
        ((from[96 + h % 8] >> h / 8 * 4 & 15) | (from[104 + h % 4] >> h / 4 * 2 & 3) << 4) - 32);
  std::memcpy(to.long_fields, multipliers, sizeof multipliers);
  std::memcpy(to.short_fields, from + 108, 2);
}

// A group's planes for `Gridded`. Bit i of `signs` is that of weight i.
KVFORK_INLINE void grid_group(const uint8_t* indices, int count, uint32_t signs, int g,
                              PlainSlice& to) {
  uint32_t by_step = 0;  // The product puts each of four bits at the bottom of its own byte.
  for (int s = 0; s < kSteps; s++)
    by_step |= ((signs >> 4 * s & 15) * 0x204081u & byte_mask(1)) << s;
  std::memcpy(to.bytes + g * (count + 4), indices, count);
  store(to.bytes + g * (count + 4) + count, by_step);
}

// Of eight signs, the last makes the number of minuses even.
KVFORK_INLINE uint32_t with_parity(uint32_t seven) { return seven | __builtin_parity(seven) << 7; }

// IQ2_XXS: | float16 | for each group, 4 indices and a word |
// IQ3_XXS: | float16 | 64 indices | a word for each group |
// A word is four times seven signs, and the multiplier.
template <int kIndices>
void xxs_block(const void* block, int, PlainSlice& to) {
  const uint8_t* from = static_cast<const uint8_t*>(block);
  std::memcpy(to.short_fields, from, 2);
  to.long_fields[0] = 0;
  for (int g = 0; g < kGroups; g++) {
    const uint32_t word = load<uint32_t>(from + (kIndices == 4 ? 6 + 8 * g : 66 + 4 * g));
    uint32_t signs = 0;
    for (int i = 0; i < 4; i++) signs |= with_parity(word >> 7 * i & 127) << 8 * i;
    grid_group(from + 2 + 8 * g, kIndices, signs, g, to);
    to.long_fields[0] |= word >> 28 << 4 * g;
  }
}

// | float16 | 32 times an index of 9 bits and seven signs | multipliers |
inline void iq2_xs(const void* block, int, PlainSlice& to) {
  const uint8_t* from = static_cast<const uint8_t*>(block);
  std::memcpy(to.short_fields, from, 2);
  std::memcpy(to.long_fields, from + 66, 8);
  to.long_fields[2] = 0;
  for (int g = 0; g < kGroups; g++) {
    uint8_t indices[4];
    uint32_t signs = 0;
    for (int i = 0; i < 4; i++) {
      const uint32_t both = load<uint16_t>(from + 2 + 8 * g + 2 * i);
      indices[i] = uint8_t(both), signs |= with_parity(both >> 9) << 8 * i;
      to.long_fields[2] |= (both >> 8 & 1) << (4 * g + i);
    }
    grid_group(indices, 4, signs, g, to);
  }
}

// IQ2_S: | float16 | 32 indices | signs | 8 bytes of high bits | multipliers |
// IQ3_S: | float16 | 64 indices | 8 bytes of high bits | signs | multipliers |
template <int kIndices>
void s_block(const void* block, int, PlainSlice& to) {
  constexpr int kSigns = kIndices == 4 ? 34 : 74, kMultiplierFields = 8 / kIndices;
  const uint8_t* from = static_cast<const uint8_t*>(block);
  std::memcpy(to.short_fields, from, 2);
  std::memcpy(to.long_fields, from + 42 + 8 * kIndices, 4 * kMultiplierFields);
  std::memcpy(to.long_fields + kMultiplierFields, from + 66, 8);
  for (int g = 0; g < kGroups; g++)
    grid_group(from + 2 + g * kIndices, kIndices, load<uint32_t>(from + kSigns + 4 * g), g, to);
}

// | float16 | the multipliers' top 2 bits | their low 4 bits | codes |
inline void iq4_xs(const void* block, int, PlainSlice& to) {
  const uint8_t* from = static_cast<const uint8_t*>(block);
  std::memcpy(to.short_fields, from, 2);
  const uint32_t tops = load<uint16_t>(from + 2), lows = load<uint32_t>(from + 4);
  int8_t multipliers[kGroups];
  for (int g = 0; g < kGroups; g++) {
    multipliers[g] = int8_t(int((lows >> 4 * g & 15) | (tops >> 2 * g & 3) << 4) - 32);
    nibbles(from + 8 + 16 * g, 16, to.bytes + g * kGroup);
  }
  std::memcpy(to.long_fields, multipliers, kGroups);
}

}  // namespace kvfork::gguf
