"""LFM3: LFM2 with windows in some layers, a gate for each head, and norms after each half too."""

from dataclasses import replace
from typing import Any

from kvfork.models.families import lfm2, parts
from kvfork.models.families.config import FULL, SLIDING, Config
from kvfork.models.families.lfm2 import CONV
from kvfork.models.spec import AttentionSpec, LayerSpec, ModelSpec

DEFAULTS = {
    "vocab_size": 128_000, "hidden_size": 2048, "intermediate_size": 7680, "num_hidden_layers": 24,
    "num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 128_000,
    "tie_word_embeddings": True, "norm_eps": 1e-5, "layer_types": None, "head_dim": 128,
    "conv_L_cache": 7, "conv_bias": False, "attention_bias": False, "sliding_window": 256,
    "use_sandwich_norm": True, "use_attention_gate": True, "rope_parameters": None,
}  # fmt: skip
_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
}


def spec(config: Config) -> ModelSpec:
    config.values["rms_norm_eps"] = config.get("rms_norm_eps", config["norm_eps"])
    config.values["rope_parameters"] = config.get("rope_parameters", _ROPE)
    usual = [(SLIDING if at else CONV, CONV, FULL, CONV)[at % 4] for at in config.layers]
    kinds = config.layer_types(usual, FULL, SLIDING, CONV)
    ropes = {kind: config.rope_of(kind, 1e6, {}) for kind in (FULL, SLIDING)}

    def layer(index: int) -> LayerSpec:
        name, kind, sandwich = f"layers.{index}", kinds[index], config["use_sandwich_norm"]
        attends = kind != CONV
        return LayerSpec(
            config.norm(f"{name}.operator_norm"),
            _attention(config, index, kind, ropes[kind]) if attends else lfm2.conv(config, index),
            lfm2.mlp(config, index, config.size("intermediate_size")),
            mixer_post_norm=config.norm(f"{name}.post_operator_norm") if sandwich else None,
            feed_forward_post_norm=config.norm(f"{name}.post_ffn_norm") if sandwich else None,
        )

    return parts.model(config, map(layer, config.layers), ropes[FULL], norm="embedding_norm")


def _attention(config: Config, index: int, kind: str, rope: dict[str, Any]) -> AttentionSpec:
    window, bias = config.window(kind), config["attention_bias"]
    usual = parts.attention(config, index, rope, window=window, bias=bias, head_norms=True)
    gate = config.linear(f"layers.{index}.self_attn.g_proj", usual.heads, config.hidden)
    return replace(usual, head_gate=gate if config["use_attention_gate"] else None)
