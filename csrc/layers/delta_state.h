// One head's state under the gated delta rule, a token at a time.
//
// Each column of the state changes on its own, so it is stored in bands of columns that fit the
// first cache level, each [key][column]. The last band may be narrower.
//
//   | columns 0-31 of key 0 | of key 1 | ... | columns 32-63 of key 0 | of key 1 | ...
#pragma once

#include <algorithm>

#include "simd/fetch.h"

namespace kvfork {

constexpr int kBandVectors = kLanes == 16 ? 2 : 4, kBandColumns = kBandVectors * kLanes;

struct DeltaToken {
  const float *query, *key;
  float overlap;  // query · key
  float decay, beta;
  float* values;  // They become its results.
};

// Takes a whole band past one token. `to` may be `from`. Meanwhile it fetches a band at `ahead`.
KVFORK_INLINE void advance_band(const DeltaToken& token, int keys, int column, const float* from,
                                float* to, const float* ahead) {
  const float *query = token.query, *key = token.key;
  // Both products are with the old state, so that one pass over it gives them.
  Vec recalled[kBandVectors] = {}, results[kBandVectors] = {};
  for (int k = 0; k < keys; k++) {
    const Vec one_key = splat(key[k]), one_query = splat(query[k]);
    if (k % 2 == 0) fetch({ahead + k / 2 * kBandColumns, kBandColumns * sizeof(float)});
#pragma GCC unroll 4
    for (int v = 0; v < kBandVectors; v++) {
      const Vec state = load(from + k * kBandColumns + v * kLanes);
      recalled[v] = fma_in_place(one_key, state, recalled[v]);
      results[v] = fma_in_place(one_query, state, results[v]);
    }
  }
  const Vec decay = splat(token.decay);
  Vec change[kBandVectors];
#pragma GCC unroll 4
  for (int v = 0; v < kBandVectors; v++) {
    float* values = token.values + column + v * kLanes;
    change[v] = (load(values) - recalled[v] * decay) * token.beta;
    store(values, fma(change[v], splat(token.overlap), results[v] * decay));
  }
  for (int k = 0; k < keys; k++) {
    const Vec one_key = splat(key[k]);
    if (k % 2 == 0) fetch({ahead + (keys + k) / 2 * kBandColumns, kBandColumns * sizeof(float)});
#pragma GCC unroll 4
    for (int v = 0; v < kBandVectors; v++) {
      const int at = k * kBandColumns + v * kLanes;
      store(to + at, fma(one_key, change[v], load(from + at) * decay));
    }
  }
}

// Takes a state past some tokens, whose values have room for whole bands. `from` is null for a
// state of zeros. The first token's update is also the copy to `to`. `spare` has room for a band.
__attribute__((noinline)) inline void advance_state(const DeltaToken* tokens, int count, int keys,
                                                    int columns, const float* from, float* to,
                                                    float* spare) {
  for (int column = 0; column < columns; column += kBandColumns) {
    const int width = std::min(kBandColumns, columns - column);
    const bool whole = width == kBandColumns;
    const float* source = from ? from + column * keys : nullptr;
    float* band = whole ? to + column * keys : spare;
    const float* ahead = (from ? from : to) + (column + width) * keys;
    if (!source || !whole) {
      std::fill_n(band, keys * kBandColumns, 0.0f);
      for (int k = 0; k < keys && source; k++)
        std::copy_n(source + k * width, width, band + k * kBandColumns);
      source = band;
    }
    for (int t = 0; t < count; t++, source = ahead = band)
      advance_band(tokens[t], keys, column, source, band, ahead);
    for (int k = 0; k < keys && !whole; k++)
      std::copy_n(band + k * kBandColumns, width, to + column * keys + k * width);
  }
}

}  // namespace kvfork
