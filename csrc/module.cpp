// The Python module of one instruction set. It takes buffers, and releases the GIL to work.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "decoder.h"
#include "paged.h"
#include "sampler.h"

namespace nb = nanobind;
using namespace kvfork;

namespace {

template <class T, ptrdiff_t... kShape>
using Array = nb::ndarray<T, nb::shape<kShape...>, nb::c_contig, nb::device::cpu>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

template <class A>
int length(const A& array, int axis = 0) {
  require(array.shape(axis) < 1u << 30, "an array is too long");
  return int(array.shape(axis));
}

template <class F>
void bind_cache(nb::module_ m) {
  nb::class_<Cache<F>>(m, "Cache")
      .def(nb::init<int, int, int, int, int>())
      .def("release", &Cache<F>::release)
      .def(
          "copy",
          [](Cache<F>& cache, Threads& threads, const Array<const int32_t, -1, 2>& pairs) {
            cache.copy(threads, pairs.data(), length(pairs));
          },
          Unlocked());

  using Heads = Array<const float, -1, -1, -1>;
  nb::class_<PagedAttention<F>>(m, "PagedAttention")
      .def(nb::init<Threads&, Cache<F>&, int, const Batch&>(), nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 3>(), nb::keep_alive<1, 5>())
      .def("keys_read", &PagedAttention<F>::keys_read)
      .def("tasks", &PagedAttention<F>::tasks)
      .def(
          "attend",
          [](PagedAttention<F>& self, int layer, const Heads& q, const Heads& k, const Heads& v,
             float scale, float softcap, int window, const Array<float, -1, -1, -1>& out) {
            const auto check = [&](const auto& array, int heads) {
              require(length(array) == self.rows() && length(array, 1) == heads &&
                          length(array, 2) == self.cache().head_size,
                      "an array does not have the shape of the batch and the cache");
            };
            check(q, self.heads());
            check(out, self.heads());
            check(k, self.cache().kv_heads);
            check(v, self.cache().kv_heads);
            self.attend(layer, q.data(), k.data(), v.data(), {scale, softcap}, window, out.data());
          },
          Unlocked());
}

template <class F>
void bind_decoder(nb::module_ m) {
  using Vector = Array<const float, -1>;
  nb::class_<Weights<F>>(m, "Weights")
      .def("__init__",
           [](Weights<F>* self, int layers, int hidden, int intermediate, int heads, int kv_heads,
              int head_size, int vocab, bool tied) {
             new (self) Weights<F>(
                 {layers, hidden, intermediate, heads, kv_heads, head_size, vocab, tied});
           })
      .def(
          "set_matrix",
          [](Weights<F>& self, Threads& threads, const std::string& name, int layer, int first,
             const Array<const typename F::Stored, -1, -1>& rows) {
            self.set_matrix(threads, name, layer, first, rows.data(), length(rows),
                            length(rows, 1));
          },
          Unlocked())
      .def("set_bias", [](Weights<F>& self, const std::string& name, int layer,
                          const Vector& v) { self.set_bias(name, layer, v.data(), length(v)); })
      .def("set_norm", [](Weights<F>& self, const std::string& name, int layer, const Vector& v) {
        self.set_norm(name, layer, v.data(), length(v));
      });

  nb::class_<Decoder<F>>(m, "Decoder")
      .def(
          "__init__",
          [](Decoder<F>* self, Threads& threads, const Weights<F>& weights, Cache<F>& cache,
             float epsilon, std::vector<float> frequencies, float rotary_scale,
             std::vector<int> windows) {
            new (self)
                Decoder<F>(threads, weights, cache, {epsilon, frequencies, rotary_scale, windows});
          },
          nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>())
      .def(
          "forward",
          [](Decoder<F>& self, const Batch& batch, const Array<const int32_t, -1>& ids) {
            self.forward(batch, ids.data(), length(ids));
          },
          Unlocked())
      .def(
          "logits",
          [](Decoder<F>& self, int first, const Array<float, -1, -1>& out) {
            require(length(out, 1) == self.vocab(), "the logits do not match the vocabulary");
            self.logits(first, length(out), out.data());
          },
          Unlocked());
}

template <class F>
void bind_format(nb::module_ m, const char* name) {
  nb::module_ format = m.def_submodule(name);
  bind_cache<F>(format);
  bind_decoder<F>(format);
}

using Ids = Array<const int32_t, -1>;
using EditArrays = std::tuple<Ids, Array<const float, 3, -1>, Ids, float>;
using DrawFields = std::tuple<int, double, float, int, float, float, int, bool, std::optional<int>,
                              std::optional<EditArrays>>;

Draw read_draw(const DrawFields& fields) {
  const auto& [row, uniform, temperature, top_k, top_p, min_p, top, raw, token, edits] = fields;
  Draw draw{row, uniform, temperature, top_k, top_p, min_p, top, raw, token, {}};
  if (edits) {
    const auto& [tokens, values, repeated, penalty] = *edits;
    draw.repeated = repeated.data();
    draw.repeats = length(repeated);
    draw.penalty = penalty;
    require(length(tokens) == length(values, 1), "edits need three values for each token");
    for (int i = 0; i < length(tokens); i++)
      draw.edits.push_back({tokens(i), values(0, i), values(1, i), values(2, i)});
  }
  return draw;
}

nb::list pick(Samplers& samplers, const Array<const float, -1, -1>& logits,
              const std::vector<DrawFields>& fields) {
  std::vector<Draw> draws;
  for (const DrawFields& one : fields) draws.push_back(read_draw(one));
  std::vector<Pick> picks;
  {
    nb::gil_scoped_release unlocked;
    picks = samplers.pick(logits.data(), length(logits), length(logits, 1), draws);
  }
  nb::list result;
  for (const Pick& one : picks) result.append(nb::make_tuple(one.token, one.logprob, one.top));
  return result;
}

}  // namespace

#define KVFORK_MODULE(name) NB_MODULE(name, m)
KVFORK_MODULE(KVFORK_NAME) {
  nb::set_leak_warnings(false);  // An engine may outlive the interpreter's clean-up.
  nb::class_<Threads>(m, "Threads").def(nb::init<int>());
  nb::class_<Batch>(m, "Batch")
      .def("__init__", [](Batch* self, const Array<const int32_t, -1, 3>& chunks,
                          const Array<const int32_t, -1>& tables, int num_blocks, int block_size) {
        new (self) Batch(chunks.data(), length(chunks), tables.data(), length(tables), num_blocks,
                         block_size);
      });
  nb::class_<Samplers>(m, "Samplers")
      .def(nb::init<Threads&, int>(), nb::keep_alive<1, 2>())
      .def("pick", &pick);
  bind_format<Float32>(m, "float32");
  bind_format<Float16>(m, "float16");
  bind_format<BFloat16>(m, "bfloat16");
}
