// How a decoding step's time grows with its rows, learnt from the steps that run.
//
//     log(seconds) = level + a slope for each stretch of log(rows) + toll
//
// The level drifts with the contexts' length and with whatever else the machine does. So a Kalman
// filter reads only the ratio of each step's time to the last one's, in which the level cancels.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>

namespace kvfork {

class StepCost {
 public:
  // To begin with, `free_rows` take as long as reading the weights, and drafting at all lengthens
  // a step by the share `toll`.
  StepCost(double free_rows, double toll) {
    for (int i = 0; i < kToll; i++) {
      const double rows = (2 + i % 2) << i / 2;  // 2, 3, 4, 6, 8, 12, ...
      knots_[i + 1] = std::log(rows), prior_[i] = rows / (rows + free_rows);
      for (int j = 0; j < kToll; j++)
        prior_doubt_[i][j] = kSlopeDoubt * kSlopeDoubt * std::pow(kAlike, std::abs(i - j));
    }
    prior_[kToll] = toll, prior_doubt_[kToll][kToll] = std::pow(std::max(kTollDoubt, toll), 2);
    mean_ = prior_, doubt_ = prior_doubt_;
  }

  // The time of a step with so many rows, against that of one row.
  double of(int rows) const {
    const Vector features = features_of(rows, false);
    double level = 0;
    for (int i = 0; i < kToll; i++) level += features[i] * std::max(mean_[i], 0.);
    return std::exp(level);
  }

  double toll() const { return std::exp(std::max(mean_[kToll], 0.)); }  // A factor.

  // The part of a step's time that grows with its rows: 0 where more are free.
  double row_share(int rows) const { return std::min(1., of(2 * rows) / of(rows) - 1); }

  // With no `rows`, the step did more than decode.
  void observe(int rows, bool drafted, double seconds) {
    const Step now{seconds > 0 ? rows : 0, drafted, seconds}, last = std::exchange(last_, now);
    if (++steps_ % kFadeSteps == 0) fade();
    if (!now.rows || !last.rows || (last.rows == rows && last.drafted == drafted)) return;
    Vector change = features_of(rows, drafted), reach;
    add(change, -1, features_of(last.rows, last.drafted));
    double surprise = std::log(seconds / last.seconds) - dot(change, mean_);
    if (std::abs(surprise) >= kOutlier) return;
    for (int i = 0; i <= kToll; i++) reach[i] = dot(doubt_[i], change);
    const double variance = dot(change, reach) + kNoise * kNoise, most = 2 * std::sqrt(variance);
    surprise = std::clamp(surprise, -most, most);  // A hiccup counts for little.
    add(mean_, surprise / variance, reach);
    for (int i = 0; i <= kToll; i++) add(doubt_[i], -reach[i] / variance, reach);
  }

 private:
  static constexpr int kToll = 22;  // Its place, after the slopes.
  static constexpr double kSlopeDoubt = 0.25, kTollDoubt = 0.05, kNoise = 0.15;  // Deviations.
  static constexpr double kAlike = 0.6;  // The correlation of neighbouring slopes.
  // A step that is this far off has compiled a kernel, or waited for a reader.
  static constexpr double kOutlier = 1.5;
  static constexpr unsigned kFadeSteps = 64;
  static constexpr double kFade = 0.03;

  using Vector = std::array<double, kToll + 1>;

  struct Step {
    int rows;
    bool drafted;
    double seconds;
  };

  static double dot(const Vector& a, const Vector& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.);
  }

  static void add(Vector& to, double factor, const Vector& other) {
    for (int i = 0; i <= kToll; i++) to[i] += factor * other[i];
  }

  Vector features_of(int rows, bool drafted) const {
    Vector features;
    const double at = std::log(rows);
    for (int i = 0; i < kToll; i++)
      features[i] = std::clamp(at, knots_[i], knots_[i + 1]) - knots_[i];
    features[kToll] = drafted;
    return features;
  }

  // So that rows which were once found dear are tried again.
  void fade() {
    for (int i = 0; i <= kToll; i++) {
      mean_[i] += kFade * (prior_[i] - mean_[i]);
      for (int j = 0; j <= kToll; j++)
        doubt_[i][j] += 2 * kFade * (prior_doubt_[i][j] - doubt_[i][j]);
    }
  }

  Vector knots_{}, prior_, mean_;
  std::array<Vector, kToll + 1> prior_doubt_{}, doubt_;
  Step last_{};
  unsigned steps_ = 0;
};

}  // namespace kvfork
