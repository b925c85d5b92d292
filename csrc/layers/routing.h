// From a token's router logits to its experts and their weights.
#pragma once

#include "simd/math.h"
#include "weights.h"

namespace kvfork {

struct Choice {
  int expert;
  float weight;
  int place;  // Its row, once they are sorted by expert.
};

class Routing {
 public:
  Routing(Weights& weights, const ExpertsSpec& spec)
      : count_(spec.count),
        chosen_(spec.chosen),
        renormalise_(spec.renormalise),
        sigmoid_(spec.sigmoid),
        scales_(weights.vector(spec.scales, count_, {}, 1)),
        bias_(sigmoid_ ? weights.vector(sigmoid_->bias, count_) : nullptr) {
    require(chosen_ <= count_, "a token cannot choose more experts than there are");
    if (!sigmoid_ || !sigmoid_->groups) return;
    const auto [groups, kept] = *sigmoid_->groups;
    require(0 < kept && kept <= groups && count_ % groups == 0 && count_ / groups >= 2 &&
                count_ / groups * kept >= chosen_,
            "the groups do not fit the experts");
  }

  // The floats that `choose` needs: a score for each expert, and one for each group.
  size_t room() const { return 2 * size_t(count_); }

  // From the likeliest down.
  void choose(const float* logits, float* scratch, Choice* choices) const {
    if (sigmoid_) by_sigmoid(logits, scratch, choices);
    else by_softmax(logits, choices);
  }

 private:
  // Of equal experts the first is chosen. Any scores give distinct experts, NaN too.
  void rank(const float* scores, Choice* choices) const {
    for (int expert = 0; expert < count_; expert++) {
      int at = std::min(expert, chosen_);
      for (; at && scores[expert] > scores[choices[at - 1].expert]; at--)
        if (at < chosen_) choices[at] = choices[at - 1];
      if (at < chosen_) choices[at].expert = expert;
    }
  }

  void by_softmax(const float* logits, Choice* choices) const {
    rank(logits, choices);
    const float top = logits[choices[0].expert];
    float sum = 0;
    for (int i = 0; i < (renormalise_ ? chosen_ : count_); i++)
      sum += std::exp(logits[renormalise_ ? choices[i].expert : i] - top);
    for (Choice* one = choices; one < choices + chosen_; one++)
      one->weight = std::exp(logits[one->expert] - top) / sum * scales_[one->expert];
  }

  void by_sigmoid(const float* logits, float* scores, Choice* choices) const {
    for (int i = 0; i < count_; i += kLanes) {
      const Vec shares = times_sigmoid(splat(1), load_up_to(logits + i, count_ - i));
      store_up_to(scores + i, shares + load(bias_ + i), count_ - i);
    }
    if (sigmoid_->groups) keep_best_groups(scores, scores + count_);
    rank(scores, choices);
    float sum = 0;
    for (int i = 0; i < chosen_; i++) sum += choices[i].weight = sigmoid(logits[choices[i].expert]);
    const float factor = sigmoid_->scale / (renormalise_ ? sum + sigmoid_->epsilon : 1);
    for (int i = 0; i < chosen_; i++) choices[i].weight *= factor * scales_[choices[i].expert];
  }

  // Of equal groups the first is kept.
  void keep_best_groups(float* scores, float* merits) const {
    const auto [groups, kept] = *sigmoid_->groups;
    const int size = count_ / groups;
    for (int group = 0; group < groups; group++) {
      float best = -INFINITY, second = -INFINITY;
      for (int i = group * size; i < (group + 1) * size; i++) {
        second = std::max(second, std::min(best, scores[i]));
        best = std::max(best, scores[i]);
      }
      merits[group] = best + second;
    }
    for (int group = 0; group < groups; group++) {
      int better = 0;
      for (int other = 0; other < groups; other++)
        better += other < group ? merits[other] >= merits[group] : merits[other] > merits[group];
      if (better >= kept) std::fill_n(scores + group * size, size, -INFINITY);
    }
  }

  int count_, chosen_;
  bool renormalise_;
  std::optional<SigmoidRouting> sigmoid_;
  const float *scales_, *bias_;
};

}  // namespace kvfork
