// Integer products, with the weights and the rows that come nearest to overflowing a sum.
#pragma once

struct IntegerCase {
  const char* format;
  double tolerance;         // As a share of the two sides' lengths.
  std::vector<int> scales;  // Where a GGUF block has its float16s.
  bool paired = false;
};

// The rows below round to bytes with no loss, unless they are rotated or paired.
// clang-format off
const IntegerCase kIntegerCases[] = {
    {"int16", 2e-4}, {"int8", 1e-2}, {"int5", 1e-2}, {"int4", 1e-2}, {"Q8_0", 1e-5, {0}, true},
    {"Q4_0", 1e-5, {0}}, {"Q5_0", 1e-5, {0}}, {"Q4_1", 1e-5, {0, 2}}, {"Q5_1", 1e-5, {0, 2}},
    {"Q2_K", 1e-5, {80, 82}}, {"Q3_K", 1e-5, {108}}, {"Q4_K", 1e-5, {0, 2}}, {"Q5_K", 1e-5, {0, 2}},
    {"Q6_K", 1e-5, {208}}, {"MXFP4", 1e-5}, {"IQ4_NL", 1e-5, {0}, true},
    {"IQ4_XS", 1e-5, {0}, true}, {"IQ2_S", 1e-5, {0}, true}, {"IQ3_S", 1e-5, {0}, true},
    {"U4-128-float16-zeros", 1e-5}, {"U4-32-float32-zeros", 1e-5}, {"U4-0-bfloat16", 1e-5},
    {"U8-64-float16-zeros", 1e-5, {}, true}, {"U8-0-float32", 1e-5, {}, true},
    {"FP8-128-float32", 1e-5, {}, true}, {"FP8-24-bfloat16", 1e-5, {}, true}, {"NVFP4", 1e-5}};
// clang-format on

uint32_t digest = 0;  // Of all their results but int8's, which sums in halves round differently.

// The first outputs have the extreme codes, and the others random ones.
std::vector<uint8_t> source_of(const IntegerCase& one, int output, int inputs) {
  const IntegerFormat format = integer_format(one.format);
  const auto& source = format.source;
  if (!source.bytes && !format.scaled) {
    Floats values = output < 3 ? Floats(inputs, output - 1.0f) : random_values(inputs);
    if (output == 3) values[5] = 1e4;
    if (output == 4 && source.rotated)  // All alike once it is rotated.
      std::fill_n(values.begin(), kSlice, 1.0f), rotate_back(values.data(), kSlice);
    return stored(Format::kFloat32, values);
  }
  std::vector<uint8_t> bytes(format.scaled ? format.scaled->row_bytes(inputs)
                                           : inputs / source.values * source.bytes);
  const uint8_t extremes[] = {0x00, 0xff, 0x80, 0x7f, 0x77};
  for (uint8_t& byte : bytes) byte = output < 5 ? extremes[output] : rng();
  if (format.scaled) {
    // Any of these bytes make a scale near 1 in each dtype.
    const bool nibbles = format.bits == 4;
    const size_t zeros = bytes.size() - format.scaled->zeros * format.scaled->count(inputs);
    for (size_t at = inputs >> nibbles; at < bytes.size(); at++)
      bytes[at] = at < zeros ? 0x3c + rng() % 4 : rng() % (nibbles ? 16 : 256);
    return bytes;
  }
  for (size_t block = 0; block < bytes.size(); block += source.bytes) {
    for (int at : one.scales) store(&bytes[block + at], uint16_t(0x3000 + rng() % 0x800));
    if (one.scales.empty()) bytes[block] = 120 + rng() % 4;
  }
  return bytes;
}

// What pairing leaves of a row, so that its products can be checked exactly.
void pair_up(Floats& row) {
  for (auto x = row.begin(); x != row.end(); x += kGroup) {
    float top = 0;
    for (int k = 0; k < kGroup; k++)
      top = std::max({top, std::abs(x[k]), std::abs(x[k] + x[k ^ 1])});
    for (int k = 0; top && k < kGroup; k++) x[k] = std::nearbyint(x[k] * (127 / top)) * (top / 127);
  }
}

void test_integers(const IntegerCase& one, int inputs) {
  constexpr int kOutputs = 37, kRows = 21, kFinite = kRows - 3;
  Arena arena;
  const IntegerFormat format = integer_format(one.format);
  std::vector<uint32_t> grid(kGridWords);
  for (uint32_t& sizes : grid) sizes = (rng() & byte_mask(6)) | byte_mask(1);
  IntegerLinear linear(arena, format, Format::kFloat32, kOutputs, inputs, grid.data());
  std::vector<Floats> w(kOutputs, Floats(inputs)), x(kRows, Floats(inputs));
  for (int o = 0; o < kOutputs; o++) {
    linear.pack(o, source_of(one, o, inputs).data());
    linear.unpack(o, w[o].data());
  }
  for (int r = 0; r < kRows; r++)
    for (int k = 0; k < inputs; k++)
      x[r][k] = r < 3        ? 127 * (r - 1)
                : r < 9      ? (w[r][k] < 0 ? -127 : 127)
                : k % kGroup ? int(rng() % 255) - 127
                             : 127;
  if (!format.source.bytes && !format.scaled) x[9] = w[4], x[10][3] = 1e9;
  x[kFinite][0] = NAN, x[kFinite + 1][inputs - 1] = INFINITY, x[kFinite + 2][40] = -INFINITY;

  Operands operands(Format::kFloat32);
  operands.reshape(kRows, inputs);
  for (int r = 0; r < kRows; r++) std::memcpy(operands.at(r, 0), x[r].data(), 4 * inputs);
  Matrix all, few;
  all.reshape(kRows, kOutputs), few.reshape(kRows, kOutputs);
  linear.run(threads, operands, 0, kRows, StoreSink{all});
  for (int first = 0, count = 1; first < kRows; first += count++)
    linear.run(threads, operands, first, count, StoreSink{few});
  for (int r = 0; one.paired && r < kFinite; r++) pair_up(x[r]);

  for (int r = 0; r < kRows; r++)
    for (int o = 0; o < kOutputs; o++) {
      CHECK(std::isfinite(all[r][o]) == (r < kFinite));
      if (r >= kFinite) continue;
      double sum = 0, left = 0, right = 0;
      for (int k = 0; k < inputs; k++) {
        const double a = x[r][k], b = w[o][k];
        sum += a * b, left += a * a, right += b * b;
      }
      CHECK(std::abs(all[r][o] - sum) <= one.tolerance * std::sqrt(left * right));
      CHECK(all[r][o] == few[r][o]);
      if (one.format == std::string("int8")) continue;
      digest = digest * 31 + (all[r][o] ? load<uint32_t>(&all[r][o]) : 0);
    }
}

void test_paired_bytes() {
  for (float size : {1e-25f, 1.0f, 3e38f})
    for (int trial = 0; trial < 400; trial++) {
      Floats x(kGroup, size);
      for (int k = 0; trial && k < kGroup; k++) x[k] *= (int(rng() % 201) - 100) / 100.0f;
      int8_t codes[kGroup];
      const double scale = to_paired_bytes(x.data(), codes);
      for (int k = 0; k < kGroup; k++) {
        CHECK(std::abs(codes[k] + codes[k ^ 1]) <= 128);
        CHECK(std::abs(codes[k] - x[k] / scale) < 0.501);
      }
    }
}

void test_integers() {
  rng.seed(2);
  test_paired_bytes();
  for (const IntegerCase& one : kIntegerCases) {
    const IntegerFormat format = integer_format(one.format);
    const int block = format.scaled ? kGroup : format.source.values;
    test_integers(one, block == kSlice ? 2 * kSlice : block ? kSlice + 3 * kGroup : kSlice + 77);
  }
}
