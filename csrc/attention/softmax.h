// From one span's scores to the weights of its values, for the queries of one place.
#pragma once

#include <cmath>

#include "attention/plan.h"
#include "simd/math.h"

namespace kvfork {

struct ScoreOptions {
  float scale;
  float softcap;                 // 0 for none.
  const float* sinks = nullptr;  // For each head, a score that has no value.
};

constexpr int kScoreStride = kSpan + kPanel;

// What follows the `width` weighted values of a partial result.
enum PartialField { kTop, kSum, kUnitOfValues };

struct SpanScores {
  static constexpr int kVectors = 4, kStep = kVectors * kLanes;

  float* scores;  // Weights overwrite them.
  int queries;
  int low, high;  // The keys that the queries attend to.
  float* partials;
  int width;

  int first() const { return low / kStep * kStep; }
  int end() const { return round_up(high, kStep); }
  float* of(int query) const { return scores + query * kScoreStride; }
  float* fields(int query) const { return partials + query * (width + kPanel) + width; }

  KVFORK_INLINE void cap(int query, float scale) const {
    for (float* s = of(query) + first(); s < of(query) + end(); s += kLanes)
      store(s, tanh(load(s) * scale));
  }

  KVFORK_INLINE float mask_and_find_top(int query) const {
    float* row = of(query);
    std::fill(row + first(), row + low, -INFINITY);
    std::fill(row + high, row + end(), -INFINITY);
    Vec tops = splat(-INFINITY);
    for (const float* s = row + first(); s < row + end(); s += kStep)
      tops = max(tops, max(max(load(s), load(s + kLanes)),
                           max(load(s + 2 * kLanes), load(s + 3 * kLanes))));
    return max_of(tops);
  }

  KVFORK_INLINE void clear_values(int query) const {
    for (int d = 0; d < width; d += kLanes) store(fields(query) - width + d, Vec{});
  }
};

template <class Operand>
__attribute__((noinline)) void weigh_floats(const SpanScores span, ScoreOptions scoring) {
  constexpr int kVectors = SpanScores::kVectors;
  const float scale = (scoring.softcap ? scoring.softcap : scoring.scale) * kLog2e;
  // All the largest scores come first, so that no exponential waits for its own.
  for (int q = 0; q < span.queries; q++) {
    if (scoring.softcap) span.cap(q, scoring.scale / scoring.softcap);
    span.fields(q)[kTop] = span.mask_and_find_top(q) * scale;
  }
  for (int q = 0; q < span.queries; q++) {
    float* scores = span.of(q);
    Operand* weights = reinterpret_cast<Operand*>(scores);
    const Vec shift = splat(-span.fields(q)[kTop]);
    Vec sums{};
    for (int k = span.first(); k < span.end(); k += span.kStep) {
      Vec w[kVectors];
      for (int v = 0; v < kVectors; v++)
        w[v] = fma(load(scores + k + v * kLanes), splat(scale), shift);
      exp2_each<sizeof(Operand) == 2>(w);
      for (int v = 0; v < kVectors; v++) store_operand(weights + k + v * kLanes, w[v]);
      sums += (w[0] + w[1]) + (w[2] + w[3]);
    }
    span.clear_values(q);
    span.fields(q)[kSum] = sum_of(sums);
  }
}

// Of the tokens of a span that one place reads.
struct alignas(64) SpanScales {
  float keys[kSpan], values[kSpan];
};

// The scores are integer sums, and the weights become words with their values' scales in them.
//
// A span's weighted values are one integer sum. The weights' codes add up to at most
// 2^31 / `largest_value` - 256 before they are rounded, and rounding adds at most 128 to that.
// So the sum does not overflow, however its keys are cut into products.
__attribute__((noinline)) inline void weigh_words(const SpanScores span, ScoreOptions scoring,
                                                  const float* query_scales, SpanScales& scales,
                                                  float largest_value) {
  constexpr int kVectors = SpanScores::kVectors;
  const int first = span.first(), end = span.end();
  // Tokens that are not attended to may have any scales, and 0 x NaN is NaN.
  for (float* some : {scales.keys, scales.values}) {
    std::fill(some + first, some + span.low, 0.0f);
    std::fill(some + span.high, some + end, 0.0f);
  }
  for (int q = 0; q < span.queries; q++) {
    float* scores = span.of(q);
    const float scale =
        query_scales[q] * scoring.scale * (scoring.softcap ? 1 / scoring.softcap : kLog2e);
    for (int k = first; k < end; k += kLanes)
      store(scores + k, to_floats(load<Bits>(scores + k)) * (load(scales.keys + k) * scale));
    if (scoring.softcap)
      for (int k = first; k < end; k += kLanes)
        store(scores + k, tanh(load(scores + k)) * (scoring.softcap * kLog2e));
    span.fields(q)[kTop] = span.mask_and_find_top(q);
  }
  const float most = 0x1p31f * 0.9999f / largest_value - kSpan;
  for (int q = 0; q < span.queries; q++) {
    float *scores = span.of(q), *fields = span.fields(q);
    const Vec top = splat(fields[kTop]);
    Vec sums{}, lengths{}, tops{};
    for (int k = first; k < end; k += span.kStep) {
      Vec w[kVectors];
      for (int v = 0; v < kVectors; v++) w[v] = load(scores + k + v * kLanes) - top;
      exp2_each(w);
      sums += (w[0] + w[1]) + (w[2] + w[3]);
      for (int v = 0; v < kVectors; v++)
        store(scores + k + v * kLanes, w[v] *= load(scales.values + k + v * kLanes));
      lengths += (w[0] + w[1]) + (w[2] + w[3]);
      tops = max(tops, max(max(w[0], w[1]), max(w[2], w[3])));
    }
    fields[kSum] = sum_of(sums);
    const float length = sum_of(lengths);
    fields[kUnitOfValues] = length == length ? std::max(max_of(tops) / 32766, length / most) : NAN;
  }
  for (int q = 0; q < span.queries; q++) {
    float* scores = span.of(q);
    const float unit = span.fields(q)[kUnitOfValues];
    const float to_codes = unit > 0x1p-126f ? 1 / unit : 0;
    int16_t* weights = reinterpret_cast<int16_t*>(scores);
    for (int k = first; k < end; k += 2 * kLanes)
      store_words(weights + k, to_integers(load(scores + k) * to_codes),
                  to_integers(load(scores + k + kLanes) * to_codes));
    span.clear_values(q);
  }
}

}  // namespace kvfork
