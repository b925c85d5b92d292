"""Finds each weight of a spec among a file's tensors, and notes what the converter did to it."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kvfork.loading.gguf.header import Header
from kvfork.loading.gguf.reader import FLOAT_TYPES, StoredTensor
from kvfork.models.spec import (
    AttentionSpec,
    DeltaRuleSpec,
    ExpertsSpec,
    LayerSpec,
    LinearSpec,
    MlpSpec,
    ModelSpec,
    NormSpec,
    Shape,
    ShortConvSpec,
    Weight,
    map_weights,
    same_shape,
)

_INTERLEAVED = ("llama", "mistral3", "smollm3")
_NORM_AFTER_ATTENTION = ("gpt-oss", "qwen35", "qwen35moe")  # Their name for `ffn_norm`.
_ROPE_FACTORS = r"rope_(freqs|factors_short|factors_long)\.weight"  # configs.py has read them.


class Heads(NamedTuple):
    """Rows in which pair i of each head is at 2i and 2i + 1, and not at i and i + size / 2."""

    first: int
    heads: int
    size: int


@dataclass
class Changes:
    """What is to be undone in a tensor."""

    interleaved: list[Heads] = field(default_factory=list)
    added: float = 0.0
    negated_exp: bool = False  # It holds -exp(x).


@dataclass(frozen=True)
class Binding:
    spec: ModelSpec  # With the file's names and formats.
    dtype: str  # Of the matrices that have no format.
    changes: Mapping[str, Changes]


def bind(spec: ModelSpec, header: Header) -> Binding:
    """Every name, shape and type is checked."""
    binder = _Binder(header)
    binder.model(spec)
    bound = map_weights(spec, binder.found.__getitem__)
    for name in sorted(header.tensors.keys() - bound.weights.keys()):
        if not _is_spare(name, spec, header):
            raise ValueError(f"it has a tensor {name[:200]}, which kvfork does not know")
    # The converter reorders value heads, and quantised columns cannot be put back.
    layers = tuple(
        replace(one, mixer=replace(one.mixer, tiled=True))
        if isinstance(one.mixer, DeltaRuleSpec)
        else one
        for one in bound.layers
    )
    return Binding(replace(bound, layers=layers), binder.dtype, binder.changes)


def _is_spare(name: str, spec: ModelSpec, header: Header) -> bool:
    if not (match := re.match(r"blk\.(\d{1,5})\.(\w+)", name)):
        return bool(re.fullmatch(_ROPE_FACTORS, name))
    if (index := int(match[1])) >= len(spec.layers):  # It may be one that guesses further tokens.
        return index < header.settings(f"{header.architecture}.").size("block_count")
    mixer = spec.layers[index].mixer
    shares = isinstance(mixer, AttentionSpec) and mixer.reads is not None
    return shares and match[2] in ("attn_k", "attn_k_norm", "attn_v")


def _dtype(tensors: Mapping[str, StoredTensor]) -> str:
    """The 16-bit type that has the most. With quantised matrices alone, it serves the cache."""
    sizes = Counter[str]()
    for tensor in tensors.values():
        sizes[tensor.type] += tensor.nbytes
    if sizes.keys() == {"F32"}:
        return "float32"
    return "bfloat16" if sizes["BF16"] > sizes["F16"] else "float16"


class _Binder:
    def __init__(self, header: Header) -> None:
        self._tensors, self._architecture = header.tensors, header.architecture
        self.dtype = _dtype(header.tensors)
        self.found: dict[Weight, Weight] = {}
        self.changes: dict[str, Changes] = {}

    def model(self, spec: ModelSpec) -> None:
        self._linear("token_embd", spec.embedding)
        assert spec.head, "no GGUF file is read as a classifier"
        if spec.tied:
            embedding = self.found[spec.embedding.weight]
            self.found[spec.head.weight] = replace(embedding, name="output.weight")
        else:
            self._linear("output", spec.head)
        self._norm("token_embd_norm" if self._architecture == "lfm2" else "output_norm", spec.norm)
        if inputs := spec.layer_inputs:
            self._linear("per_layer_token_embd", inputs.embedding)
            self._linear("per_layer_model_proj", inputs.projection)
            self._norm("per_layer_proj_norm", inputs.norm)
        for index, layer in enumerate(spec.layers):
            self._layer(f"blk.{index}.", layer)

    def _layer(self, at: str, layer: LayerSpec) -> None:
        self._norm(f"{at}attn_norm", layer.mixer_norm)
        match layer.mixer:
            case AttentionSpec():
                self._attention(at, layer.mixer)
            case DeltaRuleSpec():
                self._delta_rule(at, layer.mixer)
            case ShortConvSpec(projection, convolution, output):
                self._linear(f"{at}shortconv.in_proj", projection)
                self._vector(f"{at}shortconv.conv.weight", convolution.weight)
                self._vector(f"{at}shortconv.conv.bias", convolution.bias)
                self._linear(f"{at}shortconv.out_proj", output)
        self._norm(f"{at}post_attention_norm", layer.mixer_post_norm)
        norm = "post_attention_norm" if self._architecture in _NORM_AFTER_ATTENTION else "ffn_norm"
        if first := layer.mlp or layer.experts:
            self._norm(at + norm, first.norm)
        if layer.mlp:
            self._mlp(at, layer.mlp)
        if layer.experts:
            self._experts(at, layer.experts)
        self._norm(f"{at}post_ffw_norm", layer.feed_forward_post_norm)
        if layer.layer_input:
            self._linear(f"{at}inp_gate", layer.layer_input.gate)
            self._linear(f"{at}proj", layer.layer_input.down)
            self._norm(f"{at}post_norm", layer.layer_input.post_norm)
        self._vector(f"{at}layer_output_scale.weight", layer.scale)

    def _attention(self, at: str, mixer: AttentionSpec) -> None:
        self._joined(at, "attn_qkv", attn_q=mixer.query, attn_k=mixer.key, attn_v=mixer.value)
        self._linear(f"{at}attn_output", mixer.output)
        self._norm(f"{at}attn_q_norm", mixer.query_norm)
        self._norm(f"{at}attn_k_norm", mixer.key_norm)
        self._vector(f"{at}attn_sinks.weight", mixer.sinks)
        if self._architecture in _INTERLEAVED and mixer.key:
            for linear, count in (mixer.query, mixer.heads), (mixer.key, mixer.kv_heads):
                for weight in filter(None, (linear.weight, linear.bias)):
                    runs = self.found[weight].runs
                    heads = Heads(runs[0].start if runs else 0, count, mixer.head_size)
                    self._change(weight).interleaved.append(heads)

    def _delta_rule(self, at: str, mixer: DeltaRuleSpec) -> None:
        self._joined(at, "attn_qkv_gate", attn_qkv=mixer.query_key_value, attn_gate=mixer.gate)
        self._joined(at, "ssm_beta_alpha", ssm_beta=mixer.beta, ssm_alpha=mixer.decay)
        self._vector(f"{at}ssm_conv1d.weight", mixer.convolution.weight)
        self._vector(f"{at}ssm_a", mixer.log_rate)
        self._change(mixer.log_rate).negated_exp = True
        self._vector(f"{at}ssm_dt.bias", mixer.decay_bias)
        self._norm(f"{at}ssm_norm", mixer.norm)
        self._linear(f"{at}ssm_out", mixer.output)

    def _mlp(self, at: str, mlp: MlpSpec) -> None:
        end = "_shexp" if mlp.output_gate else ""
        if self._architecture == "phi3":
            self._linear(f"{at}ffn_up", mlp.gate, mlp.up)
        else:
            self._linear(f"{at}ffn_gate{end}", mlp.gate)
            self._linear(f"{at}ffn_up{end}", mlp.up)
        self._linear(f"{at}ffn_down{end}", mlp.down)
        self._linear(f"{at}ffn_gate_inp_shexp", mlp.output_gate)
        self._norm(f"{at}post_ffw_norm_1", mlp.post_norm)

    def _experts(self, at: str, experts: ExpertsSpec) -> None:
        self._linear(f"{at}ffn_gate_inp", experts.router)
        self._joined(at, "ffn_gate_up_exps", ffn_gate_exps=experts.gate, ffn_up_exps=experts.up)
        self._linear(f"{at}ffn_down_exps", experts.down)
        self._vector(f"{at}ffn_down_exps.scale", experts.scales)
        self._norm(f"{at}post_ffw_norm_2", experts.post_norm)
        if experts.router_norm != experts.norm:
            self._vector(f"{at}ffn_gate_inp.scale", experts.router_norm.weight)
            self._norm(f"{at}pre_ffw_norm_2", experts.norm)

    def _joined(self, at: str, joined: str, **apart: LinearSpec | None) -> None:
        """The file has them either way."""
        if f"{at}{joined}.weight" in self._tensors:
            self._linear(at + joined, *apart.values())
        else:
            for name, linear in apart.items():
                self._linear(at + name, linear)

    def _linear(self, name: str, *linears: LinearSpec | None) -> None:
        self._stacked(f"{name}.weight", [one.weight for one in linears if one])
        self._stacked(f"{name}.bias", [one.bias for one in linears if one and one.bias])

    def _stacked(self, name: str, weights: list[Weight]) -> None:
        """The tensor has the outputs of each in turn."""
        if not weights:
            return
        matrix, shape, start = weights[0].matrix, list(weights[0].shape), 0
        axis = -2 if matrix else -1
        shape[axis] = sum(weight.shape[axis] for weight in weights)
        kind = self._checked(name, tuple(shape), matrix).type
        if kind in FLOAT_TYPES:  # float32 holds either 16-bit type.
            form = "float32" if matrix and FLOAT_TYPES[kind] != self.dtype else None
        else:
            form = kind
        for weight in weights:
            part = range(start, start := start + weight.shape[axis]) if weights[1:] else None
            self.found[weight] = Weight(name, tuple(shape), matrix, part=part, format=form)

    def _norm(self, name: str, norm: NormSpec | None) -> None:
        if norm and norm.weight:
            self._vector(f"{name}.weight", norm.weight)
            self._change(norm.weight).added = norm.offset

    def _vector(self, name: str, weight: Weight | None) -> None:
        self._stacked(name, [weight] if weight else [])

    def _checked(self, name: str, shape: Shape, matrix: bool) -> StoredTensor:
        if not (tensor := self._tensors.get(name)):
            raise ValueError(f"it has no tensor {name}")
        if not same_shape(tensor.shape, shape):
            raise ValueError(f"{name} has shape {tensor.shape}; its settings say {shape}")
        if tensor.type not in FLOAT_TYPES and not (matrix and tensor.shape[-1] == shape[-1]):
            raise ValueError(f"{name} is in {tensor.type}, and must be in floats")
        return tensor

    def _change(self, weight: Weight) -> Changes:
        return self.changes.setdefault(self.found[weight].name, Changes())
