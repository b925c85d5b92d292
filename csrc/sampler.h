// Draws a token from a row of logits, without sorting the vocabulary.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "buffer.h"
#include "threads.h"

namespace kvfork {

// A change to one token's logit: add `before`, apply the repetition `penalty`, add `after`.
struct Edit {
  int token;
  float before, penalty, after;
};

struct Draw {
  int row;
  double uniform;     // In [0, 1): the token is where the cumulative distribution passes it.
  float temperature;  // 0 is greedy.
  int top_k;          // 0 keeps all.
  float top_p, min_p;
  int top_logprobs;
  bool raw;                  // Report logprobs of the model, not of what was drawn from.
  std::optional<int> token;  // Score this token instead of drawing one.
  std::vector<Edit> edits;
};

struct Pick {
  int token;
  float logprob;  // NaN if the logits were not numbers.
  std::vector<std::pair<int, float>> top;
};

class Sampler {
 public:
  explicit Sampler(int vocab)
      : vocab_(vocab),
        padded_(round_up(vocab, kGroup)),
        logits_(padded_, -INFINITY),
        weights_(padded_),
        tops_(padded_ / kGroup),
        sums_(padded_ / kGroup) {}

  Pick pick(const float* row, const Draw& draw) {
    Pick pick{draw.token.value_or(0), NAN, {}};
    std::copy_n(row, vocab_, logits_.begin());
    if (!find_tops()) return pick;
    float raw_top = 0, raw_log_sum = 0;
    if (draw.raw) {
      raw_top = top_;
      raw_log_sum = float(std::log(weigh(1, -INFINITY)));
      list_top(draw.top_logprobs, 1, raw_log_sum, -INFINITY, pick);
    }
    if (!(draw.raw && draw.token)) {
      if (!apply(draw.edits)) return pick;
      // Greedy logprobs are those of the edited logits, since a point mass would say nothing.
      const bool greedy = draw.temperature == 0;
      const float scale = greedy ? 1 : std::min(1 / draw.temperature, 1e30f);
      const float floor = greedy ? -INFINITY : find_floor(draw, scale);
      const double sum = greedy && draw.raw ? 1 : weigh(scale, floor);
      if (!draw.token) pick.token = greedy ? find_best() : invert(draw.uniform * sum);
      if (!draw.raw) {
        const float log_sum = float(std::log(sum)), logit = logits_[pick.token];
        pick.logprob = logit >= floor ? (logit - top_) * scale - log_sum : -INFINITY;
        list_top(draw.top_logprobs, scale, log_sum, floor, pick);
        return pick;
      }
    }
    pick.logprob = (row[pick.token] - raw_top) - raw_log_sum;
    return pick;
  }

 private:
  // Each group of tokens has its largest logit and its weight noted, so most can be skipped.
  static constexpr int kGroup = 64;

  struct Candidate {
    float logit;
    int token;
    bool operator<(const Candidate& other) const {
      return logit != other.logit ? logit > other.logit : token < other.token;
    }
  };

  int groups() const { return padded_ / kGroup; }

  // False if the logits are no distribution.
  bool find_tops() {
    Ints broken{};
    for (int g = 0; g < groups(); g++) {
      Vec top = splat(-INFINITY);
      for (int i = g * kGroup; i < (g + 1) * kGroup; i += kLanes) {
        const Vec logits = load(&logits_[i]);
        broken |= logits != logits;
        top = max(top, logits);
      }
      tops_[g] = max_of(top);
    }
    top_ = *std::max_element(tops_.begin(), tops_.end());
    for (int lane = 0; lane < kLanes; lane++)
      if (broken[lane]) return false;
    return std::isfinite(top_);
  }

  bool apply(const std::vector<Edit>& edits) {
    for (const Edit& edit : edits) {
      const float logit = logits_[edit.token] + edit.before;
      logits_[edit.token] = (logit > 0 ? logit / edit.penalty : logit * edit.penalty) + edit.after;
    }
    return edits.empty() || find_tops();
  }

  // Weighs the tokens whose logits are at least `floor`, and returns the sum.
  double weigh(float scale, float floor) {
    double total = 0;
    for (int g = 0; g < groups(); g++) {
      Vec sum{};
      for (int i = g * kGroup; i < (g + 1) * kGroup && tops_[g] >= floor; i += kLanes) {
        const Vec logits = load(&logits_[i]);
        const Vec weights = logits >= floor ? exp2((logits - top_) * (scale * kLog2e)) : Vec{};
        store(&weights_[i], weights);
        sum += weights;
      }
      total += sums_[g] = sum_of(sum);
    }
    return total;
  }

  void collect(float floor, float ceiling = INFINITY) {
    candidates_.clear();
    for (int g = 0; g < groups(); g++)
      for (int i = g * kGroup; i < std::min(vocab_, (g + 1) * kGroup) && tops_[g] >= floor; i++)
        if (logits_[i] >= floor && logits_[i] <= ceiling) candidates_.push_back({logits_[i], i});
  }

  // Leaves the best `count` tokens first among the candidates, the worst of them last.
  void select(int count) {
    float floor = -INFINITY;
    if (count <= groups()) {  // That many groups have a token this good.
      order_ = tops_;
      std::nth_element(order_.begin(), order_.begin() + count - 1, order_.end(), std::greater<>());
      floor = order_[count - 1];
    }
    collect(floor);
    std::nth_element(candidates_.begin(), candidates_.begin() + count - 1, candidates_.end());
  }

  // The least logit that top-k, then top-p, then min-p leave. Ties with it stay too.
  float find_floor(const Draw& draw, float scale) {
    float floor = -INFINITY;
    if (draw.top_k && draw.top_k < vocab_) {
      select(draw.top_k);
      floor = candidates_[draw.top_k - 1].logit;
    }
    if (draw.top_p < 1) floor = find_nucleus(draw.top_p * weigh(scale, floor), floor);
    if (draw.min_p > 0) floor = std::max(floor, top_ + std::log(draw.min_p) / scale);
    return floor;
  }

  // The logit at which the weights, best first, reach `mass`.
  float find_nucleus(double mass, float floor) {
    // Narrow it down by halving a range of logits, which takes vector passes but no sorting.
    float high = top_, low = std::max(floor, top_ - 64);
    double above = 0;
    if (floor == -INFINITY && weight_above(low) >= mass) {
      for (int pass = 0; pass < 9; pass++) {
        const float middle = (low + high) / 2;
        const double weight = weight_above(middle);
        if (weight >= mass) low = middle;
        else high = middle, above = weight;
      }
      collect(low, high);
    } else {
      collect(floor);
    }
    std::sort(candidates_.begin(), candidates_.end());
    for (const Candidate& candidate : candidates_)
      if ((above += weights_[candidate.token]) >= mass) return candidate.logit;
    return candidates_.empty() ? floor : candidates_.back().logit;
  }

  double weight_above(float bound) const {
    Vec sums[kGroup / kLanes] = {};
    for (int g = 0; g < groups(); g++)
      if (tops_[g] > bound)
        for (int v = 0; v < kGroup / kLanes; v++) {
          const int i = g * kGroup + v * kLanes;
          sums[v] += load(&logits_[i]) > bound ? load(&weights_[i]) : Vec{};
        }
    double total = 0;
    for (Vec sum : sums) total += sum_of(sum);
    return total;
  }

  int find_best() const {
    const int group = int(std::max_element(tops_.begin(), tops_.end()) - tops_.begin());
    return int(std::find(logits_.begin() + group * kGroup, logits_.end(), top_) - logits_.begin());
  }

  // The first token at which the running weight passes `target`. Rounding may leave the target
  // unreached; the answer is then the last token with any weight.
  int invert(double target) const {
    const auto search = [&](const float* weights, int count) {
      int found = 0;
      for (int i = 0; i < count; i++) {
        if (weights[i] > 0) found = i;
        if (target < weights[i]) break;
        target -= weights[i];
      }
      return found;
    };
    const int first = search(sums_.data(), groups()) * kGroup;
    return first + search(&weights_[first], kGroup);
  }

  void list_top(int count, float scale, float log_sum, float floor, Pick& pick) {
    count = std::min(count, vocab_);
    if (!count) return;
    select(count);
    std::sort(candidates_.begin(), candidates_.begin() + count);
    for (int i = 0; i < count; i++) {
      const auto [logit, token] = candidates_[i];
      if (logit >= floor && logit > -INFINITY)
        pick.top.emplace_back(token, (logit - top_) * scale - log_sum);
    }
  }

  int vocab_, padded_;
  std::vector<float> logits_, weights_, tops_, sums_, order_;
  std::vector<Candidate> candidates_;
  float top_ = 0;
};

// A sampler for each thread.
class Samplers {
 public:
  Samplers(Threads& threads, int vocab) : threads_(threads), vocab_(vocab) {
    require(vocab > 0 && vocab <= 1 << 24, "the vocabulary's size is out of range");
    samplers_.assign(threads.count(), Sampler(vocab));
  }

  std::vector<Pick> pick(const float* logits, int rows, int vocab, const std::vector<Draw>& draws) {
    require(vocab == vocab_, "the logits do not match the vocabulary");
    const auto known = [&](int token) { return token >= 0 && token < vocab; };
    for (const Draw& draw : draws) {
      require(draw.row >= 0 && draw.row < rows, "a draw names a row that has no logits");
      require(draw.temperature >= 0 && draw.top_k >= 0 && draw.top_logprobs >= 0 && draw.min_p <= 1,
              "a sampling parameter is out of range");
      require(known(draw.token.value_or(0)), "a token id is outside the vocabulary");
      for (const Edit& edit : draw.edits)
        require(known(edit.token), "a token id is outside the vocabulary");
    }
    std::vector<Pick> picks(draws.size());
    threads_.run(int(draws.size()), [&](int i, int thread) {
      picks[i] = samplers_[thread].pick(logits + size_t(draws[i].row) * vocab, draws[i]);
    });
    return picks;
  }

 private:
  Threads& threads_;
  int vocab_;
  std::vector<Sampler> samplers_;
};

}  // namespace kvfork
