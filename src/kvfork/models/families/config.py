"""Reads the settings that mean the same in every family's config."""

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from kvfork.models.spec import RotarySpec

# The others change with the sequence's length, so a block's keys would depend on what follows.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def require(setting: str, value: object, supported: tuple[object, ...]) -> None:
    if value not in supported:
        choices = ", ".join(map(str, supported))
        raise ValueError(f"{setting} {value!r} is not supported; kvfork runs {choices}")


def check_decoder(config: PreTrainedConfig) -> None:
    require("is_causal", getattr(config, "is_causal", True), (True,))
    if getattr(config, "quantization_config", None):
        raise ValueError("quantization_config is not supported: use unquantised weights")
    if config.num_hidden_layers < 1:
        raise ValueError("num_hidden_layers must be at least 1")


def read_heads(config: PreTrainedConfig) -> tuple[int, int, int]:
    """The number of query heads, the number of key heads, and their size."""
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    if kv_heads < 1 or heads % kv_heads:
        raise ValueError(f"num_key_value_heads {kv_heads} does not divide the {heads} heads")
    return heads, kv_heads, head_size


def read_rotary(config: PreTrainedConfig, head_size: int) -> RotarySpec:
    """In float32, as transformers computes it: a last bit shows at far positions."""
    if head_size % 2:
        raise ValueError(f"head_dim {head_size} is odd, so it cannot be rotated")
    rope = config.rope_parameters
    require("rope_type", rope.get("rope_type"), ROPE_TYPES)
    require("partial_rotary_factor", rope.get("partial_rotary_factor", 1), (1,))
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, head_size, 2).float() / head_size
        frequencies, scale = 1.0 / rope["rope_theta"] ** exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return RotarySpec(tuple(frequencies.tolist()), scale)


def read_windows(config: PreTrainedConfig) -> list[int | None]:
    """Each layer's, from `layer_types`."""
    for kind in config.layer_types:
        require("layer_types", kind, ("full_attention", "sliding_attention"))
    sliding = (kind == "sliding_attention" for kind in config.layer_types)
    return [config.sliding_window if slides else None for slides in sliding]
