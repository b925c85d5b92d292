// Samples a token from a row of logits, without sorting the vocabulary.
#pragma once

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <optional>
#include <vector>

#include "buffer.h"
#include "simd/math.h"
#include "threads.h"

namespace kvfork {

// What else to find out about a token: `Measure` in sampling/metadata.py.
enum Measure { kSamplingLogprob = 1, kEntropy = 2, kConfidence = 4 };
constexpr int kConfidenceTokens = 20;

// How to sample one token: see sampling/metadata.py. The arrays are padded to whole words of a
// mask.
struct SamplingMetadata {
  int row;
  double uniform;     // In [0, 1): the token is where the cumulative distribution passes it.
  float temperature;  // 0 is greedy.
  int top_k;          // 0 keeps all.
  float top_p, min_p;
  int top_logprobs;
  bool raw;                  // Report logprobs of the model, not of what was sampled from.
  std::optional<int> token;  // Score this token instead of sampling one.
  bool min_p_first = false;  // Top-p then takes its share of what min-p has left.
  int measures = 0;
  float repetition_penalty = 1;
  double presence_penalty = 0, frequency_penalty = 0;
  const float* processed = nullptr;  // Logits to edit and sample from, in place of the row's.
  const float* bias = nullptr;
  const int32_t* counts = nullptr;  // Of the sample's own tokens. Without them there is no penalty.
  // A bit for each token, the lowest first.
  const uint32_t *seen = nullptr, *allowed = nullptr, *unbanned = nullptr;
};

struct SampledToken {
  int token;
  float logprob;  // NaN if the logits were not numbers.
  std::vector<std::pair<int, float>> top;
  float sampling_logprob = 0, entropy = 0, confidence = 0;
};

class alignas(64) Sampler {
 public:
  explicit Sampler(int vocab)
      : vocab_(vocab),
        padded_(round_up(vocab, kGroup)),
        memory_(2 * size_t(padded_)),
        logits_(memory_.data()),
        weights_(logits_ + padded_),
        tops_(padded_ / kGroup),
        sums_(padded_ / kGroup) {}

  SampledToken sample(const float* row, const SamplingMetadata& how) {
    SampledToken out{how.token.value_or(0), NAN, {}};
    const int whole = vocab_ - vocab_ % kGroup;
    std::fill(std::copy(row + whole, row + vocab_, logits_ + whole), logits_ + padded_, -INFINITY);
    if (!take(row)) return out;
    float raw_top = 0, raw_log_sum = 0;
    if (how.raw || how.measures) {
      const double sum = how.measures & kEntropy ? weigh_all<true>(1) : weigh_all<false>(1);
      raw_top = top_;
      raw_log_sum = float(std::log(sum));
      if (how.raw) list_top(how.top_logprobs, 1, raw_log_sum, -INFINITY, out);
      if (how.measures & kEntropy) out.entropy = raw_log_sum + float(weighted_gaps() / sum);
      if (how.measures & kConfidence) out.confidence = raw_log_sum + mean_gap(kConfidenceTokens);
    }
    const bool normalised = !how.raw || how.measures & kSamplingLogprob;
    if (normalised || !how.token) {
      if (!apply(how)) return out;
      // Greedy logprobs are those of the edited logits, since a point mass would say nothing.
      const bool greedy = how.temperature == 0;
      const float scale = greedy ? 1 : std::min(1 / how.temperature, 1e30f);
      const float floor = greedy ? -INFINITY : find_floor(how, scale);
      const double sum = greedy && !normalised ? 1 : weigh(scale, floor);
      if (!how.token) out.token = greedy ? find_best() : invert(how.uniform * sum);
      if (normalised) {
        const float log_sum = float(std::log(sum)), logit = logits_[out.token];
        out.sampling_logprob = logit >= floor ? (logit - top_) * scale - log_sum : -INFINITY;
        if (!how.raw) list_top(how.top_logprobs, scale, log_sum, floor, out);
      }
    }
    out.logprob = how.raw ? (row[out.token] - raw_top) - raw_log_sum : out.sampling_logprob;
    return out;
  }

 private:
  // Each group of tokens has its largest logit and its weight noted, so most can be skipped.
  static constexpr int kGroup = 64, kVectors = 4;
  static constexpr int kCuts = 3;
  using Cuts = std::array<float, kCuts>;

  struct Candidate {
    float logit;
    int token;
    bool operator<(const Candidate& other) const {
      return logit != other.logit ? logit > other.logit : token < other.token;
    }
  };

  int groups() const { return padded_ / kGroup; }

  // Copies the whole groups of `row`, and finds the tops. False if the logits are no distribution.
  bool take(const float* row) {
    Vec best = splat(-INFINITY);
    Ints broken{};
    float* const kept = logits_;
    for (int g = 0, count = groups(), whole = vocab_ / kGroup; g < count; g++) {
      const float* from = g < whole ? row : kept;
      Vec top = splat(-INFINITY);
      for (int i = 0; i < kGroup; i += kLanes) {
        const Vec logits = load(from + g * kGroup + i);
        store(kept + g * kGroup + i, logits);
        broken |= logits != logits;
        top = max(top, logits);
      }
      tops_[g] = max_of(top);
      best = max(best, top);
    }
    top_ = max_of(best);
    return !bits_of(broken) && std::isfinite(top_);
  }

  // Bias, penalties and masks, in that order. False if they leave no distribution.
  bool apply(const SamplingMetadata& how) {
    if (how.processed) std::copy_n(how.processed, vocab_, logits_);
    float* const logits = logits_;
    if (const float* bias = how.bias)
      for (int i = 0, end = vocab_; i < end; i += kLanes)
        store(logits + i, load(logits + i) + load(bias + i));
    if (how.counts) penalise(how);
    for (const uint32_t* mask : {how.allowed, how.unbanned})
      for (int i = 0, end = mask ? vocab_ : 0; i < end; i += kLanes)
        store(logits + i, lanes_of(mask, i) ? load(logits + i) : splat(-INFINITY));
    const bool edited = how.processed || how.bias || how.counts || how.allowed || how.unbanned;
    return !edited || take(logits_);
  }

  void penalise(const SamplingMetadata& how) {
    const float penalty = how.repetition_penalty;
    float* const logits = logits_;
    for (int i = 0, end = vocab_; i < end; i += kLanes) {
      const Ints sampled = load<Ints>(how.counts + i) > 0;
      const Ints seen = how.seen ? sampled | lanes_of(how.seen, i) : sampled;
      if (!bits_of(seen)) continue;
      const Vec x = load(logits + i);
      store(logits + i, seen ? (x > 0 ? x / penalty : x * penalty) : x);
      for (uint32_t left = bits_of(sampled); left; left &= left - 1) {
        const int token = i + __builtin_ctz(left);
        logits[token] += float(-how.frequency_penalty * how.counts[token] - how.presence_penalty);
      }
    }
  }

  // The bits of a vector of tokens, from `first` on.
  static Ints lanes_of(const uint32_t* mask, int first) {
    Ints bits;
    for (int lane = 0; lane < kLanes; lane++) bits[lane] = 1 << lane;
    return (bits & int32_t(mask[first / 32] >> first % 32)) != 0;
  }

  // The sum of all the weights. `kKeep` stores them too.
  template <bool kKeep>
  double weigh_all(float scale) {
    constexpr int kRun = 1024;  // Tokens that are summed in float32.
    const float top = top_, factor = scale * kLog2e, *const logits = logits_;
    float* const weights = weights_;
    double total = 0;
    for (int first = 0; first < padded_; first += kRun) {
      Vec sum{};
      for (int i = first, end = std::min(padded_, i + kRun); i < end; i += kVectors * kLanes) {
        Vec w[kVectors];
        for (int v = 0; v < kVectors; v++) w[v] = (load(logits + i + v * kLanes) - top) * factor;
        exp2_each(w);
        for (int v = 0; v < kVectors && kKeep; v++) store(weights + i + v * kLanes, w[v]);
        sum += (w[0] + w[1]) + (w[2] + w[3]);
      }
      total += sum_of(sum);
    }
    return total;
  }

  // The sum of each stored weight times its logit's gap to the top.
  double weighted_gaps() const {
    constexpr float kWidest = 128;  // Nothing there has weight, and infinity would give a NaN.
    double total = 0;
    for (int first = 0; first < padded_; first += kGroup) {
      Vec sum{};
      for (int i = first; i < first + kGroup; i += kLanes)
        sum -= load(weights_ + i) * max(load(logits_ + i) - top_, splat(-kWidest));
      total += sum_of(sum);
    }
    return total;
  }

  // The mean gap to the top of the best `count` logits.
  float mean_gap(int count) {
    count = select(std::min(count, vocab_));
    std::sort(candidates_.begin(), candidates_.begin() + count);
    double total = 0;
    for (int i = 0; i < count; i++) total += top_ - candidates_[i].logit;
    return float(total / count);
  }

  // Weighs the tokens whose logits are at least `floor`, and returns the sum.
  double weigh(float scale, float floor) {
    const float top = top_, factor = scale * kLog2e;
    double total = 0;
    for (int g = 0, count = groups(); g < count; g++) {
      sums_[g] = 0;
      if (tops_[g] < floor || tops_[g] == -INFINITY) continue;
      const float* logits = logits_ + g * kGroup;
      float* weights = weights_ + g * kGroup;
      Vec sum{};
      for (int i = 0; i < kGroup; i += kLanes) {
        const Vec x = load(logits + i), w = x >= floor ? exp2((x - top) * factor) : Vec{};
        store(weights + i, w);
        sum += w;
      }
      total += sums_[g] = sum_of(sum);
    }
    return total;
  }

  void collect(float floor, float ceiling = INFINITY) {
    candidates_.clear();
    for (int g = 0; g < groups(); g++) {
      if (tops_[g] < floor) continue;
      uint64_t inside = 0;  // Few tokens are, and a branch on each would be mispredicted.
      for (int i = 0; i < kGroup; i += kLanes) {
        const Vec logits = load(logits_ + g * kGroup + i);
        inside |= uint64_t(bits_of((logits >= floor) & (logits <= ceiling))) << i;
      }
      for (; inside; inside &= inside - 1)
        if (const int i = g * kGroup + __builtin_ctzll(inside); i < vocab_)
          candidates_.push_back({logits_[i], i});
    }
  }

  // Leaves the best `count` tokens first among the candidates, the worst of them last. Returns how
  // many there are: under a mask, fewer may have a finite logit.
  int select(int count) {
    float floor = -FLT_MAX;
    if (count <= groups()) {  // That many groups have a token this good.
      order_ = tops_;
      std::nth_element(order_.begin(), order_.begin() + count - 1, order_.end(), std::greater<>());
      floor = std::max(floor, order_[count - 1]);
    }
    collect(floor);
    count = std::min(count, int(candidates_.size()));
    std::nth_element(candidates_.begin(), candidates_.begin() + count - 1, candidates_.end());
    return count;
  }

  // The least logit that top-k, top-p and min-p leave. Ties with it stay too.
  float find_floor(const SamplingMetadata& how, float scale) {
    float floor = -INFINITY;
    if (how.top_k && how.top_k < vocab_) {
      const int count = select(how.top_k);
      if (count == how.top_k || how.allowed) floor = candidates_[count - 1].logit;
    }
    const float least = how.min_p > 0 ? top_ + std::log(how.min_p) / scale : -INFINITY;
    if (how.min_p_first) floor = std::max(floor, least);
    if (how.top_p < 1) floor = find_nucleus(how.top_p, scale, floor);
    return std::max(floor, least);
  }

  // The logit at which the weights, best first, reach a `share` of them all.
  float find_nucleus(float share, float scale, float floor) {
    const bool whole = floor == -INFINITY;
    const double total = whole ? weigh_all<true>(scale) : weigh(scale, floor), mass = share * total;
    float low = floor, high = top_;
    double above = 0;
    if (whole) {
      // All the tokens below this weigh less than what is left out.
      low = top_ + float(std::log((total - mass) / (2 * vocab_))) / scale;
      // Narrow the range down, which takes vector passes but no sorting.
      for (int pass = 0; pass < 5; pass++) {
        Cuts cuts;
        for (int i = 0; i < kCuts; i++) cuts[i] = low + (high - low) * (i + 1) / (kCuts + 1);
        const Cuts weights = weights_above(cuts);
        for (int i = 0; i < kCuts && cuts[i] < high; i++)
          if (weights[i] >= mass) low = cuts[i];
          else high = cuts[i], above = weights[i];
      }
    }
    collect(low, high);
    std::sort(candidates_.begin(), candidates_.end());
    for (const Candidate& candidate : candidates_)
      if ((above += weights_[candidate.token]) >= mass) return candidate.logit;
    return candidates_.empty() ? floor : candidates_.back().logit;
  }

  Cuts weights_above(const Cuts& cuts) const {
    Vec sums[kCuts][2] = {};
    for (int i = 0; i < padded_; i += 2 * kLanes)
      for (int v = 0; v < 2; v++) {
        const Vec x = load(logits_ + i + v * kLanes), w = load(weights_ + i + v * kLanes);
        for (int c = 0; c < kCuts; c++) sums[c][v] = x > cuts[c] ? sums[c][v] + w : sums[c][v];
      }
    Cuts totals;
    for (int c = 0; c < kCuts; c++) totals[c] = sum_of(sums[c][0] + sums[c][1]);
    return totals;
  }

  int find_best() const {
    const int group = int(std::max_element(tops_.begin(), tops_.end()) - tops_.begin());
    return int(std::find(logits_ + group * kGroup, logits_ + vocab_, top_) - logits_);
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

  void list_top(int count, float scale, float log_sum, float floor, SampledToken& out) {
    count = std::min(count, vocab_);
    if (!count) return;
    count = select(count);
    std::sort(candidates_.begin(), candidates_.begin() + count);
    for (int i = 0; i < count; i++) {
      const auto [logit, token] = candidates_[i];
      if (logit >= floor && logit > -INFINITY)
        out.top.emplace_back(token, (logit - top_) * scale - log_sum);
    }
  }

  int vocab_, padded_;
  Buffer<float> memory_;
  float *logits_, *weights_;
  std::vector<float> tops_, sums_, order_;
  std::vector<Candidate> candidates_;
  float top_ = 0;
};

// A sampler for each thread.
class Samplers {
 public:
  Samplers(Threads& threads, int vocab) : threads_(threads), vocab_(vocab) {
    require(vocab > 0 && vocab <= 1 << 24, "the vocabulary's size is out of range");
    for (int t = 0; t < threads.count(); t++) samplers_.emplace_back(vocab);
  }

  Samplers(const Samplers&) = delete;

  std::vector<SampledToken> sample(const float* logits, int rows, int vocab,
                                   const std::vector<SamplingMetadata>& all) {
    require(vocab == vocab_, "the logits do not match the vocabulary");
    for (const SamplingMetadata& how : all) {
      require(how.row >= 0 && how.row < rows, "a row has no logits");
      require(how.temperature >= 0 && how.top_k >= 0 && how.top_logprobs >= 0 && how.min_p <= 1,
              "a sampling parameter is out of range");
      require(unsigned(how.token.value_or(0)) < unsigned(vocab),
              "a token id is outside the vocabulary");
    }
    std::vector<SampledToken> sampled(all.size());
    threads_.run(int(all.size()), [&](int i, int thread) {
      sampled[i] = samplers_[thread].sample(logits + size_t(all[i].row) * vocab, all[i]);
    });
    return sampled;
  }

 private:
  Threads& threads_;
  int vocab_;
  std::vector<Sampler> samplers_;
};

}  // namespace kvfork
