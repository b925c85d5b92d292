// Functions of vectors.
#pragma once

#include "simd/vector.h"

namespace kvfork {

// 2^x for x <= 0, to 2e-7. Below 2^-100 it is exactly 0, which keeps denormals out of products.
// It is one long chain, so several vectors go through each stage together.
// `kRough` allows 1e-4, for results that become bfloat16.
template <bool kRough = false, int kCount>
KVFORK_INLINE void exp2_each(Vec (&x)[kCount]) {
#if defined(__AVX512F__)
  for (Vec& one : x) {
    const Vec f = _mm512_reduce_ps(one, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    Vec p = splat(kRough ? 7.70677332e-2f : 1.86713958e-3f);
    if constexpr (kRough)
      for (float term : {2.27644239e-1f, 6.95116956e-1f, 1.0f}) p = fma(p, f, splat(term));
    else
      for (float term : {9.01701018e-3f, 5.57999275e-2f, 2.40164446e-1f, 6.93151312e-1f, 1.0f})
        p = fma(p, f, splat(term));
    one = _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(one, splat(-100), _CMP_NLT_UQ), p, one);
  }
#else
  Vec shifted[kCount], p[kCount];
  for (int i = 0; i < kCount; i++) shifted[i] = x[i] + 0x1.8p23f;  // The integer, in the low bits.
  for (int i = 0; i < kCount; i++) x[i] -= shifted[i] - 0x1.8p23f;
  for (int i = 0; i < kCount; i++) p[i] = splat(1.32647273e-3f);
#pragma GCC unroll 5
  for (float term : {9.67151290e-3f, 5.55073358e-2f, 2.40222421e-1f, 6.93146978e-1f, 1.0f})
    for (int i = 0; i < kCount; i++) p[i] = fma(p[i], x[i], splat(term));
  for (int i = 0; i < kCount; i++)
    x[i] = Vec((Bits(p[i]) + (Bits(shifted[i]) << 23)) & ~Bits(shifted[i] < 0x1.8p23f - 100));
#endif
}

KVFORK_INLINE Vec exp2(Vec x) {
  Vec one[] = {x};
  exp2_each(one);
  return one[0];
}

constexpr float kLog2e = 1.44269504089f;

// x * sigmoid(z)
KVFORK_INLINE Vec times_sigmoid(Vec x, Vec z) {
  const Vec e = exp2(Vec(Bits(z) | 0x80000000u) * kLog2e);
  return (z < 0.0f ? x * e : x) / (1.0f + e);
}

KVFORK_INLINE float sigmoid(float z) { return times_sigmoid(splat(1), splat(z))[0]; }

KVFORK_INLINE Vec silu(Vec x) { return times_sigmoid(x, x); }

// In the form with tanh, since 1 + tanh(z) is 2 sigmoid(2z).
KVFORK_INLINE Vec gelu(Vec x) {
  constexpr float kSlope = 1.59576912161f;  // 2 sqrt(2 / pi)
  return times_sigmoid(x, x * fma(x * x, splat(0.044715f * kSlope), splat(kSlope)));
}

KVFORK_INLINE Vec tanh(Vec x) {
  const Vec size = abs(x), e = exp2(size * (-2 * kLog2e)), s = x * x;
  const Vec far = Vec(Bits((1.0f - e) / (1.0f + e)) | (Bits(x) & 0x80000000u));
  // Near zero, 1 - e has lost its digits.
  const Vec near =
      fma(x * s, fma(s, fma(s, splat(-17 / 315.f), splat(2 / 15.f)), splat(-1 / 3.f)), x);
  return size < 0.2f ? near : far;
}

inline float dot(const float* a, const float* b, int size) {
  Vec sums{};
  for (int i = 0; i < size; i += kLanes)
    sums = fma(load_up_to(a + i, size - i), load_up_to(b + i, size - i), sums);
  return sum_of(sums);
}

}  // namespace kvfork
