"""What a Llama-family config means, and which tensors go with it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from kvfork.runtime.layout import check_tensor, equal

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
# The others change with the sequence's length, so a block's keys would depend on what follows.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_ATTENTION, _MLP = ("q_proj", "k_proj", "v_proj", "o_proj"), ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class LlamaSpec:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    context: int
    tied: bool
    epsilon: float
    frequencies: tuple[float, ...]
    rotary_scale: float
    windows: tuple[int | None, ...]
    biased: tuple[str, ...]
    head_norms: bool

    @classmethod
    def from_config(cls, config: PreTrainedConfig) -> "LlamaSpec":
        """Refuses, by name, whatever it would not run exactly."""
        kind = config.model_type
        _require("model_type", kind, MODEL_TYPES)
        _require("hidden_act", config.hidden_act, ("silu", "swish"))
        _require("is_causal", getattr(config, "is_causal", True), (True,))
        if getattr(config, "quantization_config", None):
            raise ValueError("quantization_config is not supported: use unquantised weights")
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        if kv_heads < 1 or heads % kv_heads:
            raise ValueError(f"num_key_value_heads {kv_heads} does not divide the {heads} heads")
        if head_size % 2:
            raise ValueError(f"head_dim {head_size} is odd, so it cannot be rotated")
        if config.num_hidden_layers < 1:
            raise ValueError("num_hidden_layers must be at least 1")
        frequencies, rotary_scale = _rotary(config, head_size)
        return cls(
            layers=config.num_hidden_layers,
            hidden=config.hidden_size,
            intermediate=config.intermediate_size,
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            vocab=config.vocab_size,
            context=config.max_position_embeddings,
            tied=config.tie_word_embeddings,
            epsilon=config.rms_norm_eps,
            frequencies=tuple(frequencies.tolist()),
            rotary_scale=rotary_scale,
            windows=_windows(config),
            biased=_biased(config),
            head_norms=kind == "qwen3",
        )

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes().values()))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        hidden, inner = self.hidden, self.intermediate
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        matrices = [(queries, hidden), (keys, hidden), (keys, hidden), (hidden, queries)]
        matrices += [(inner, hidden), (inner, hidden), (hidden, inner)]
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm.weight": (hidden,),
            "post_attention_layernorm.weight": (hidden,),
        }
        for name, shape in zip(_ATTENTION + _MLP, matrices, strict=True):
            module = f"{'mlp' if name in _MLP else 'self_attn'}.{name}"
            layer[f"{module}.weight"] = shape
            if name in self.biased:
                layer[f"{module}.bias"] = shape[:1]
        if self.head_norms:
            layer["self_attn.q_norm.weight"] = layer["self_attn.k_norm.weight"] = (self.head_size,)
        return {
            EMBEDDING: (self.vocab, hidden),
            **({} if self.tied else {HEAD: (self.vocab, hidden)}),
            **{
                f"model.layers.{i}.{name}": s
                for i in range(self.layers)
                for name, s in layer.items()
            },
            "model.norm.weight": (hidden,),
        }

    def fit(self, tensors: Mapping[str, torch.Tensor]) -> "LlamaSpec":
        """Check a checkpoint's names. As in transformers, a head that differs is not tied."""
        shapes = self.shapes()
        for name in shapes:
            if name not in tensors:
                raise ValueError(f"the checkpoint has no tensor {name}")
        for name in tensors:
            if name not in shapes and name != HEAD and not name.endswith("rotary_emb.inv_freq"):
                raise ValueError(f"the checkpoint has a tensor {name} that its config does not")
        if self.tied and HEAD in tensors and not equal(tensors[HEAD], tensors[EMBEDDING]):
            return replace(self, tied=False)
        return self

    def read(self, tensors: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
        for name, shape in self.shapes().items():
            tensor = tensors[name]
            check_tensor(name, tensor, shape)
            yield name, tensor


def _require(setting: str, value: object, supported: tuple[object, ...]) -> None:
    if value not in supported:
        choices = ", ".join(map(str, supported))
        raise ValueError(f"{setting} {value!r} is not supported; kvfork runs {choices}")


def _rotary(config: PreTrainedConfig, head_size: int) -> tuple[torch.Tensor, float]:
    rope = config.rope_parameters
    _require("rope_type", rope.get("rope_type"), ROPE_TYPES)
    _require("partial_rotary_factor", rope.get("partial_rotary_factor", 1), (1,))
    if rope["rope_type"] == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size), 1.0
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)


def _windows(config: PreTrainedConfig) -> tuple[int | None, ...]:
    if config.model_type in ("qwen2", "qwen3"):
        for kind in config.layer_types:
            _require("layer_types", kind, ("full_attention", "sliding_attention"))
        sliding = [kind == "sliding_attention" for kind in config.layer_types]
    else:
        sliding = [config.model_type == "mistral"] * config.num_hidden_layers
    return tuple(config.sliding_window if slides else None for slides in sliding)


def _biased(config: PreTrainedConfig) -> tuple[str, ...]:
    if config.model_type == "qwen2":
        return _ATTENTION[:3]
    attention = config.model_type != "mistral" and config.attention_bias
    mlp = config.model_type == "llama" and config.mlp_bias
    return (_ATTENTION if attention else ()) + (_MLP if mlp else ())
