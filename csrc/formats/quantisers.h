// kvfork's own formats, from one output's slice of float32 weights. They need no data.
#pragma once

#include <algorithm>

#include "formats/rounding.h"
#include "formats/scales.h"

namespace kvfork {

inline void quantise_int16(const void* floats, int groups, PlainSlice& to) {
  store(to.long_fields, to_words(static_cast<const float*>(floats), groups * kGroup, to.words));
  to.long_fields[1] = winograd_start(to.words, groups * kGroup);
}

inline void quantise_int8(const void* floats, int groups, PlainSlice& to) {
  const float* values = static_cast<const float*>(floats);
  const Factors slice = factors_for(largest_of(values, groups * kGroup), kLargestByte);
  store(to.long_fields, slice.scale);
  to.long_fields[1] = 0;
  for (int g = 0; g < groups; g++, values += kGroup) {
    const float top = slice.to_codes ? largest_of(values, kGroup) * slice.to_codes : kLargestByte;
    const int less = std::min(int(32 - top * (32 / kLargestByte)), ByteScales::kMostLess);
    to.long_fields[1] |= uint32_t(less) << 4 * g;
    store_codes(values, kGroup, {slice.to_codes * (32.0f / (32 - less))},
                reinterpret_cast<int8_t*>(to.bytes) + g * kGroup);
  }
  for (int i = 0; i < groups * kGroup; i++) to.bytes[i] ^= kByteZero;
}

// Looks for the evenly spaced levels that leave each group the least squared error. Each lane
// works on a group of its own.
class LevelSearch {
 public:
  static constexpr int kWidth = std::min(kLanes, kGroups);
  typedef float Floats __attribute__((vector_size(kWidth * 4)));

  // Code c stands for c * step - depth.
  struct Levels {
    Floats step, depth, error;

    void keep_better(const Levels& other) {
      const auto better = other.error < error;
      step = better ? other.step : step;
      depth = better ? other.depth : depth;
      error = better ? other.error : error;
    }
  };

  void take(const float* values, int groups, float factor, int top_code) {
    top_ = Floats{} + float(top_code);
    for (int lane = 0; lane < kWidth; lane++)
      for (int i = 0; i < kGroup; i++)
        values_[i][lane] = lane < groups ? values[lane * kGroup + i] * factor : 0;
  }

  // It starts from ranges that clip a little at either end.
  Levels best() const {
    Floats low{}, high{}, sum{}, squares{};
    for (Floats x : values_) {
      low = x < low ? x : low, high = x > high ? x : high;
      sum += x, squares += x * x;
    }
    const Floats step = (high - low) / top_;
    Levels best{step, -low, Floats{} + INFINITY};
    for (float below : {-0.15f, 0.15f, 0.45f})
      for (float above : {-0.15f, 0.15f, 0.45f})
        best.keep_better(
            refit(step - step * (below + above) / top_, -low - step * below, sum, squares));
    best.keep_better(refit(best.step, best.depth, sum, squares));
    return best;
  }

  Floats error(Floats step, Floats depth) const {
    const Floats inverse = inverse_of(step);
    Floats sum{};
    for (Floats x : values_) {
      const Floats miss = code(x + depth, inverse) * step - (x + depth);
      sum += miss * miss;
    }
    return sum;
  }

  void write_codes(Floats step, Floats depth, uint8_t* to) const {
    typedef int32_t Codes __attribute__((vector_size(kWidth * 4)));
    const Floats inverse = inverse_of(step);
    for (int i = 0; i < kGroup; i += 4) {
      Codes four{};
      for (int byte = 0; byte < 4; byte++)
        four |= __builtin_convertvector(code(values_[i + byte] + depth, inverse), Codes)
                << 8 * byte;
      for (int lane = 0; lane < kWidth; lane++) store(to + lane * kGroup + i, four[lane]);
    }
  }

  // The nearest whole number from 0 to `top`.
  static KVFORK_INLINE Floats nearest(Floats x, Floats top) {
    x = x > 0 ? x : Floats{};
    return ((x < top ? x : top) + 0x1p23f) - 0x1p23f;
  }

 private:
  static Floats inverse_of(Floats step) { return step > kSmallest ? 1 / step : Floats{}; }
  KVFORK_INLINE Floats code(Floats raised, Floats inverse) const {
    return nearest(raised * inverse, top_);
  }

  // The least-squares levels for the codes that these levels give.
  Levels refit(Floats step, Floats depth, Floats sum, Floats squares) const {
    const Floats inverse = inverse_of(step);
    Floats codes{}, code_squares{}, products{};
    for (Floats x : values_) {
      const Floats c = code(x + depth, inverse);
      codes += c, code_squares += c * c, products += c * x;
    }
    const Floats spread = code_squares * float(kGroup) - codes * codes;
    step = spread > 0 ? (products * float(kGroup) - codes * sum) / spread : step;
    depth = (step * codes - sum) / float(kGroup);
    const Floats error = squares - step * products + depth * sum;
    return {step, depth, depth >= 0 ? error : Floats{} + INFINITY};
  }

  Floats values_[kGroup], top_;
};

// Codes of 4 or 5 bits under `NestedScales`.
template <int kBits>
void quantise_nested(const void* floats, int groups, PlainSlice& to) {
  using Floats = LevelSearch::Floats;
  constexpr int kWidth = LevelSearch::kWidth, kParts = kGroups / kWidth;
  const float* values = static_cast<const float*>(floats);
  const float largest = largest_of(values, groups * kGroup);
  std::memset(&to, 0, sizeof to);
  if (!(largest < INFINITY)) to.short_fields[0] = 0x7fc0;  // NaN.
  if (!(largest < INFINITY) || largest < kSmallest) return;

  // The search sees values of about 1, whose squares are safe.
  const float factor = std::ldexp(1.0f, -std::ilogb(largest));
  LevelSearch searches[kParts];
  LevelSearch::Levels ideal[kParts];
  float units[2] = {};  // Of the steps and of the depths.
  for (int p = 0; p < kParts; p++) {
    searches[p].take(values + p * kWidth * kGroup, groups - p * kWidth, factor, (1 << kBits) - 1);
    ideal[p] = searches[p].best();
    for (int lane = 0; lane < kWidth; lane++) {
      units[0] = std::max(units[0], ideal[p].step[lane] / 63);
      units[1] = std::max(units[1], ideal[p].depth[lane] / 63);
    }
  }
  for (int i = 0; i < 2; i++) {
    to.short_fields[i] = to_bfloat16(splat(units[i] / factor + kSmallest / 1024))[0];
    units[i] = first_of_pair(Bits{} + to.short_fields[i])[0] * factor;
    units[i] = std::max(units[i], kSmallest);
  }

  int multipliers[kGroups], minimums[kGroups];
  for (int p = 0; p < kParts; p++) {
    const Floats top = Floats{} + 63;
    LevelSearch::Levels best{Floats{}, Floats{}, Floats{} + INFINITY};  // In units.
    for (float more : {-0.5f, 0.5f}) {
      const Floats step = LevelSearch::nearest(ideal[p].step / units[0] + more, top);
      // The middle of the levels stays where it was.
      const Floats moved = (step * units[0] - ideal[p].step) * (((1 << kBits) - 1) / 2.0f);
      for (float deeper : {-0.5f, 0.5f}) {
        const Floats depth =
            LevelSearch::nearest((ideal[p].depth + moved) / units[1] + deeper, top);
        best.keep_better({step, depth, searches[p].error(step * units[0], depth * units[1])});
      }
    }
    searches[p].write_codes(best.step * units[0], best.depth * units[1],
                            to.bytes + p * kWidth * kGroup);
    for (int lane = 0; lane < kWidth; lane++) {
      multipliers[p * kWidth + lane] = int(best.step[lane]);
      minimums[p * kWidth + lane] = int(best.depth[lane]);
    }
  }
  NestedScales<true>::write(multipliers, minimums, to.long_fields);
}

}  // namespace kvfork
