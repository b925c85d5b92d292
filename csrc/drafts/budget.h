// Which of the drafts that were proposed are worth their rows.
#pragma once

#include <vector>

#include "drafts/cost.h"
#include "drafts/proposer.h"

namespace kvfork {

struct Choice {
  std::vector<int> counts;  // Of each sequence's tokens.
  bool waits;               // The engine waits for the step.
  double gain, cost;        // Tokens more for each sequence; and the step's time, as a factor.
};

// A draft pays if it is expected to add more tokens than its time would otherwise give.
//
// Where steps overlap, a sequence with drafts cannot go on before its step is collected. Either the
// engine waits for that, which is the toll, or those sequences sit the next step out.
class Budget {
 public:
  explicit Budget(const StepCost& cost) : cost(cost) {}

  StepCost cost;

  // Of a token that could pay in a step of so many rows.
  double least_chance(int rows) const { return std::max(kLeastChance, 0.6 * cost.row_share(rows)); }

  // `in_flight` is empty unless steps overlap. It is 1 where a draft begins at a placeholder.
  // `calls` numbers the sequences' calls. It is empty while others wait for their turn.
  Choice choose(const Proposals& found, int rows, int spare, const std::vector<int>& in_flight,
                const std::vector<int>& calls) {
    std::vector<double> values(found.chances.begin(), found.chances.end());
    if (!calls.empty()) {
      const auto each = values_of(found.remaining, calls, cost.row_share(rows));
      for (size_t at = 0; at < values.size(); at++) values[at] *= each[found.owners[at]];
    }
    std::vector<int> best(values.size());
    std::iota(best.begin(), best.end(), 0);
    std::stable_sort(best.begin(), best.end(), [&](int a, int b) { return values[a] > values[b]; });

    const Choice none{std::vector<int>(found.remaining.size()), false, 0, 1};
    Choice choice = none;
    const double plain = cost.of(rows);
    double gain = 0;
    int taken = 0;
    for (int count = 1; count <= std::min<int>(spare, best.size()); count++) {
      gain += values[best[count - 1]] / rows;
      const double time = cost.of(rows + count) / plain;
      if (worth(gain, time) > worth(choice)) taken = count, choice.gain = gain, choice.cost = time;
    }
    best.resize(taken);
    for (int at : best) choice.counts[found.owners[at]]++;
    choice.waits = true, choice.cost *= cost.toll();
    if (!in_flight.empty()) {
      const Choice other = sitting_out(found, best, choice.counts, in_flight, rows);
      if (worth(other) > worth(choice)) choice = other;
    }
    if (worth(choice) <= 0) choice = none;
    speedup_ += ((1 + choice.gain) / choice.cost - speedup_) / kMemory;
    return choice;
  }

 private:
  static constexpr double kLeastChance = 0.08;
  // A sample's odds of ending last go by this power of the tokens that it has left.
  static constexpr int kSharpness = 8;
  static constexpr int kMemory = 8;  // Steps over which the speed-up is taken.

  double worth(double gain, double time) const { return gain - speedup_ * (time - 1); }
  double worth(const Choice& choice) const { return worth(choice.gain, choice.cost); }

  // Only the drafts that gain more than their sequences lose by sitting a step out.
  Choice sitting_out(const Proposals& found, const std::vector<int>& best, std::vector<int> counts,
                     const std::vector<int>& in_flight, int rows) const {
    std::vector<double> kept(counts.size());
    for (int at : best) kept[found.owners[at]] += found.chances[at];
    double gain = 0;
    int total = rows;
    for (size_t at = 0; at < counts.size(); at++) {
      const double net = kept[at] - 1 - in_flight[at];
      if (net > 0) gain += net / rows, total += counts[at];
      else counts[at] = 0;
    }
    return {std::move(counts), false, gain, cost.of(total) / cost.of(rows)};
  }

  // Of a token of each sequence. It saves a row, but a step only if its call ends with it.
  static std::vector<double> values_of(const std::vector<float>& remaining,
                                       const std::vector<int>& calls, double row_share) {
    struct Call {
      double size, longest, odds;
    };
    std::vector<Call> all(calls.size());
    std::vector<double> values(calls.size());
    for (size_t at = 0; at < calls.size(); at++) {
      Call& call = all[calls[at]];
      call.size++, call.longest = std::max<double>(call.longest, remaining[at]);
    }
    for (size_t at = 0; at < calls.size(); at++) {
      Call& call = all[calls[at]];
      call.odds += values[at] = std::pow(remaining[at] / call.longest, kSharpness) + 1e-3;
    }
    const double longest = *std::max_element(remaining.begin(), remaining.end());
    for (size_t at = 0; at < calls.size(); at++) {
      const Call& call = all[calls[at]];
      const double first = std::max(call.longest / longest, 0.5);  // Long calls come first.
      const double last = values[at] / call.odds * call.size * first;
      // Which of several samples ends last is a guess, and a wrong one gains nothing for its rows.
      const double doubt = 1 + (1 - 1 / call.size) * (1 - row_share);
      values[at] = (row_share + (1 - row_share) * last) / doubt;
    }
    return values;
  }

  double speedup_ = 1;  // That drafts have lately been expected to give.
};

}  // namespace kvfork
