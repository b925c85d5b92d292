// How likely a guess is to be drawn: a logistic regression that learns from each guess's outcome.
#pragma once

#include <array>
#include <cmath>

namespace kvfork {

// What speaks for a guess.
struct Evidence {
  int length;      // Of the longest match that it follows.
  int count;       // Of the matches that it follows.
  float share;     // Of the votes of all matches.
  int streak;      // Guesses in a row that were right before it.
  bool predicted;  // A prediction has it.
};

class ChanceModel {
 public:
  using Features = std::array<float, 7>;

  static Features features_of(const Evidence& e) {
    const float length = std::log(float(e.length)), count = std::log(float(e.count));
    const float streak = std::log1p(e.streak / 16.f);
    return {1, length, count, e.share, e.share * count, streak, float(e.predicted)};
  }

  float chance(const Features& features) const {
    float sum = 0;
    for (size_t i = 0; i < features.size(); i++) sum += weights_[i] * features[i];
    return 1 / (1 + std::exp(-sum));
  }

  void learn(const Features& features, bool right) {
    const float error = right - chance(features);
    for (size_t i = 0; i < features.size(); i++) weights_[i] += kRate * error * features[i];
  }

 private:
  static constexpr float kRate = 0.01f;
  // Fitted to SmolLM2-1.7B's samples of GSM8K at a temperature of 0.6. Those have no predictions
  // and few long streaks, so the last two are estimates.
  Features weights_ = {-2.58f, 0.34f, -0.26f, 2.54f, 0.96f, 0.7f, 1};
};

}  // namespace kvfork
