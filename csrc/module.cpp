// The Python module of one instruction set. It takes buffers, and releases the GIL to work.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "attention/records.h"
#include "attention/standalone.h"
#include "decoder.h"
#include "fields.h"
#include "sampler.h"

using namespace kvfork;
using namespace nb::literals;

namespace {

template <class T, ptrdiff_t... kShape>
using Array = nb::ndarray<T, nb::shape<kShape...>, nb::c_contig, nb::device::cpu>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

template <class A>
int length(const A& array, int axis = 0) {
  require(array.shape(axis) < 1u << 30, "an array is too long");
  return int(array.shape(axis));
}

using Ids = Array<const int32_t, -1>;
using Triples = Array<const int32_t, -1, 3>;

template <class A>
std::vector<int32_t> to_vector(const A& array) {
  return {array.data(), array.data() + array.size()};
}

template <class A>
Records::Places places_of(const Records& all, const Ids& addresses, const Ids& offsets,
                          const A& some) {
  require(length(offsets) == length(addresses) && length(some) == length(addresses) &&
              some.shape(1) == all.bytes(),
          "the records do not match the addresses and the cache");
  return {addresses.data(), offsets.data(), length(addresses)};
}

void bind_cache(nb::module_ m) {
  nb::class_<Cache>(m, "Cache")
      .def("__init__",
           [](Cache* self, const nb::dict& layout) {
             new (self) Cache(from_fields<Layout>(layout));
           })
      .def("release", &Cache::release)
      .def(
          "copy",
          [](Cache& cache, Threads& threads, const Triples& copies) {
            cache.copy(threads, copies.data(), length(copies));
          },
          Unlocked());

  nb::class_<Records>(m, "Records")
      .def(nb::init<const Cache&, int>(), nb::keep_alive<1, 2>())
      .def_prop_ro("bytes", &Records::bytes)
      .def(
          "read",
          [](const Records& self, Threads& threads, const Ids& addresses, const Ids& offsets,
             const Array<uint8_t, -1, -1>& out) {
            self.read(threads, places_of(self, addresses, offsets, out),
                      reinterpret_cast<char*>(out.data()));
          },
          Unlocked())
      .def(
          "write",
          [](const Records& self, Threads& threads, const Ids& addresses, const Ids& offsets,
             const Array<const uint8_t, -1, -1>& records) {
            self.write(threads, places_of(self, addresses, offsets, records),
                       reinterpret_cast<const char*>(records.data()));
          },
          Unlocked());

  nb::class_<Batch>(m, "Batch")
      .def(
          "__init__",
          [](Batch* self, const Cache& cache, const Triples& chunks, const Triples& runs,
             const Ids& holders, const Ids& full_addresses, const Ids& window_addresses,
             const Triples& segments, const Ids& adapters) {
            new (self) Batch(cache, {to_vector(chunks),
                                     to_vector(runs),
                                     to_vector(holders),
                                     {to_vector(full_addresses), to_vector(window_addresses)},
                                     to_vector(segments),
                                     to_vector(adapters)});
          },
          "cache"_a, "chunks"_a, "runs"_a, "holders"_a, "full_addresses"_a, "window_addresses"_a,
          "segments"_a, "adapters"_a, nb::keep_alive<1, 2>());
}

void bind_attention(nb::module_ m) {
  using Heads = Array<const float, -1, -1, -1>;
  nb::class_<StandaloneAttention>(m, "Attention")
      .def(nb::init<Threads&, const Batch&>(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("keys_read", &StandaloneAttention::keys_read, "layer"_a, "heads"_a, "window"_a = 0)
      .def("tasks", &StandaloneAttention::tasks, "layer"_a, "heads"_a, "window"_a = 0)
      .def(
          "attend",
          [](StandaloneAttention& self, int layer, const Heads& q, const Heads& k, const Heads& v,
             const Array<float, -1, -1, -1>& out, float scale, float softcap, int window) {
            const LayerCache& cache = self.batch.cache.layer(layer);
            const int heads = length(q, 1);
            const auto check = [&](const auto& array, int its_heads) {
              require(array.shape(0) == self.batch.rows.size() && length(array, 1) == its_heads &&
                          length(array, 2) == cache.head_size,
                      "an array does not have the shape of the batch and the cache");
            };
            check(q, heads);
            check(out, heads);
            check(k, cache.kv_heads);
            check(v, cache.kv_heads);
            self.attend(layer, heads, q.data(), k.data(), v.data(), {scale, softcap}, window,
                        out.data());
          },
          "layer"_a, "q"_a, "k"_a, "v"_a, "out"_a, "scale"_a, "softcap"_a, "window"_a, Unlocked());
}

using Floats = Array<const float, -1, -1>;

// For each matrix: its number, A, B and the scale.
void set_adapter(Decoder& decoder, Threads& threads, int slot,
                 const std::vector<std::tuple<WeightId, Floats, Floats, float>>& matrices) {
  std::vector<std::pair<WeightId, LoraFactors>> adapter;
  for (const auto& [id, a, b, scale] : matrices) {
    require(length(a) == length(b, 1), "an adapter's factors differ in rank");
    adapter.push_back({id, {a.data(), b.data(), length(a), length(a, 1), length(b), scale}});
  }
  nb::gil_scoped_release unlocked;
  decoder.weights.adapters().set(threads, slot, adapter);
}

void bind_decoder(nb::module_ m) {
  nb::class_<Decoder>(m, "Decoder")
      .def(
          "__init__",
          [](Decoder* self, Threads& threads, const Cache& cache, const nb::dict& spec,
             const std::string& dtype) {
            new (self) Decoder(threads, cache, from_fields<ModelSpec>(spec), format_of(dtype));
          },
          nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def(
          "set_matrix",
          [](Decoder& self, Threads& threads, WeightId weight, int expert, int first,
             const Array<const uint8_t, -1, -1>& rows) {
            self.weights.set_matrix(threads, weight, expert, first, rows.data(), length(rows),
                                    rows.shape(1));
          },
          "threads"_a, "weight"_a, "expert"_a, "first"_a, "rows"_a, Unlocked())
      .def("set_grid",
           [](Decoder& self, const std::string& format, const Array<const uint8_t, -1, -1>& sizes) {
             self.weights.set_grid(format, sizes.data(), sizes.size());
           })
      .def("set_adapter", &set_adapter)
      .def("release", [](Decoder& self) { self.weights.release(); })
      .def("routes",
           [](const Decoder& self, const Array<int32_t, -1, -1, -1>& out) {
             require(self.routes() && self.routes()->size() == out.size(),
                     "the routes do not match the last batch");
             std::copy_n(self.routes()->data(), out.size(), out.data());
           })
      .def_prop_ro("experts_used", &Decoder::experts_used)
      .def("set_vector",
           [](Decoder& self, WeightId weight, const Array<const float, -1>& values) {
             self.weights.set_vector(weight, values.data(), length(values));
           })
      .def(
          "forward",
          [](Decoder& self, const Batch& batch, const Ids& ids, bool routed) {
            self.forward(batch, ids.data(), length(ids), routed);
          },
          Unlocked())
      .def(
          "logits",
          [](Decoder& self, int first, const Array<float, -1, -1>& out) {
            require(length(out, 1) == self.vocab(), "the logits do not match the vocabulary");
            self.logits(first, length(out), out.data());
          },
          Unlocked())
      .def("hidden", [](const Decoder& self, int first, const Array<float, -1, -1>& out) {
        require(length(out, 1) == self.hidden_size(), "the states do not match the hidden size");
        self.hidden(first, length(out), out.data());
      });
}

// Row 0 of such a table stands for none.
template <class T>
const T* row_of(const Array<const T, -1, -1>& table, double row, int width) {
  if (!row) return nullptr;
  require(row > 0 && row < length(table) && length(table, 1) >= width,
          "a bias, a mask or a slot is outside its table");
  return table.data() + size_t(row) * table.shape(1);
}

// `records` has a row for each token to sample, and `columns` names its fields. `out` is laid out
// as `Backend.sample` says, with `listed` likely tokens.
void sample(Samplers& samplers, const Array<const float, -1, -1>& logits,
            const Array<const double, -1, -1>& records, const nb::dict& columns,
            const Array<const float, -1, -1>& biases, const Array<const int32_t, -1, -1>& masks,
            const Array<const int32_t, -1, -1>& counts,
            const std::optional<Array<const float, -1, -1>>& processed,
            int listed, const Array<double, -1, -1, 2>& out) {
  const int vocab = length(logits, 1), words = ceil_div(vocab, 32), count = length(records);
  require(!processed || (length(*processed) == count && length(*processed, 1) == vocab),
          "the logits do not match the vocabulary");
  const bool measured = length(out, 1) == listed + 3;
  require(length(out) == count && listed >= 0 && (measured || length(out, 1) == listed + 1),
          "the results do not match the records");
  std::vector<SamplingMetadata> all(count);
  const auto read = [&](const char* name, auto member, auto convert) {
    const int column = nb::cast<int>(columns[name]);
    require(column >= 0 && column < length(records, 1), "a field is outside the records");
    for (int i = 0; i < count; i++) all[i].*member = convert(records(i, column));
  };
  const auto real = [](double x) { return x; };
  const auto whole = [](double x) { return std::abs(x) < 1 << 30 ? int(x) : -1; };
  const auto mask = [&](double x) { return (const uint32_t*)row_of(masks, x, words); };
  using M = SamplingMetadata;
  read("row", &M::row, whole);
  read("uniform", &M::uniform, real);
  read("temperature", &M::temperature, real);
  read("top_k", &M::top_k, whole);
  read("top_p", &M::top_p, real);
  read("min_p", &M::min_p, real);
  read("top_logprobs", &M::top_logprobs, whole);
  read("raw", &M::raw, whole);
  read("token", &M::token,
       [&](double x) { return x < 0 ? std::nullopt : std::optional(whole(x)); });
  read("min_p_first", &M::min_p_first, whole);
  read("measures", &M::measures, whole);
  read("repetition_penalty", &M::repetition_penalty, real);
  read("presence_penalty", &M::presence_penalty, real);
  read("frequency_penalty", &M::frequency_penalty, real);
  read("bias", &M::bias, [&](double x) { return row_of(biases, x, 32 * words); });
  read("counts", &M::counts, [&](double x) { return row_of(counts, x, 32 * words); });
  read("seen", &M::seen, mask);
  read("allowed", &M::allowed, mask);
  read("unbanned", &M::unbanned, mask);
  for (int i = 0; i < count && processed; i++) all[i].processed = &(*processed)(i, 0);

  nb::gil_scoped_release unlocked;
  const auto sampled = samplers.sample(logits.data(), length(logits), vocab, all);
  for (int i = 0; i < count; i++) {
    const auto& [token, logprob, top, sampling_logprob, entropy, confidence] = sampled[i];
    out(i, 0, 0) = token, out(i, 0, 1) = logprob;
    for (size_t k = 0; k < size_t(listed); k++) {
      out(i, k + 1, 0) = k < top.size() ? top[k].first : 0;
      out(i, k + 1, 1) = k < top.size() ? top[k].second : -INFINITY;
    }
    if (measured) {
      out(i, listed + 1, 0) = sampling_logprob, out(i, listed + 1, 1) = entropy;
      out(i, listed + 2, 0) = confidence, out(i, listed + 2, 1) = 0;
    }
  }
}

}  // namespace

#define KVFORK_MODULE(name) NB_MODULE(name, m)
KVFORK_MODULE(KVFORK_NAME) {
  nb::set_leak_warnings(false);  // An engine may outlive the interpreter's clean-up.
  nb::class_<Threads>(m, "Threads").def(nb::init<int>());
  nb::class_<Samplers>(m, "Samplers")
      .def(nb::init<Threads&, int>(), nb::keep_alive<1, 2>())
      .def("sample", &sample, "logits"_a, "records"_a, "columns"_a, "biases"_a, "masks"_a,
           "counts"_a, "processed"_a.none(), "listed"_a, "out"_a);
  bind_cache(m);
  bind_attention(m);
  bind_decoder(m);
}
