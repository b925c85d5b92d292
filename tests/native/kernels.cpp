// The kernels against naive arithmetic, without Python: for sanitizers and other processors.
#include <cstdio>
#include <cstdlib>
#include <random>

#include "attention/standalone.h"
#include "decoder.h"
#include "sampler.h"

using namespace kvfork;
using Floats = std::vector<float>;

#define CHECK(condition) \
  ((condition) ? void() : (std::printf("line %d: %s\n", __LINE__, #condition), std::exit(1)))

std::mt19937 rng(0);
Threads threads(3);

// Multiples of 1/64 in [-1, 1], which every format holds exactly.
Floats random_values(size_t count) {
  Floats values(count);
  for (float& value : values) value = (int(rng() % 129) - 64) / 64.0f;
  return values;
}

std::vector<uint8_t> stored(Format format, Floats values) {
  values.resize(round_up(int(values.size()), kLanes));
  std::vector<uint8_t> bytes(values.size() * stored_bytes(format));
  with_format(format, [&](auto f) {
    auto* to = reinterpret_cast<typename decltype(f)::Stored*>(bytes.data());
    for (size_t i = 0; i < values.size(); i += kLanes) f.narrow(to + i, load(&values[i]));
  });
  return bytes;
}

#include "integers.h"

#ifndef ONLY_INTEGERS
void test_vector_layer() {
  for (float x = -40; x <= 40; x += 0.01f) {
    const double power = std::exp2(-std::abs(double(x)));
    CHECK(std::abs(exp2(splat(-std::abs(x)))[0] - power) <= 4e-7 * power);
    Vec rough[] = {splat(-std::abs(x))};
    exp2_each<true>(rough);
    CHECK(std::abs(rough[0][0] - power) <= 1e-4 * power);
    CHECK(std::abs(silu(splat(x))[0] - x / (1 + std::exp(-double(x)))) <= 1e-6 * (1 + std::abs(x)));
    const double inner = std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x);
    CHECK(std::abs(gelu(splat(x))[0] - x * (1 + std::tanh(inner)) / 2) <= 1e-6 * (1 + std::abs(x)));
    CHECK(std::abs(tanh(splat(x))[0] - std::tanh(double(x))) <= 1e-6);
  }
  CHECK(exp2(splat(-INFINITY))[0] == 0 && exp2(splat(0))[0] == 1);
  for (uint16_t bits = 0; bits < 0x7c00; bits++) {
    const float low = from_float16(Halves{} + bits)[0];
    CHECK(low == std::ldexp(bits < 1024 ? bits : 1024 + bits % 1024, std::max(1, bits >> 10) - 25));
    CHECK(to_float16(splat(-low))[0] == (bits | 0x8000));
    const float high = bits == 0x7bff ? 65536 : from_float16(Halves{} + uint16_t(bits + 1))[0];
    CHECK(to_float16(splat((low + high) / 2))[0] == bits + bits % 2);  // Ties go to even.
  }
  CHECK(to_bfloat16(splat(1 + 0x1p-8f))[0] == 0x3f80 &&
        to_bfloat16(splat(1 + 0x3p-8f))[0] == 0x3f82);
}

// Expert i has `rows[i]` rows.
void test_linears(Format format, int outputs, int inputs, const std::vector<int>& rows) {
  std::vector<int> starts(rows.size() + 1);
  std::partial_sum(rows.begin(), rows.end(), starts.begin() + 1);
  const Floats x = random_values(starts.back() * inputs);
  Weights weights(format);
  const bool words = with_format(format, [](auto f) { return kBetterAsWords<decltype(f)>; });
  Operands operands(weights.operands());
  operands.reshape(starts.back(), inputs);
  for (int r = 0; r < starts.back(); r++)
    for (int k = 0; k < inputs; k += kLanes)
      operands.set(r, k, load_up_to(&x[r * inputs + k], inputs - k), inputs - k);

  const auto linears = weights.stacked({{{0, {}, outputs}}}, inputs, int(rows.size()));
  std::vector<Floats> matrices;
  for (int i = 0; i < int(rows.size()); i++) {
    const Floats& matrix = matrices.emplace_back(random_values(outputs * inputs));
    weights.set_matrix(threads, 0, i, 0, stored(format, matrix).data(), outputs,
                       inputs * stored_bytes(format));
    Floats unpacked(inputs);
    linears[i]->unpack(outputs - 1, unpacked.data());
    for (int k = 0; k < inputs; k++)
      CHECK(std::abs(unpacked[k] - matrix.end()[k - inputs]) <= words * 2e-4);
  }

  Matrix results;  // Zeros at first, so a strip that comes twice shows too.
  results.reshape(starts.back(), outputs);
  run_each(threads, linears, starts, operands, AddSink{results});
  for (size_t i = 0; i < rows.size(); i++)
    for (int r = starts[i]; r < starts[i + 1]; r++)
      for (int o = 0; o < outputs; o++) {
        double sum = 0;  // Exact in float32 too, for these values.
        for (int k = 0; k < inputs; k++) sum += x[r * inputs + k] * matrices[i][o * inputs + k];
        CHECK(std::abs(results[r][o] - sum) <= words * 1e-2);
      }
}

// A cache full of NaN, for sequences that share the full blocks of a prompt.
struct Family {
  static constexpr int kStates = 4;
  struct Piece {
    int member, start, count, before = 0, after = 0;
  };

  Family(Format format, int prompt, int block_size, int window,
         std::vector<std::optional<LayerCache>> layers, bool quantised = false)
      : prompt(prompt), window(window), cache(lay_out(format, quantised, block_size, layers)) {
    for (int i = 0; i < int(layers.size()); i++)
      if (layers[i] && !layers[i]->offset)
        std::memset(cache.addresses(i).first, 0xff,
                    cache.addresses(i).stride * addresses(layers[i]->kind, block_size));
  }

  static int addresses(Kind kind, int size) { return kind == kState ? kStates : 640 / size + 4; }

  static Layout lay_out(Format format, bool quantised, int size,
                        std::vector<std::optional<LayerCache>>& layers) {
    Layout layout{format, quantised, size, 0};
    for (auto& layer : layers) {
      if (!layer) continue;
      size_t& stride = layout.regions[layer->kind].stride;
      layer->offset = stride;
      const int head =
          quantised ? 2 * layer->width() + 4 : 2 * layer->width() * stored_bytes(format);
      stride += layer->kv_heads * size * head + layer->state_values * sizeof(float);
    }
    for (Kind kind : {kFull, kWindow, kState}) {
      Region& region = layout.regions[kind];
      region = {layout.size, region.stride, addresses(kind, size)};
      layout.size += region.stride * region.capacity;
    }
    layout.layers = layers;
    return layout;
  }

  // A long chunk is two segments. Blocks before a chunk's window get an address that nobody writes.
  Batch batch(const std::vector<Piece>& pieces) const {
    const int size = cache.block_size;
    BatchArrays arrays;
    for (const auto& [member, start, count, before, after] : pieces) {
      arrays.chunks.insert(arrays.chunks.end(), {start, count, 1});
      const int rest = count / 3;
      arrays.segments.insert(arrays.segments.end(), {count - rest, before, after});
      if (rest) arrays.segments.insert(arrays.segments.end(), {rest, after, after});
    }
    // Each block is a run of its own, so that lookups have to search.
    for (int b = 0; b < 640 / size; b++)
      for (int member : {-1, 0, 1, 2, 3}) {
        int holders = 0;
        bool seen = false;
        for (size_t i = 0; i < pieces.size(); i++) {
          const Piece& piece = pieces[i];
          if (b * size >= piece.start + piece.count) continue;
          if (member != (b < prompt / size ? -1 : piece.member)) continue;
          arrays.holders.push_back(int(i));
          holders++;
          seen |= !window || (b + 1) * size > piece.start + 1 - window;
        }
        if (!holders) continue;
        const int block = 1 + b + std::max(0, member) * ceil_div(64, size);
        arrays.runs.insert(arrays.runs.end(), {b, 1, holders});
        arrays.addresses[kFull].push_back(block);
        arrays.addresses[kWindow].push_back(seen ? block : 0);
      }
    return Batch(cache, arrays);
  }

  int prompt, window;
  Cache cache;
};

void test_attention(Format format, int size, int block_size, int window, float softcap,
                    bool quantised = false) {
  constexpr int kHeads = 3, kPrompt = 288;
  const Family family(format, kPrompt, block_size, window, {LayerCache{kWindow, 0, 1, size, 0}},
                      quantised);
  const Batch batch = family.batch({{0, 0, kPrompt + 5}, {1, kPrompt, 1}, {2, kPrompt, 20}});
  const int rows = int(batch.rows.size());
  const Floats q = random_values(rows * kHeads * size), k = random_values(rows * size),
               v = random_values(rows * size);
  Floats out(q.size());
  const float sinks[kHeads] = {-1, 0, 4};
  StandaloneAttention(threads, batch)
      .attend(0, kHeads, q.data(), k.data(), v.data(), {0.5f, softcap, window ? sinks : nullptr},
              window, out.data());

  const bool words = family.cache.with_tokens([](auto t) { return kIntegerTokens<decltype(t)>; });
  const double tolerance = quantised                             ? 5e-2
                           : Operands(format).value_bytes() == 2 ? 1e-2
                           : words                               ? 2e-3
                                                                 : 1e-5;
  for (int query = 0; query < rows * kHeads; query += 5) {
    const int row = query / kHeads, position = batch.rows[row].position;
    std::vector<double> expected(size);
    double sum = window ? std::exp(sinks[query % kHeads]) : 0;
    for (int at = window ? std::max(0, position + 1 - window) : 0; at <= position; at++) {
      const int key = at < kPrompt ? at : row - (position - at);
      double score = 0;
      for (int d = 0; d < size; d++) score += 0.5 * q[query * size + d] * k[key * size + d];
      const double weight = std::exp(softcap ? softcap * std::tanh(score / softcap) : score);
      sum += weight;
      for (int d = 0; d < size; d++) expected[d] += weight * v[key * size + d];
    }
    for (int d = 0; d < size; d++)
      CHECK(std::abs(out[query * size + d] - expected[d] / sum) < tolerance);
  }
}

void test_delta_state(int keys, int columns) {
  constexpr int kTokens = 6;
  const int room = round_up(columns, kBandColumns);
  Floats q = random_values(kTokens * keys), k = random_values(kTokens * keys);
  for (float& value : k) value /= std::sqrt(keys);
  const Floats values = random_values(kTokens * room);
  Floats results = values, first(keys * columns, NAN), second = first, spare(keys * kBandColumns);
  DeltaToken tokens[kTokens];
  for (int t = 0; t < kTokens; t++) {
    const float *query = &q[t * keys], *key = &k[t * keys];
    tokens[t] = {query, key, dot(query, key, keys), 0.9f - t * 0.1f, 0.7f, &results[t * room]};
  }
  advance_state(tokens, 2, keys, columns, nullptr, first.data(), spare.data());
  const Floats parent = first;
  advance_state(tokens + 2, 3, keys, columns, first.data(), second.data(), spare.data());
  advance_state(tokens + 5, 1, keys, columns, second.data(), second.data(), spare.data());
  CHECK(first == parent);

  for (int column = 0; column < columns; column++) {
    std::vector<double> state(keys);
    for (int t = 0; t < kTokens; t++) {
      double change = values[t * room + column], result = 0;
      for (int i = 0; i < keys; i++) change -= tokens[t].key[i] * (state[i] *= tokens[t].decay);
      for (int i = 0; i < keys; i++)
        result += tokens[t].query[i] * (state[i] += tokens[t].key[i] * change * tokens[t].beta);
      CHECK(std::abs(results[t * room + column] - result) < 1e-5);
    }
  }
}

// A model with one of everything, in odd sizes.
struct Model {
  static constexpr int kHidden = 37, kSize = 20, kVocab = 45, kWindowKeys = 100, kInput = 5;
  struct Tensor {
    int experts, rows, columns;  // A vector has no experts.
  };
  std::vector<Tensor> tensors;

  WeightId add(Tensor tensor) { return tensors.push_back(tensor), int(tensors.size()) - 1; }
  WeightId vector(int size) { return add({0, 1, size}); }
  NormSpec norm(int size = kHidden) { return {vector(size), size, 1e-5f, 1}; }
  LinearSpec linear(int outputs, int inputs = kHidden, int experts = 1) {
    return {add({experts, outputs, inputs}), vector(experts * outputs), outputs};
  }

  LinearSpec table(int outputs, int inputs) { return {add({1, outputs, inputs}), {}, outputs}; }

  AttentionSpec attention(std::optional<int> window, std::optional<int> reads = {}) {
    AttentionSpec spec{2,
                       1,
                       kSize,
                       linear(4 * kSize),
                       {},
                       {},
                       linear(kHidden, 2 * kSize),
                       0.2,
                       RotarySpec{random_values(7), 1},
                       window,
                       5,
                       vector(2),
                       norm(kSize)};
    if (!reads) spec.key = linear(kSize), spec.value_norm = norm(kSize);
    spec.reads = reads, spec.gated = true, spec.query_growth = {0.1f, 50};
    return spec;
  }

  LayerSpec layer(MixerSpec mixer) {
    return {norm(),
            mixer,
            MlpSpec{norm(),
                    linear(50),
                    linear(50),
                    linear(kHidden, 50),
                    {Activation::kGelu},
                    {},
                    linear(1)},
            ExpertsSpec{5,
                        2,
                        norm(),
                        linear(5),
                        false,
                        norm(),
                        linear(19, kHidden, 5),
                        linear(19, kHidden, 5),
                        linear(kHidden, 19, 5),
                        {Activation::kClamped, 1.7f, 1},
                        vector(5),
                        norm()},
            norm(),
            norm(),
            LayerInputSpec{linear(kInput), linear(kHidden, kInput), {Activation::kSilu}, norm()},
            vector(1)};
  }

  const ModelSpec spec{
      table(kVocab, kHidden),
      {layer(attention(kWindowKeys)),
       layer(ShortConvSpec{
           linear(3 * kHidden), {vector(3 * kHidden), vector(kHidden), 3}, linear(kHidden)}),
       layer(attention({})),
       layer(DeltaRuleSpec{2,
                           4,
                           9,
                           35,
                           linear(176),
                           linear(140),
                           linear(4),
                           linear(4),
                           {vector(4 * 176), {}, 4},
                           vector(4),
                           vector(4),
                           norm(35),
                           linear(kHidden, 140)}),
       layer(attention(kWindowKeys, 0))},
      norm(),
      linear(kVocab),
      false,
      2,
      30,
      LayerInputsSpec{table(kVocab, 5 * kInput), 2, linear(5 * kInput), 0.5, norm(kInput), 0.7}};

  static std::vector<std::optional<LayerCache>> caches() {
    return {LayerCache{kWindow, 0, 1, kSize, 0},
            LayerCache{kState, 0, 0, 0, 2 * kHidden},
            LayerCache{kFull, 0, 1, kSize, 0},
            LayerCache{kState, 0, 0, 0, 3 * 176 + 9 * 140},
            {}};
  }

  void load(Weights& weights, Format format) const {
    rng.seed(1);
    for (WeightId id = 0; id < int(tensors.size()); id++) {
      const auto [experts, rows, columns] = tensors[id];
      if (!experts) weights.set_vector(id, random_values(columns).data(), columns);
      for (int i = 0; i < experts; i++)
        weights.set_matrix(threads, id, i, 0, stored(format, random_values(rows * columns)).data(),
                           rows, columns * stored_bytes(format));
    }
  }
};

// A prompt computed whole, and the same tokens in pieces beside a fork, give the same bits.
void test_decoder(Format format) {
  constexpr int kLength = 270;
  const Model model;
  const auto run = [&](int block_size, const std::vector<std::vector<Family::Piece>>& steps) {
    const Family family(format, 240, block_size, Model::kWindowKeys, Model::caches());
    Decoder decoder(threads, family.cache, model.spec, format);
    model.load(decoder.weights, format);
    for (const auto& pieces : steps) {
      const Batch batch = family.batch(pieces);
      std::vector<int32_t> tokens;
      for (const Row& row : batch.rows) tokens.push_back(row.position * 7 % Model::kVocab);
      decoder.forward(batch, tokens.data(), int(tokens.size()));
    }
    Floats logits(Model::kVocab);
    decoder.logits(0, 1, logits.data());
    return logits;
  };
  const Floats whole = run(16, {{{0, 0, kLength}}});
  CHECK(whole[0] != whole[1]);
  for (int block_size : {3, 16})
    CHECK(whole == run(block_size, {{{0, 0, 7}},
                                    {{0, 7, 233, 0, 1}},
                                    {{0, 240, 3, 1, 2}, {1, 240, 29, 1, 3}},
                                    {{1, 269, 1, 3, 3}, {0, 243, 1, 2, 0}}}));
}

// Each row gets its own adapter's product, on a layer that fuses matrices off the panels' edges.
void test_adapters(Format format, bool has_formats) {
  constexpr int kInputs = 37, kRows = 29, kOutputs[] = {21, 40}, kSlots[] = {1, 1, 0, 7, 1};
  Weights weights(format, has_formats);
  const Linear& linear =
      weights.fused({{{0, {}, kOutputs[0]}}, {{1, {}, kOutputs[1]}, kOutputs[0]}}, kInputs);
  const auto rank_of = [](int slot, int part) { return slot == 1 ? 3 + 32 * part : 16 * part; };
  std::map<std::pair<int, int>, std::pair<Floats, Floats>> factors;
  for (int slot : {1, 7}) {
    std::vector<std::pair<WeightId, LoraFactors>> adapter;
    for (int part : {0, 1})
      if (const int rank = rank_of(slot, part)) {
        const auto& [a, b] = factors[{slot, part}] = {random_values(rank * kInputs),
                                                      random_values(kOutputs[part] * rank)};
        adapter.push_back({part, {a.data(), b.data(), rank, kInputs, kOutputs[part], 0.5}});
      }
    weights.adapters().set(threads, slot, adapter);
  }
  const Floats values = random_values(kRows * kInputs + kLanes);
  const auto slot_of = [&](int row) { return kSlots[std::min(row / 3, 4)]; };
  const auto run = [&](int first, int rows) {
    Operands x(weights.operands());
    Matrix out;
    x.reshape(rows, kInputs), out.reshape(rows, linear.outputs);
    for (int row = 0; row < rows; row++)
      for (int i = 0; i < kInputs; i += kLanes)
        x.set(row, i, load(&values[(first + row) * kInputs + i]), kInputs - i);
    weights.adapters().rows.assign(rows, [&](int row) { return slot_of(first + row); });
    linear.run(threads, x, 0, rows, StoreSink{out});
    return out;
  };
  const Matrix all = run(0, kRows);
  for (int row = 0; row < kRows; row++) {
    CHECK(std::equal(all[row], all[row] + linear.outputs, run(row, 1)[0]));
    for (int output = 0; output < linear.outputs; output++) {
      const int part = output >= kOutputs[0], slot = slot_of(row);
      const auto& [a, b] = factors[{slot, part}];
      const int rank = int(a.size()) / kInputs;
      double sum = 0, squares = 0;
      for (int r = 0; r < rank; r++)
        for (int i = 0; i < kInputs; i++) {
          const double term = 0.5 * b[(output - part * kOutputs[0]) * rank + r] *
                              a[r * kInputs + i] * values[row * kInputs + i];
          sum += term, squares += term * term;
        }
      const double tolerance = format == Format::kFloat32 ? 1e-5 : 3e-2;
      CHECK(std::abs(all[row][output] - sum) <= tolerance * std::sqrt(squares));
    }
  }
}

void test_sampler() {
  constexpr int kVocab = 1003, kDraws = 500;
  Floats logits(kVocab, -9);
  for (int i : {1, 2, 3, 4}) logits[250 * i] = std::log(float(i)) + 9;
  // Token 250 has been sampled once, which costs it 1, and the last token is not allowed.
  std::vector<int32_t> sampled(round_up(kVocab, 32));
  std::vector<uint32_t> allowed(sampled.size() / 32, ~0u);
  const Floats bias(sampled.size());
  sampled[250] = 1, allowed.back() = 0x3ff;
  std::vector<SamplingMetadata> all;
  for (int i = 0; i < kDraws; i++) {
    auto& one =
        all.emplace_back(SamplingMetadata{0, (i + 0.5) / kDraws, 1, i % 2 * 10, 0.8f, 0, 2});
    one.presence_penalty = 1;
    one.bias = bias.data(), one.counts = sampled.data(), one.allowed = allowed.data();
  }
  std::map<int, int> counts;
  for (const SampledToken& one : Samplers(threads, kVocab).sample(logits.data(), 1, kVocab, all)) {
    counts[one.token]++;
    CHECK(std::abs(one.logprob - std::log(one.token / 250 / 9.0)) < 1e-5);
    CHECK(one.top.size() == 2 && one.top[0].first == 1000 && one.top[1].first == 750);
  }
  CHECK((counts == std::map<int, int>{{500, 111}, {750, 167}, {1000, 222}}));
}

void test_format(Format format) {
  test_linears(format, 70, 33, {1, 0, 3, 5, 7, 9, 19, 131, 0});
  test_linears(format, 70, 700, {2, 4, 8});
  test_linears(format, 600, 1400, {120});
  test_attention(format, 64, 16, 0, 0);
  test_attention(format, 40, 3, 70, 2);
  test_attention(format, 512, 32, 40, 0);
  test_decoder(format);
  for (bool has_formats : {false, true}) test_adapters(format, has_formats);
}
#endif

int main() {
#ifndef ONLY_INTEGERS
  test_vector_layer();
  for (Format format : {Format::kFloat32, Format::kFloat16, Format::kBFloat16}) test_format(format);
  test_attention(Format::kFloat32, 40, 3, 70, 2, true);
  test_attention(Format::kFloat32, 496, 16, 0, 0, true);
  for (int columns : {5, 64, 77}) test_delta_state(columns % 2 ? 9 : 32, columns);
  test_sampler();
#endif
  test_integers();
  std::printf("passed, with integer products of digest %08x\n", digest);
}
