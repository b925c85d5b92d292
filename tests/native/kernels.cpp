// The kernels against naive arithmetic, without Python: for sanitizers and other processors.
#include <cstdio>
#include <cstdlib>
#include <random>

#include "decoder.h"
#include "paged.h"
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

template <class T, class Narrow>
std::vector<T> converted(Floats values, Narrow narrow) {
  values.resize(round_up(int(values.size()), kLanes));
  std::vector<T> result(values.size());
  for (size_t i = 0; i < values.size(); i += kLanes) narrow(&result[i], load(&values[i]));
  return result;
}

template <class F>
auto stored(const Floats& values) {
  return converted<typename F::Stored>(values, [](auto* to, Vec v) { F::narrow(to, v); });
}

void test_vector_layer() {
  for (float x = -40; x <= 40; x += 0.01f) {
    const double power = std::exp2(-std::abs(double(x)));
    CHECK(std::abs(exp2(splat(-std::abs(x)))[0] - power) <= 4e-7 * power);
    Vec rough[] = {splat(-std::abs(x))};
    exp2_each<true>(rough);
    CHECK(std::abs(rough[0][0] - power) <= 1e-4 * power);
    CHECK(std::abs(silu(splat(x))[0] - x / (1 + std::exp(-double(x)))) <= 1e-6 * (1 + std::abs(x)));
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

template <class F>
void test_linear(int outputs, int inputs, int rows) {
  const Floats weights = random_values(outputs * inputs), x = random_values(rows * inputs);
  Buffer<typename F::Stored> memory(Linear<F>::packed_size(outputs, inputs));
  Linear<F> linear(memory.data(), outputs, inputs);
  const auto packed = stored<F>(weights);
  for (int o = 0; o < outputs; o++) linear.pack(o, &packed[o * inputs]);
  Floats unpacked(inputs);
  linear.unpack(outputs - 1, unpacked.data());
  CHECK(std::equal(unpacked.begin(), unpacked.end(), weights.end() - inputs));

  Matrix<typename F::Operand> a(inputs);
  a.reserve(rows);
  const auto operands =
      converted<typename F::Operand>(x, [](auto* to, Vec v) { store_operand(to, v); });
  for (int r = 0; r < rows; r++) std::copy_n(&operands[r * inputs], inputs, a[r]);
  std::atomic<int> seen{0};
  const auto target = [&](int row, int) { return &x[row * inputs]; };
  linear.run(threads, a[0], a.stride(), rows, target, [&](auto* row, int column, auto* values) {
    for (int o = column; o < std::min(outputs, column + Linear<F>::kStrip); o++, seen++) {
      double sum = 0;  // Exact in float32 too, for these values.
      for (int k = 0; k < inputs; k++) sum += row[k] * weights[o * inputs + k];
      CHECK(values[o - column] == sum);
    }
  });
  CHECK(seen == rows * outputs);
}

// Sequences that share the full blocks of a prompt, each with blocks of its own after them.
struct Family {
  int prompt, block_size;

  int num_blocks() const { return 2048 / block_size + 16; }

  // Chunks are {member, start, count}.
  Batch batch(const std::vector<std::array<int, 3>>& chunks, int outputs = 1) const {
    std::vector<int32_t> fields, tables;
    for (const auto& [member, start, count] : chunks) {
      fields.insert(fields.end(), {start, count, std::min(outputs, count)});
      for (int b = 0; b * block_size < start + count; b++)
        tables.push_back(b < prompt / block_size ? b : b + member * ceil_div(64, block_size));
    }
    return Batch(fields.data(), int(chunks.size()), tables.data(), tables.size(), num_blocks(),
                 block_size);
  }
};

template <class F>
void test_attention(int size, int block_size, int window, float softcap) {
  constexpr int kHeads = 3, kPrompt = 288;
  const Family family{kPrompt, block_size};
  Cache<F> cache(1, 1, size, family.num_blocks(), block_size);
  const Batch batch = family.batch({{0, 0, kPrompt + 5}, {1, kPrompt, 1}, {2, kPrompt, 20}});
  const int rows = int(batch.rows.size());
  const Floats q = random_values(rows * kHeads * size), k = random_values(rows * size),
               v = random_values(rows * size);
  Floats out(q.size());
  PagedAttention<F>(threads, cache, kHeads, batch)
      .attend(0, q.data(), k.data(), v.data(), {0.5f, softcap}, window, out.data());

  const double tolerance = sizeof(typename F::Operand) == 2 ? 1e-2 : 1e-5;
  for (int query = 0; query < rows * kHeads; query += 5) {
    const int row = query / kHeads, position = batch.rows[row].position;
    std::vector<double> expected(size);
    double sum = 0;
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

// A prompt computed whole, and the same tokens in pieces beside a fork, give the same bits.
template <class F>
void test_decoder() {
  constexpr int kHidden = 36, kInner = 50, kSize = 20, kVocab = 45, kLength = 270;
  Weights<F> weights({2, kHidden, kInner, 2, 1, kSize, kVocab, true});
  const auto fill = [&](const char* name, int layer, int rows, int columns) {
    weights.set_matrix(threads, name, layer, 0, stored<F>(random_values(rows * columns)).data(),
                       rows, columns);
  };
  fill("embedding", 0, kVocab, kHidden);
  for (int layer : {0, 1}) {
    fill("query", layer, 2 * kSize, kHidden);
    fill("output", layer, kHidden, 2 * kSize);
    fill("down", layer, kHidden, kInner);
    for (const char* name : {"key", "value"}) fill(name, layer, kSize, kHidden);
    for (const char* name : {"gate", "up"}) fill(name, layer, kInner, kHidden);
    weights.set_norm("key_norm", layer, random_values(kSize).data(), kSize);
  }
  const Settings settings{1e-5f, random_values(kSize / 2), 1, {0, 100}};
  std::vector<int32_t> tokens(kLength);
  for (int32_t& token : tokens) token = rng() % kVocab;

  const auto run = [&](int block_size, const std::vector<std::vector<std::array<int, 3>>>& steps) {
    const Family family{240, block_size};
    Cache<F> cache(2, 1, kSize, family.num_blocks(), block_size);
    Decoder<F> decoder(threads, weights, cache, settings);
    for (const auto& chunks : steps) {
      const Batch batch = family.batch(chunks);
      std::vector<int32_t> ids;
      for (const Row& row : batch.rows) ids.push_back(tokens[row.position]);
      decoder.forward(batch, ids.data(), int(ids.size()));
    }
    Floats logits(kVocab);
    decoder.logits(0, 1, logits.data());
    return logits;
  };
  const Floats whole = run(16, {{{0, 0, kLength}}});
  CHECK(whole[0] != whole[1]);
  for (int block_size : {3, 16})
    CHECK(
        whole ==
        run(block_size,
            {{{0, 0, 7}}, {{0, 7, 233}}, {{0, 240, 3}, {1, 240, 29}}, {{1, 269, 1}, {0, 243, 1}}}));
}

void test_sampler() {
  constexpr int kVocab = 1003, kDraws = 500;
  Floats logits(kVocab, -9);
  for (int i : {1, 2, 3, 4}) logits[250 * i] = std::log(float(i)) + 9;
  std::vector<Draw> draws;
  for (int i = 0; i < kDraws; i++)
    draws.push_back(
        {0, (i + 0.5) / kDraws, 1, i % 2 * 10, 0.8f, 0, 2, false, {}, {{250, 0, 1, -1}}});
  std::map<int, int> counts;
  for (const Pick& pick : Samplers(threads, kVocab).pick(logits.data(), 1, kVocab, draws)) {
    counts[pick.token]++;
    CHECK(std::abs(pick.logprob - std::log(pick.token / 250 / 9.0)) < 1e-5);
    CHECK(pick.top.size() == 2 && pick.top[0].first == 1000 && pick.top[1].first == 750);
  }
  CHECK((counts == std::map<int, int>{{500, 111}, {750, 167}, {1000, 222}}));
}

template <class F>
void test_format() {
  for (int rows : {1, 2, 3, 4, 5, 7, 8, 9, 19, 131}) test_linear<F>(70, rows % 2 ? 33 : 700, rows);
  test_linear<F>(600, 1400, 120);
  test_attention<F>(64, 16, 0, 0);
  test_attention<F>(40, 3, 70, 2);
  test_attention<F>(336, 32, 40, 0);
  test_decoder<F>();
}

int main() {
  test_vector_layer();
  test_format<Float32>();
  test_format<Float16>();
  test_format<BFloat16>();
  test_sampler();
  std::printf("passed with %d lanes\n", kLanes);
}
