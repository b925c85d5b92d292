// The Python module of the drafter. It holds the GIL, and reads samples' lists of tokens itself, so
// that a step is one call however many samples it has.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <unordered_map>

#include "drafts/budget.h"

namespace nb = nanobind;
using namespace kvfork;
using namespace nb::literals;

namespace {

using Tokens = nb::ndarray<const Token, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// Its sample counts as ended once Python lets go of it.
class ListProposer : public Proposer {
 public:
  ListProposer(std::shared_ptr<Memory> memory, const nb::bytes& key, const Tokens& context,
               nb::list tokens, int most)
      : Proposer(std::move(memory), {key.c_str(), key.size()}, context.data(), context.size(),
                 int(tokens.size()), most),
        tokens_(std::move(tokens)) {}

  ~ListProposer() { catch_up(); }

  void catch_up() {
    for (Token token; size_t(drawn()) < tokens_.size() && nb::try_cast(tokens_[drawn()], token);)
      follow(token);
  }

 private:
  nb::list tokens_;
};

Proposals propose(const nb::list& all, const nb::dict& forced, int depth, float least) {
  std::vector<ListProposer*> proposers;
  for (nb::handle one : all) proposers.push_back(&nb::cast<ListProposer&>(one));
  for (ListProposer* one : proposers) one->catch_up();
  std::vector<std::vector<Token>> sure(proposers.size());
  for (auto [at, tokens] : forced)
    sure.at(nb::cast<size_t>(at)) = nb::cast<std::vector<Token>>(tokens);
  Proposals out;
  for (size_t at = 0; at < proposers.size(); at++) {
    proposers[at]->propose(sure[at], depth, least, out);
    out.owners.resize(out.tokens.size(), at);
    out.remaining.push_back(proposers[at]->remaining());
  }
  return out;
}

// Of each sequence that gets a draft: its number, the draft's length, and the draft. And then
// whether the step is waited for.
nb::tuple choose(Budget& budget, const Proposals& found, int rows, int spare,
                 const std::vector<int>& in_flight, const nb::list& callers) {
  nb::list drafts;
  if (found.tokens.empty()) return nb::make_tuple(drafts, false);
  std::unordered_map<PyObject*, int> numbers;
  std::vector<int> calls;
  for (nb::handle one : callers)
    calls.push_back(numbers.try_emplace(one.ptr(), numbers.size()).first->second);
  const Choice choice = budget.choose(found, rows, spare, in_flight, calls);
  for (size_t at = 0; at < found.owners.size(); at++) {
    const int owner = found.owners[at];
    if (at && found.owners[at - 1] == owner) continue;
    // The first token of a draft that begins at a placeholder is that placeholder.
    const int first = in_flight.empty() ? 0 : in_flight[owner], end = choice.counts[owner];
    if (first >= end) continue;
    const Token* tokens = &found.tokens[at];
    drafts.append(nb::make_tuple(owner, end - first, std::vector(tokens + first, tokens + end)));
  }
  return nb::make_tuple(drafts, choice.waits);
}

}  // namespace

NB_MODULE(drafter, m) {
  nb::set_leak_warnings(false);  // An engine may outlive the interpreter's clean-up.
  m.attr("CONTEXT") = kContext;
  nb::class_<Memory>(m, "Memory")
      .def(nb::init<size_t, size_t>())
      .def_prop_ro("size", &Memory::size);
  nb::class_<Corpus>(m, "Prediction", nb::is_weak_referenceable())
      .def("__init__", [](Corpus* self, const Tokens& tokens) {
        (new (self) Corpus)->add(Text::kPrediction, nullptr, 0, tokens.data(), tokens.size());
      });
  nb::class_<ListProposer>(m, "Proposer")
      .def(nb::init<std::shared_ptr<Memory>, const nb::bytes&, const Tokens&, nb::list, int>())
      .def_prop_ro("lacked_prompt", &ListProposer::lacked_prompt)
      .def("predict", &ListProposer::predict)
      .def(
          "learn",
          [](ListProposer& self, const Tokens& context, const Tokens& tokens, bool predicted) {
            self.corpus().add(predicted ? Text::kPrediction : Text::kPrompt, context.data(),
                              context.size(), tokens.data(), tokens.size());
          },
          "context"_a, "tokens"_a, "predicted"_a = false);
  nb::class_<Proposals>(m, "Proposals")
      .def(nb::init<std::vector<Token>, std::vector<int>, std::vector<float>, std::vector<float>>())
      .def_ro("tokens", &Proposals::tokens);
  nb::class_<StepCost>(m, "StepCost")
      .def(nb::init<double, double>())
      .def("of", &StepCost::of)
      .def("observe", &StepCost::observe)
      .def_prop_ro("toll", &StepCost::toll);
  nb::class_<Budget>(m, "Budget")
      .def(nb::init<const StepCost&>())
      .def_ro("cost", &Budget::cost)
      .def("least_chance", &Budget::least_chance)
      .def("choose", &choose);
  m.def("propose", &propose);
}
