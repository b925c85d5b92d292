// Follows one running sample, and guesses its next tokens from its group's corpus.
#pragma once

#include <memory>
#include <utility>

#include "drafts/memory.h"

namespace kvfork {

// The drafts of a step, one after another.
struct Proposals {
  std::vector<Token> tokens;
  std::vector<int> owners;       // For each token, the number of its sequence.
  std::vector<float> chances;    // That its draft is right up to and with that token.
  std::vector<float> remaining;  // For each sequence, the tokens that it is expected to draw yet.
};

class Proposer {
 public:
  // The sample has `drawn` tokens already, with which `context` ends, and may have `most`.
  Proposer(std::shared_ptr<Memory> memory, const std::string& key, const Token* context,
           size_t before, int drawn, int most)
      : memory_(std::move(memory)), group_(memory_->enter(key)), drawn_(drawn), most_(most) {
    if ((lacked_prompt_ = std::exchange(group_->packed, false))) corpus().unpack();
    text_ = &corpus().open(Text::kSample, context, before);
  }

  Proposer(const Proposer&) = delete;

  ~Proposer() {
    corpus().close(*text_);
    group_->mean_length += (drawn_ - group_->mean_length) / std::min(++group_->ended, kLengths);
    memory_->leave(group_);
  }

  Corpus& corpus() { return group_->corpus; }
  void predict(std::shared_ptr<const Corpus> prediction) { prediction_ = std::move(prediction); }
  bool lacked_prompt() const { return lacked_prompt_; }
  int drawn() const { return drawn_; }

  // Tokens that it may be expected to draw yet. One that has outlived its siblings may go on long.
  float remaining() const {
    const float left = most_ - drawn_;
    if (!group_->ended) return left;
    return std::min(left, std::max(group_->mean_length - drawn_, 1 + drawn_ / 4.f));
  }

  // Its next token. That also tells whether a guess was right, drafted or not.
  void follow(Token token) {
    corpus().append(*text_, token);
    drawn_++;
    if (graded_ == guesses_.size()) return;
    const Guess& guess = guesses_[graded_++];
    const bool right = guess.token == token;
    if (!guess.forced) {
      group_->model.learn(guess.features, right);
      streak_ = right ? streak_ + 1 : 0;
    }
    if (!right) graded_ = guesses_.size();
  }

  // Adds up to `depth` tokens: the `forced` ones, and then as far as their chance is at `least`.
  void propose(const std::vector<Token>& forced, int depth, float least, Proposals& out) {
    const auto& own = text_->tokens;
    context_.assign(own.end() - std::min<size_t>(own.size(), kContext), own.end());
    guesses_.clear(), graded_ = 0;
    float chance = 1;
    // The last token of a sample needs no row.
    for (int at = 0, streak = streak_; at < std::min(depth, most_ - drawn_ - 1); at++) {
      if (size_t(at) < forced.size()) {
        guesses_.push_back({forced[at], true, {}});
      } else {
        matches_.clear();
        corpus().find(context_, matches_);
        if (prediction_) prediction_->find(context_, matches_);
        if (matches_.empty()) return;
        guesses_.push_back(vote(streak++));
        if ((chance *= group_->model.chance(guesses_.back().features)) < least) return;
      }
      context_.push_back(guesses_.back().token);
      out.tokens.push_back(guesses_.back().token), out.chances.push_back(chance);
    }
  }

 private:
  static constexpr int kLengths = 32;  // Samples over which the mean length is taken.

  struct Guess {
    Token token;
    bool forced;
    ChanceModel::Features features;
  };

  // A longer match has more votes. Of equals, the latest wins.
  Guess vote(int streak) const {
    const auto votes_of = [](const Match& one) { return one.length * one.length * one.length; };
    Token best = 0;
    Evidence evidence{};
    float total = 0;
    for (const Match& match : matches_) {
      total += votes_of(match);
      if (evidence.count && match.token == best) continue;
      Evidence its{0, 0, 0, streak, false};
      for (const Match& other : matches_)
        if (other.token == match.token) {
          its.length = std::max(its.length, other.length), its.count++;
          its.share += votes_of(other), its.predicted |= other.source == Text::kPrediction;
        }
      if (its.share > evidence.share) best = match.token, evidence = its;
    }
    evidence.share /= total;
    return {best, false, ChanceModel::features_of(evidence)};
  }

  std::shared_ptr<Memory> memory_;
  Memory::Handle group_;
  std::shared_ptr<const Corpus> prediction_;  // Many groups may share it.
  Text* text_;
  int drawn_, most_, streak_ = 0;
  bool lacked_prompt_;
  std::vector<Guess> guesses_;
  size_t graded_ = 0;
  std::vector<Token> context_;
  std::vector<Match> matches_;
};

}  // namespace kvfork
