// Reads a spec and a layout from the dictionaries of backends/cpu/fields.py, by name.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <string>

#include "cache.h"
#include "spec.h"

namespace kvfork {

namespace nb = nanobind;

template <class T>
void read(nb::handle from, T& to);

// Gives each field of a dictionary once.
class Fields {
 public:
  explicit Fields(nb::handle from) : left_(from.attr("copy")()) {}

  template <class T>
  Fields& operator()(const char* name, T& to) {
    read(left_.attr("pop")(name), to);
    return *this;
  }

  Fields& size(const char* name, int& to) {
    (*this)(name, to);
    if (to <= 0 || to > 1 << 24)
      throw std::invalid_argument(name + std::string(" is out of range"));
    return *this;
  }

  // A field that the kernels do not know must not be ignored.
  void finish() const {
    if (nb::len(left_))
      throw std::invalid_argument("the native kernels do not know " +
                                  nb::cast<std::string>(nb::list(left_)[0]));
  }

 private:
  nb::object left_;
};

// The index of a name among some.
inline int choice(const std::string& name, const std::vector<std::string>& names) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) throw std::invalid_argument("the native kernels do not know " + name);
  return int(found - names.begin());
}

inline Format format_of(const std::string& dtype) {
  return Format(choice(dtype, {"float32", "float16", "bfloat16"}));
}

#define FIELD(name) operator()(#name, to.name)
#define SIZE(name) size(#name, to.name)

inline void take(Fields& from, LinearSpec& to) {
  from.FIELD(weight).FIELD(bias).SIZE(outputs).FIELD(format).FIELD(order);
}

inline void take(Fields& from, NormSpec& to) {
  from.FIELD(weight).SIZE(size).FIELD(epsilon).FIELD(offset).FIELD(scale);
}

inline void take(Fields& from, Activation& to) {
  std::string kind;
  from("kind", kind).FIELD(alpha).FIELD(limit);
  to.kind = decltype(to.kind)(choice(kind, {"silu", "gelu", "clamped"}));
}

inline void take(Fields& from, RotarySpec& to) { from.FIELD(frequencies).FIELD(scale); }

inline void take(Fields& from, AttentionSpec& to) {
  from.SIZE(heads).SIZE(kv_heads).SIZE(head_size).FIELD(query).FIELD(key).FIELD(value);
  from.FIELD(output).FIELD(scale).FIELD(rotary).FIELD(window).FIELD(softcap).FIELD(sinks);
  from.FIELD(query_norm).FIELD(key_norm).FIELD(value_norm).FIELD(reads).FIELD(gated);
  from.FIELD(query_growth).FIELD(joint_query_norm).FIELD(joint_key_norm).FIELD(head_gate);
  require(!to.query_growth || to.query_growth->second > 0, "query_growth is out of range");
}

inline void take(Fields& from, ConvolutionSpec& to) { from.FIELD(weight).FIELD(bias).SIZE(taps); }

inline void take(Fields& from, ShortConvSpec& to) {
  from.FIELD(projection).FIELD(convolution).FIELD(output);
}

inline void take(Fields& from, DeltaRuleSpec& to) {
  from.SIZE(key_heads).SIZE(value_heads).SIZE(key_size).SIZE(value_size).FIELD(query_key_value);
  from.FIELD(gate).FIELD(beta).FIELD(decay).FIELD(convolution).FIELD(log_rate).FIELD(decay_bias);
  from.FIELD(norm).FIELD(output).FIELD(tiled);
}

inline void take(Fields& from, MixerSpec& to) {
  std::string type;
  from("type", type);
  switch (choice(type, {"AttentionSpec", "ShortConvSpec", "DeltaRuleSpec"})) {
    case 0:
      return take(from, to.emplace<AttentionSpec>());
    case 1:
      return take(from, to.emplace<ShortConvSpec>());
    default:
      return take(from, to.emplace<DeltaRuleSpec>());
  }
}

inline void take(Fields& from, MlpSpec& to) {
  from.FIELD(norm).FIELD(gate).FIELD(up).FIELD(down).FIELD(activation).FIELD(post_norm);
  from.FIELD(output_gate);
}

inline void take(Fields& from, SigmoidRouting& to) {
  from.FIELD(bias).FIELD(scale).FIELD(epsilon).FIELD(groups);
}

inline void take(Fields& from, ExpertsSpec& to) {
  from.SIZE(count).SIZE(chosen).FIELD(router_norm).FIELD(router).FIELD(renormalise).FIELD(norm);
  from.FIELD(gate).FIELD(up).FIELD(down).FIELD(activation).FIELD(scales).FIELD(post_norm);
  from.FIELD(sigmoid);
}

inline void take(Fields& from, LayerInputSpec& to) {
  from.FIELD(gate).FIELD(down).FIELD(activation).FIELD(post_norm);
}

inline void take(Fields& from, LayerSpec& to) {
  from.FIELD(mixer_norm).FIELD(mixer).FIELD(mlp).FIELD(experts).FIELD(mixer_post_norm);
  from.FIELD(feed_forward_post_norm).FIELD(layer_input).FIELD(scale);
}

inline void take(Fields& from, LayerInputsSpec& to) {
  from.FIELD(embedding).FIELD(embedding_scale).FIELD(projection).FIELD(projection_scale);
  from.FIELD(norm).FIELD(scale);
}

inline void take(Fields& from, ModelSpec& to) {
  from.FIELD(embedding).FIELD(layers).FIELD(norm).FIELD(head).FIELD(tied).FIELD(embedding_scale);
  from.FIELD(softcap).FIELD(layer_inputs).FIELD(has_formats).FIELD(logit_scale);
}

inline void take(Fields& from, Region& to) { from.FIELD(start).FIELD(stride).FIELD(capacity); }

inline void take(Fields& from, LayerCache& to) {
  std::string kind;
  from("kind", kind).FIELD(offset);
  to.kind = Kind(choice(kind, {"FULL", "WINDOW", "STATE"}));
  if (to.kind == kState) from.FIELD(state_values);
  else from.SIZE(kv_heads).SIZE(head_size);
}

inline void take(Fields& from, Layout& to) {
  std::string dtype;
  std::vector<Region> regions;
  from("dtype", dtype)("regions", regions).FIELD(block_size).FIELD(size).FIELD(layers);
  from.FIELD(quantised);
  to.format = format_of(dtype);
  require(regions.size() == kKinds, "there must be a region for each kind");
  std::copy(regions.begin(), regions.end(), to.regions.begin());
}

#undef FIELD
#undef SIZE

template <class T, template <class...> class Template>
constexpr bool kIs = false;
template <template <class...> class Template, class... Arguments>
constexpr bool kIs<Template<Arguments...>, Template> = true;

template <class T>
__attribute__((noinline, cold)) void read(nb::handle from, T& to) {
  if constexpr (kIs<T, std::optional>) {
    if (!from.is_none()) read(from, to.emplace());
  } else if constexpr (kIs<T, std::vector>) {
    for (nb::handle one : from) read(one, to.emplace_back());
  } else if constexpr (std::is_arithmetic_v<T> || kIs<T, std::basic_string> || kIs<T, std::pair>) {
    to = nb::cast<T>(from);
  } else {
    Fields fields(from);
    take(fields, to);
    fields.finish();
  }
}

template <class T>
T from_fields(const nb::dict& fields) {
  T value{};
  read(fields, value);
  return value;
}

}  // namespace kvfork
