"""Olmo 3: norms after each half of a layer and none before, and norms across all heads."""

from dataclasses import replace

from kvfork.models.families import parts
from kvfork.models.families.config import FULL, SLIDING, Config
from kvfork.models.spec import AttentionSpec, LayerSpec, ModelSpec

DEFAULTS = {
    "vocab_size": 50_304, "hidden_size": 4096, "intermediate_size": 11_008, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": None, "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5, "tie_word_embeddings": False, "rope_parameters": None,
    "hidden_act": "silu", "attention_bias": False, "sliding_window": 4096, "layer_types": None,
}  # fmt: skip
_THETA = 500_000.0


def spec(config: Config) -> ModelSpec:
    kinds, inner = config.layer_types(config.every(4)), config.size("intermediate_size")
    # As in transformers, an older config's `rope_theta` and `rope_scaling` are the full layers'.
    ropes = {
        FULL: config.rope_of(
            FULL, config.get("rope_theta", _THETA), config.get("rope_scaling", {})
        ),
        SLIDING: config.rope_of(SLIDING, _THETA, {}),
    }

    def attention(index: int) -> AttentionSpec:
        name, kind, bias = f"layers.{index}.self_attn", kinds[index], config["attention_bias"]
        usual = parts.attention(config, index, ropes[kind], window=config.window(kind), bias=bias)
        return replace(
            usual,
            joint_query_norm=config.norm(f"{name}.q_norm", usual.heads * usual.head_size),
            joint_key_norm=config.norm(f"{name}.k_norm", usual.kv_heads * usual.head_size),
        )

    def layer(index: int) -> LayerSpec:
        name = f"layers.{index}"
        return LayerSpec(
            mixer_norm=None,
            mixer=attention(index),
            mixer_post_norm=config.norm(f"{name}.post_attention_layernorm"),
            mlp=parts.mlp(config, f"{name}.mlp", None, inner, config.activation()),
            feed_forward_post_norm=config.norm(f"{name}.post_feedforward_layernorm"),
        )

    return parts.model(config, map(layer, config.layers), ropes[FULL])
