// A model as plain data. Fields have the names and the meanings that models/spec.py gives them.
#pragma once

#include <cmath>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace kvfork {

using WeightId = int;  // The number under which `Weights` takes its values.

struct LinearSpec {
  WeightId weight;
  std::optional<WeightId> bias;
  int outputs;
  // These two are its weight's.
  std::optional<std::string> format = {};
  std::optional<WeightId> order = {};
};

struct NormSpec {
  std::optional<WeightId> weight;
  int size;
  float epsilon, offset = 0, scale = 1;
};

struct Activation {
  enum { kSilu, kGelu, kClamped } kind;
  float alpha = 1, limit = INFINITY;
};

struct RotarySpec {
  std::vector<float> frequencies;  // One for each pair of dimensions.
  float scale;
};

struct AttentionSpec {
  int heads, kv_heads, head_size;
  LinearSpec query;
  std::optional<LinearSpec> key, value;
  LinearSpec output;
  double scale;
  std::optional<RotarySpec> rotary;
  std::optional<int> window;
  std::optional<float> softcap;
  std::optional<WeightId> sinks;
  std::optional<NormSpec> query_norm, key_norm, value_norm;
  std::optional<int> reads;
  bool gated = false;
  std::optional<std::pair<float, int>> query_growth;
  std::optional<NormSpec> joint_query_norm = {}, joint_key_norm = {};
  std::optional<LinearSpec> head_gate = {};
};

struct ConvolutionSpec {
  WeightId weight;
  std::optional<WeightId> bias;
  int taps;
};

struct ShortConvSpec {
  LinearSpec projection;
  ConvolutionSpec convolution;
  LinearSpec output;
};

struct DeltaRuleSpec {
  int key_heads, value_heads, key_size, value_size;
  LinearSpec query_key_value, gate, beta, decay;
  ConvolutionSpec convolution;
  WeightId log_rate, decay_bias;
  NormSpec norm;
  LinearSpec output;
  bool tiled = false;
};

using MixerSpec = std::variant<AttentionSpec, ShortConvSpec, DeltaRuleSpec>;

struct MlpSpec {
  std::optional<NormSpec> norm;
  LinearSpec gate, up, down;
  Activation activation;
  std::optional<NormSpec> post_norm;
  std::optional<LinearSpec> output_gate;
};

struct SigmoidRouting {
  std::optional<WeightId> bias;
  float scale, epsilon;
  std::optional<std::pair<int, int>> groups;
};

struct ExpertsSpec {
  int count, chosen;
  NormSpec router_norm;
  LinearSpec router;
  bool renormalise;
  NormSpec norm;
  LinearSpec gate, up, down;
  Activation activation;
  std::optional<WeightId> scales;
  std::optional<NormSpec> post_norm;
  std::optional<SigmoidRouting> sigmoid = {};
};

struct LayerInputSpec {
  LinearSpec gate, down;
  Activation activation;
  NormSpec post_norm;
};

struct LayerSpec {
  std::optional<NormSpec> mixer_norm;
  MixerSpec mixer;
  std::optional<MlpSpec> mlp;
  std::optional<ExpertsSpec> experts;
  std::optional<NormSpec> mixer_post_norm, feed_forward_post_norm;
  std::optional<LayerInputSpec> layer_input;
  std::optional<WeightId> scale;
};

struct LayerInputsSpec {
  LinearSpec embedding;  // Its outputs are the tokens.
  float embedding_scale;
  LinearSpec projection;
  float projection_scale;
  NormSpec norm;
  float scale;
};

struct ModelSpec {
  LinearSpec embedding;
  std::vector<LayerSpec> layers;
  NormSpec norm;
  LinearSpec head;
  bool tied;
  float embedding_scale = 1;
  std::optional<float> softcap;
  std::optional<LayerInputsSpec> layer_inputs;
  bool has_formats = false;  // Some matrix has one.
  float logit_scale = 1;

  int vocab() const { return embedding.outputs; }
  int hidden() const { return norm.size; }
};

}  // namespace kvfork
