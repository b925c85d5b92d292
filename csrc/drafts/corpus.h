// The texts that one prompt's samples may repeat, and an index of what follows each short context.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <list>
#include <unordered_set>
#include <utility>
#include <vector>

namespace kvfork {

using Token = int32_t;

constexpr int kContext = 32;  // The most tokens that are matched.

inline uint64_t mix(uint64_t hash, Token token) {
  return (hash ^ hash >> 29 ^ uint32_t(token)) * 0x9e3779b97f4a7c15;
}

// A prompt, a prediction or a sample.
struct Text {
  enum Source { kPrompt, kPrediction, kSample };

  std::vector<Token> tokens;
  size_t first;  // The tokens before this one are only its context.
  Source source;
  bool growing = false;
  uint64_t digest = 0;  // Of its own tokens, once it no longer grows.
};

// A token whose context ends as another does, for `length` tokens.
struct Match {
  Token token;
  int length;
  Text::Source source;
};

// Each token is in three chains, by the hashes of its last 1, 3 and 8 tokens of context. A search
// reads only the latest few of each, so it takes the same time in a corpus of any size.
class Corpus {
 public:
  Corpus() = default;
  Corpus(Corpus&&) = default;  // A copy's entries would point to the original's texts.

  size_t size() const { return size_; }

  // A text that does not grow. One that it has already is left out.
  void add(Text::Source source, const Token* context, size_t before, const Token* tokens,
           size_t count) {
    if (digests_.count(digest_of(tokens, count))) return;
    Text& text = open(source, context, before);
    for (size_t i = 0; i < count; i++) append(text, tokens[i]);
    close(text);
  }

  Text& open(Text::Source source, const Token* context, size_t before) {
    size_ += before + kTextCost;
    return texts_.emplace_back(Text{{context, context + before}, before, source, true});
  }

  void append(Text& text, Token token) {
    text.tokens.push_back(token);
    size_++;
    index(text, text.tokens.size() - 1);
  }

  void close(Text& text) {
    text.growing = false;
    text.tokens.shrink_to_fit();
    text.digest = digest_of(text.tokens.data() + text.first, text.tokens.size() - text.first);
    digests_.insert(text.digest);
    if (!text.first || (closed_ += cost_of(text)) <= kMostClosed) return;
    // The oldest go, but for the prompt. A half at a time, since the index is then made again.
    forget([&](const Text& old) { return old.first && closed_ > kMostClosed / 2; });
    unpack();
  }

  // Keeps the samples alone, with no index. Whoever comes next brings the prompt.
  void pack() {
    forget([](const Text& text) { return text.source != Text::kSample; });
  }

  void unpack() {
    for (const Text& text : texts_)
      for (size_t at = text.first; at < text.tokens.size(); at++) index(text, at);
  }

  // Adds to `matches`: the latest first, among those of one chain.
  void find(const std::vector<Token>& context, std::vector<Match>& matches) const {
    const size_t enough = matches.size() + kEnough;
    if (heads_.empty()) return;
    const Token* const end = context.data() + context.size();
    int longest = kContext;  // Longer matches are in the chain that was read before.
    for (int chain = kChains - 1; chain >= 0 && matches.size() < enough; chain--) {
      const int order = kOrders[chain];
      uint32_t link = int(context.size()) < order ? 0 : heads_[bucket_of(end, order)][chain];
      for (int read = 0; link && read < kRead; read++) {
        const Entry& entry = entries_[link - 1];
        const Token* const token = entry.text->tokens.data() + entry.at;
        const int most = int(std::min<size_t>({kContext, entry.at, context.size()}));
        int length = 0;
        while (length < most && token[-1 - length] == end[-1 - length]) length++;
        if (length >= order && length <= longest)
          matches.push_back({*token, length, entry.text->source});
        link = entry.older[chain];
      }
      longest = order - 1;
    }
  }

 private:
  static constexpr int kChains = 3, kOrders[kChains] = {1, 3, 8};
  static constexpr int kRead = 16;               // Entries of a chain.
  static constexpr size_t kEnough = 12;          // Matches, after which shorter ones add nothing.
  static constexpr size_t kMostClosed = 1 << 20;  // Tokens.
  static constexpr size_t kTextCost = 32;         // A text's own memory, in tokens.

  using Links = std::array<uint32_t, kChains>;  // One more than an entry's number, or 0 for none.

  struct Entry {
    const Text* text;
    uint32_t at;
    Links older;
  };

  static size_t cost_of(const Text& text) { return text.tokens.size() + kTextCost; }

  static uint64_t digest_of(const Token* tokens, size_t count) {
    uint64_t digest = count;
    for (size_t i = 0; i < count; i++) digest = mix(digest, tokens[i]);
    return digest;
  }

  size_t bucket_of(const Token* end, int order) const {
    return digest_of(end - order, order) >> 32 & (heads_.size() - 1);
  }

  void index(const Text& text, size_t at) {
    entries_.push_back({&text, uint32_t(at), {}});
    if (entries_.size() <= heads_.size()) return link(entries_.size());
    heads_.assign(std::max<size_t>(256, 2 * heads_.size()), {});
    for (size_t number = 1; number <= entries_.size(); number++) link(number);
  }

  void link(size_t number) {
    Entry& entry = entries_[number - 1];
    for (int chain = 0; chain < kChains && kOrders[chain] <= int(entry.at); chain++) {
      Links& heads = heads_[bucket_of(entry.text->tokens.data() + entry.at, kOrders[chain])];
      entry.older[chain] = std::exchange(heads[chain], uint32_t(number));
    }
  }

  // Some of the texts that no longer grow, the oldest first, and all of the index.
  template <class Chosen>
  void forget(Chosen chosen) {
    texts_.remove_if([&](const Text& text) {
      if (text.growing || !chosen(text)) return false;
      size_ -= cost_of(text), closed_ -= text.first ? cost_of(text) : 0;
      digests_.erase(text.digest);
      return true;
    });
    entries_ = std::vector<Entry>(), heads_ = std::vector<Links>();
  }

  std::list<Text> texts_;
  std::unordered_set<uint64_t> digests_;
  std::vector<Entry> entries_;
  std::vector<Links> heads_;
  size_t size_ = 0;
  size_t closed_ = 0;  // Of texts that no longer grow. The prompt, with no context, is left out.
};

}  // namespace kvfork
