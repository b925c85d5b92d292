// A mixture of experts. Rows are sorted by expert, so a step reads each one's weights once.
#pragma once

#include "layers/activation.h"
#include "layers/routing.h"
#include "layers/workspace.h"

namespace kvfork {

class Experts {
 public:
  Experts(Weights& weights, const ExpertsSpec& spec, int hidden)
      : spec_(spec),
        router_norm_(weights, spec.router_norm, hidden),
        norm_(weights, spec.norm, hidden),
        router_(weights.linear(spec.router, spec.count, hidden)),
        gate_up_(weights.stacked(gate_and_up(spec.gate, spec.up), hidden, spec.count)),
        down_(weights.stacked({{spec.down}}, spec.up.outputs, spec.count)),
        routing_(weights, spec),
        post_norm_(Norm::of(weights, spec.post_norm, hidden)) {
    require(spec.down.outputs == hidden, "a matrix does not fit its layer");
  }

  void add_to(Workspace& work, const Matrix& to) const {
    const int chosen = spec_.chosen, hidden = work.hidden;
    std::vector<Choice> choices(size_t(work.rows()) * chosen);
    const int places = int(choices.size());
    work.normalise(router_norm_);
    work.project(router_);
    work.threads.each_row(work.rows(), [&](int row, int thread) {
      float* scratch = work.scratch(thread, routing_.room());
      routing_.choose(work.projected[row], scratch, &choices[row * chosen]);
    });
    for (int i = 0; work.routes && i < places; i++) work.routes->push_back(choices[i].expert);
    const std::vector<int> starts = sort(choices);
    for (int i = 0; i < spec_.count; i++) work.experts_used += starts[i] < starts[i + 1];

    work.normalise(norm_);
    work.sorted.reshape(places, hidden);
    work.each_row([&](int row) {
      for (int i = row * chosen; i < (row + 1) * chosen; i++)
        work.sorted.copy_row(choices[i].place, work.normed, row);
    });
    work.inner.reshape(places, spec_.up.outputs);
    run_each(work.threads, gate_up_, starts, work.sorted,
             ActivateSink{spec_.activation, work.inner});
    work.projected.reshape(places, hidden);
    run_each(work.threads, down_, starts, work.inner, StoreSink{work.projected});

    // A row sums its experts from the likeliest down, whichever thread computed them.
    work.branch.reshape(work.rows(), hidden);
    work.each_row([&](int row) {
      float* sum = work.branch[row];
      std::fill_n(sum, round_up(hidden, kLanes), 0.0f);
      for (int i = row * chosen; i < (row + 1) * chosen; i++)
        work.add_row(work.projected[choices[i].place], {}, sum, choices[i].weight);
      work.add_row(sum, post_norm_, to[row]);
    });
  }

 private:
  // Gives each choice its place, and returns where each expert's places start, and the last's end.
  std::vector<int> sort(std::vector<Choice>& choices) const {
    std::vector<int> starts(spec_.count + 1);
    for (Choice& choice : choices) choice.place = starts[choice.expert + 1]++;
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (Choice& choice : choices) choice.place += starts[choice.expert];
    return starts;
  }

  ExpertsSpec spec_;
  Norm router_norm_, norm_;
  const Linear& router_;
  std::vector<Linear*> gate_up_, down_;
  Routing routing_;
  std::optional<Norm> post_norm_;
};

}  // namespace kvfork
