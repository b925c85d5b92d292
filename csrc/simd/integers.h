// Integer dot products, lane by lane. A 32-bit lane holds two words or four bytes, and sums wrap.
#pragma once

#include <utility>

#include "simd/vector.h"

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

#if defined(__AVX512F__)
#define KVFORK_X86(name, ...) Bits(_mm512_##name(__VA_ARGS__))
#define KVFORK_REGISTER __m512i
#elif defined(__AVX2__)
#define KVFORK_X86(name, ...) Bits(_mm256_##name(__VA_ARGS__))
#define KVFORK_REGISTER __m256i
#elif defined(__aarch64__) && !defined(KVFORK_EMULATE_AVX512)
#define KVFORK_NEON
#endif

namespace kvfork {

// Without VNNI, x86 sums the products of bytes in the two 16-bit halves of a lane.
#if defined(__AVX2__) && !defined(__AVX512VNNI__)
#define KVFORK_HALF_SUMS
constexpr bool kHalfSums = true;
#else
constexpr bool kHalfSums = false;
#endif

// x86 takes one side unsigned, so there a signed byte of weights is stored with this added.
#if defined(__AVX2__)
constexpr int kByteZero = 128;
#else
constexpr int kByteZero = 0;
#endif

// AVX-512 without VNNI spends two instructions on twice the products, with no ports to spare.
#if defined(__AVX512VNNI__) || (defined(__AVX2__) && !defined(__AVX512F__))
constexpr bool kWordsBeatFloats = true;
#else
constexpr bool kWordsBeatFloats = false;
#endif

typedef int16_t Words __attribute__((vector_size(kLanes * 4)));
typedef uint16_t UnsignedWords __attribute__((vector_size(kLanes * 4)));

KVFORK_INLINE Bits add_words(Bits a, Bits b) { return Bits(UnsignedWords(a) + UnsignedWords(b)); }

// Bytes 0 and 2, or 1 and 3, of each lane, as signed words.
KVFORK_INLINE Bits odd_bytes(Bits v) { return Bits(Words(v) >> 8); }
KVFORK_INLINE Bits even_bytes(Bits v) { return odd_bytes(v << 8); }

// Half a vector of bytes.
KVFORK_INLINE Bits bytes_as_words(const int8_t* from) {
#if defined(__AVX512F__)
  return Bits(_mm512_cvtepi8_epi16(load<__m256i>(from)));
#elif defined(__AVX2__)
  return Bits(_mm256_cvtepi8_epi16(load<__m128i>(from)));
#else
  typedef int8_t Bytes __attribute__((vector_size(kLanes * 2)));
  return Bits(__builtin_convertvector(load<Bytes>(from), Words));
#endif
}

KVFORK_INLINE Bits word_products(Bits a, Bits b) {
#if defined(KVFORK_X86)
  return KVFORK_X86(madd_epi16, KVFORK_REGISTER(a), KVFORK_REGISTER(b));
#elif defined(KVFORK_NEON)
  const int16x8_t x = int16x8_t(a), y = int16x8_t(b);
  return Bits(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
#elif defined(__SSE2__) && !defined(KVFORK_EMULATE_AVX512)
  return Bits(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  const auto high = [](Bits v) { return Bits(Ints(v) >> 16); };
  return high(a << 16) * high(b << 16) + high(a) * high(b);
#endif
}

// The sums below are in assembly, or the compiler reorders them, and spills what is then waiting.
KVFORK_INLINE Bits add_in_place(Bits sum, Bits more) {
#if defined(__AVX2__)
  asm volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(more));
  return sum;
#else
  return sum + more;
#endif
}

KVFORK_INLINE Bits dot_words(Bits sum, Bits a, Bits b) {
#if defined(__AVX512VNNI__)
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return add_in_place(sum, word_products(a, b));
#endif
}

// `codes` come with `kByteZero`, or are under 128. A sum in halves must end within their range.
KVFORK_INLINE Bits dot_bytes(Bits sum, Bits codes, Bits x) {
#if defined(__AVX512VNNI__)
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(x));
  return sum;
#elif defined(KVFORK_HALF_SUMS)
  const Bits more = KVFORK_X86(maddubs_epi16, KVFORK_REGISTER(codes), KVFORK_REGISTER(x));
  asm volatile("vpaddw %1, %0, %0" : "+v"(sum) : "v"(more));
  return sum;
#elif defined(KVFORK_NEON) && defined(__ARM_FEATURE_DOTPROD)
  return Bits(vdotq_s32(int32x4_t(sum), int8x16_t(codes), int8x16_t(x)));
#else
  return dot_words(dot_words(sum, even_bytes(codes), even_bytes(x)), odd_bytes(codes),
                   odd_bytes(x));
#endif
}

// `dot_bytes` with a sum of zero.
KVFORK_INLINE Bits byte_products(Bits codes, Bits x) {
#if defined(KVFORK_HALF_SUMS)
  return KVFORK_X86(maddubs_epi16, KVFORK_REGISTER(codes), KVFORK_REGISTER(x));
#else
  return dot_bytes(Bits{}, codes, x);
#endif
}

// A sum from `dot_bytes`, in one piece.
KVFORK_INLINE Bits whole(Bits sum) {
  return kHalfSums ? word_products(sum, Bits{} + 0x10001) : sum;
}

// `dot_bytes` for any codes, with the sum in one piece. Halves hold just one step of those, and
// only if `x` is paired: see `formats/rounding.h`.
KVFORK_INLINE Bits dot_large_bytes(Bits sum, Bits codes, Bits x) {
  return kHalfSums ? add_in_place(sum, whole(byte_products(codes, x))) : dot_bytes(sum, codes, x);
}

// Each of `indices`, which are under 16, chooses a byte from its own 16 bytes of `table`.
KVFORK_INLINE Bits choose_bytes(Bits table, Bits indices) {
#if defined(KVFORK_X86)
  return KVFORK_X86(shuffle_epi8, KVFORK_REGISTER(table), KVFORK_REGISTER(indices));
#elif defined(KVFORK_NEON)
  return Bits(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
#else
  typedef uint8_t Bytes __attribute__((vector_size(kLanes * 4)));
  Bytes chosen{};
  for (int i = 0; i < kLanes * 4; i++) chosen[i] = Bytes(table)[(i & ~15) + Bytes(indices)[i]];
  return Bits(chosen);
#endif
}

KVFORK_INLINE Bits gather(const uint32_t* table, Bits indices) {
#if defined(__AVX512F__)
  return Bits(_mm512_mask_i32gather_epi32(__m512i{}, 0xffff, __m512i(indices), table, 4));
#elif defined(__AVX2__)
  return Bits(_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), __m256i(indices), 4));
#else
  Bits found{};
  for (int lane = 0; lane < kLanes; lane++) found[lane] = table[indices[lane]];
  return found;
#endif
}

namespace detail {

template <int... kLane>
KVFORK_INLINE Bits lane_numbers(std::integer_sequence<int, kLane...>) {
  return Bits{kLane...};
}

template <int kDistance, class V, int... kLane>
KVFORK_INLINE V exchange(V v, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(v, v, (kLane ^ kDistance)...);
#else
  return __builtin_shuffle(v, Ints{(kLane ^ kDistance)...});
#endif
}

}  // namespace detail

KVFORK_INLINE Bits lane_numbers() {
  return detail::lane_numbers(std::make_integer_sequence<int, kLanes>{});
}

// Each lane changes places with the one whose number differs by the bit `kDistance`.
template <int kDistance, class V>
KVFORK_INLINE V exchange(V v) {
  return detail::exchange<kDistance % kLanes>(v, std::make_integer_sequence<int, kLanes>{});
}

// Every lane gets the fold of its run of `kCount` lanes.
template <int kCount, class V, class Op>
KVFORK_INLINE V fold(V v, Op op) {
  if constexpr (kCount == 1) return v;
  else return fold<kCount / 2>(op(v, exchange<kCount / 2>(v)), op);
}

// A signed byte of each lane, in the form that `times` takes.
KVFORK_INLINE Bits multiplier(Bits bytes, int byte) {
  if (!kHalfSums) return Bits(Ints(bytes << (24 - 8 * byte)) >> 24);
  return odd_bytes(choose_bytes(bytes, (lane_numbers() % 4 * 4 + byte) * 0x01010101u));
}

// Of a sum from `dot_bytes`.
KVFORK_INLINE Bits times(Bits sum, Bits multiplier) {
  return kHalfSums ? word_products(sum, multiplier) : sum * multiplier;
}

KVFORK_INLINE Vec to_floats(Bits v) { return __builtin_convertvector(Ints(v), Vec); }

// To the nearest, for values within ±2^22: the sum has no bits left for a fraction.
KVFORK_INLINE Ints to_integers(Vec v) { return Ints(Bits(v + 0x1.8p23f) - 0x4b400000u); }

// Stores two vectors as words, or four as bytes. The values fit.
KVFORK_INLINE void store_words(int16_t* to, Ints a, Ints b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  store(to, _mm256_permute4x64_epi64(_mm256_packs_epi32(__m256i(a), __m256i(b)), 0xd8));
#else
  store(to, __builtin_convertvector(a, Halves));
  store(to + kLanes, __builtin_convertvector(b, Halves));
#endif
}

// Stores 32 values, which fit bytes.
KVFORK_INLINE void store_bytes(int8_t* to, const Ints* from) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const auto two = [&](int i) {
    return _mm256_packs_epi32(__m256i(from[i]), __m256i(from[i + 1]));
  };
  store(to, _mm256_permutevar8x32_epi32(_mm256_packs_epi16(two(0), two(2)),
                                        __m256i(Ints{0, 4, 1, 5, 2, 6, 3, 7})));
#else
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  for (int i = 0; i < 32 / kLanes; i++)
    store(to + i * kLanes, __builtin_convertvector(from[i], Bytes));
#endif
}

}  // namespace kvfork

#undef KVFORK_X86
#undef KVFORK_REGISTER
#undef KVFORK_NEON
#undef KVFORK_HALF_SUMS
