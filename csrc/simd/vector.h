// The thin vector layer: everything that differs between instruction sets.
//
// The build turns off contraction, so each operation here rounds the same way wherever it is
// inlined. That is what lets kernels of different shapes agree to the bit.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define KVFORK_INLINE inline __attribute__((always_inline))
// For long loops with many callers, where each copy would only slow the build.
#define KVFORK_OUTLINE __attribute__((noinline))

namespace kvfork {

// KVFORK_EMULATE_AVX512 gives the tests that build's shapes and layouts on any processor.
#if defined(__AVX512F__) || defined(KVFORK_EMULATE_AVX512)
constexpr int kLanes = 16, kAccumulators = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kAccumulators = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kAccumulators = 20;
#else
constexpr int kLanes = 4, kAccumulators = 8;
#endif

typedef float Vec __attribute__((vector_size(kLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Bits __attribute__((vector_size(kLanes * 4)));
typedef uint16_t Halves __attribute__((vector_size(kLanes * 2)));

// Not memcpy, which makes GCC hold a vector twice, as floats and as integers, and run out of
// registers.
template <class T>
struct __attribute__((packed, may_alias)) Unaligned {
  T value;
};

template <class T = Vec>
KVFORK_INLINE T load(const void* from) {
  return static_cast<const Unaligned<T>*>(from)->value;
}

template <class T>
KVFORK_INLINE void store(void* to, T value) {
  static_cast<Unaligned<T>*>(to)->value = value;
}

// `count` is a multiple of the lanes. For so few values, calling memcpy costs more than the copy.
KVFORK_INLINE void copy_vectors(const float* from, int count, float* to) {
  for (int i = 0; i < count; i += kLanes) store(to + i, load(from + i));
}

// The rare ends of rows whose size is no multiple of the lanes.
__attribute__((noinline, cold)) inline void copy_end(void* to, const void* from, int bytes) {
  std::memcpy(to, from, bytes);
}

// Of the `left` values that a row still has. Further lanes are zero.
KVFORK_INLINE Vec load_up_to(const float* from, int left) {
  if (left >= kLanes) return load(from);
  float some[kLanes] = {};
  copy_end(some, from, left * sizeof(float));
  return load(some);
}

template <class T, class Lanes>
KVFORK_INLINE void store_up_to(T* to, Lanes value, int left) {
  if (left >= kLanes) return store(to, value);
  const Lanes copy = value;
  copy_end(to, &copy, left * sizeof(T));
}

KVFORK_INLINE Vec splat(float x) { return x - Vec{}; }

KVFORK_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__) && !defined(KVFORK_EMULATE_AVX512)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// `fma`, in the sum's own register. AVX2 has none to spare in a product, and left to itself the
// compiler moves sums between registers and spills them.
KVFORK_INLINE Vec fma_in_place(Vec a, Vec b, Vec sum) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
#else
  return fma(a, b, sum);
#endif
}

KVFORK_INLINE Vec max(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

KVFORK_INLINE Vec abs(Vec v) { return Vec(Bits(v) & 0x7fffffffu); }

// Folds the lanes in halves, in an order that never changes.
template <class Op>
KVFORK_INLINE float reduce(Vec v, Op op) {
#if defined(__AVX512F__)  // Shuffles, or the vector goes through memory.
  v = op(v, Vec(_mm512_maskz_shuffle_f32x4(0xffff, v, v, 0x4e)));
  v = op(v, Vec(_mm512_maskz_shuffle_f32x4(0xffff, v, v, 0xb1)));
  v = op(v, Vec(_mm512_shuffle_ps(v, v, 0x4e)));
  return op(v, Vec(_mm512_shuffle_ps(v, v, 0xb1)))[0];
#else
  typedef float Four __attribute__((vector_size(16)));
  Four parts[kLanes / 4];
  std::memcpy(parts, &v, sizeof v);
  for (int half = kLanes / 8; half; half /= 2)
    for (int i = 0; i < half; i++) parts[i] = op(parts[i], parts[i + half]);
  return op(op(parts[0][0], parts[0][2]), op(parts[0][1], parts[0][3]));
#endif
}

KVFORK_INLINE float sum_of(Vec v) {
  return reduce(v, [](auto a, auto b) { return a + b; });
}

KVFORK_INLINE float max_of(Vec v) {
  return reduce(v, [](auto a, auto b) { return a > b ? a : b; });
}

// The results of a comparison, a bit for each lane.
KVFORK_INLINE uint32_t bits_of(Ints truths) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(__m512i(truths));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(Vec(truths));
#else
  uint32_t bits = 0;
  for (int lane = 0; lane < kLanes; lane++) bits |= truths[lane] & 1 << lane;
  return bits;
#endif
}

// Two bfloat16 values in each 32-bit lane, as float32.
KVFORK_INLINE Vec first_of_pair(Bits pairs) { return Vec(pairs << 16); }
KVFORK_INLINE Vec second_of_pair(Bits pairs) {
#if defined(__AVX2__) && !defined(__AVX512F__)  // A mask in memory leaves a register for a sum.
  static const Bits kMask = Bits{} + 0xffff0000u;
  asm volatile("vpand %1, %0, %0" : "+x"(pairs) : "m"(kMask));
  return Vec(pairs);
#else
  return Vec(pairs & 0xffff0000u);
#endif
}

#if defined(__AVX512BF16__) || defined(KVFORK_EMULATE_BF16)
#define KVFORK_PAIR_DOT 1
KVFORK_INLINE Vec pair_dot(Bits a, Bits b, Vec c) {
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
#else
  return fma(first_of_pair(a), first_of_pair(b), fma(second_of_pair(a), second_of_pair(b), c));
#endif
}
#endif

KVFORK_INLINE Halves to_bfloat16(Vec v) {
#if defined(__AVX512BF16__)
  return (Halves)_mm512_cvtneps_pbh(v);
#else
  const Bits bits = Bits(v), rounded = (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
  return __builtin_convertvector(v == v ? rounded : Bits{} + 0x7fc0u, Halves);
#endif
}

KVFORK_INLINE Vec from_float16(Halves h) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)h);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)h);
#elif defined(__aarch64__) && !defined(KVFORK_EMULATE_AVX512)
  return vcvt_f32_f16((float16x4_t)h);
#else
  const Bits bits = __builtin_convertvector(h, Bits), magnitude = (bits & 0x7fffu) << 13;
  const Bits finite = Bits(Vec(magnitude) * 0x1p112f);
  return Vec((magnitude >= 0x0f800000u ? magnitude | 0x7f800000u : finite) | (bits >> 15 << 31));
#endif
}

KVFORK_INLINE Halves to_float16(Vec v) {
#if defined(__AVX512F__)
  return (Halves)_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__) && !defined(KVFORK_EMULATE_AVX512)
  return (Halves)vcvt_f16_f32(v);
#else
  const Bits magnitude = Bits(v) & 0x7fffffffu;
  // Adding a half leaves a small value's multiples of 2^-24, rounded, in the low bits.
  const Bits small = Bits(Vec(magnitude) + 0.5f) - 0x3f000000u;
  const Bits normal = (magnitude - 0x38000000u + 0xfffu + (magnitude >> 13 & 1u)) >> 13;
  Bits h = magnitude < 0x38800000u ? small : normal;
  h = magnitude >= 0x47800000u ? Bits{} + 0x7c00u : h;
  h = v == v ? h : Bits{} + 0x7e00u;
  return __builtin_convertvector(h | (Bits(v) >> 31 << 15), Halves);
#endif
}

KVFORK_INLINE void spin_hint() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace kvfork
