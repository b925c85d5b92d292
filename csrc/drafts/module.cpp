// The Python module of the drafter. It holds the GIL, and reads samples' lists of tokens itself, so
// that a step is one call however many samples it has.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "drafts/proposer.h"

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

template <class T>
nb::object to_numpy(const std::vector<T>& values) {
  return nb::ndarray<nb::numpy, const T>(values.data(), {values.size()}).cast(nb::rv_policy::copy);
}

// None if there is no draft. Or else, of all drafts' tokens: the number of each one's proposer, the
// token and its chance; and then how many tokens each proposer's sample may yet draw.
nb::object propose(const nb::list& all, const nb::dict& forced, int depth, float least) {
  std::vector<ListProposer*> proposers;
  for (nb::handle one : all) proposers.push_back(&nb::cast<ListProposer&>(one));
  for (ListProposer* one : proposers) one->catch_up();
  std::vector<std::vector<Token>> sure(proposers.size());
  for (auto [at, tokens] : forced)
    sure.at(nb::cast<size_t>(at)) = nb::cast<std::vector<Token>>(tokens);
  Proposals out;
  std::vector<int64_t> owners;
  std::vector<float> remaining;
  for (size_t at = 0; at < proposers.size(); at++) {
    proposers[at]->propose(sure[at], depth, least, out);
    owners.resize(out.tokens.size(), at);
    remaining.push_back(proposers[at]->remaining());
  }
  if (owners.empty()) return nb::none();
  return nb::make_tuple(to_numpy(owners), out.tokens, to_numpy(out.chances), to_numpy(remaining));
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
  m.def("propose", &propose);
}
