"""Gemma 2: norms after each half of a layer too, caps, and a window in every other layer."""

from dataclasses import replace
from typing import Any

from kvfork.models.families import parts
from kvfork.models.families.config import Config
from kvfork.models.spec import AttentionSpec, LayerSpec, ModelSpec

DEFAULTS = {
    "vocab_size": 256_000, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
    "num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6, "tie_word_embeddings": True, "rope_parameters": None,
    "hidden_activation": "gelu_pytorch_tanh", "head_dim": 256, "attention_bias": False,
    "layer_types": None, "use_bidirectional_attention": None, "sliding_window": 4096,
    "query_pre_attn_scalar": 256, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0,
}  # fmt: skip


def spec(config: Config) -> ModelSpec:
    config.require("use_bidirectional_attention", None, False)
    config.norm_offset = 1.0
    rope, kinds = config.rope(), config.layer_types(config.every(2))
    scale, softcap = config["query_pre_attn_scalar"] ** -0.5, config["attn_logit_softcapping"]

    def attention(index: int) -> AttentionSpec:
        window, bias = config.window(kinds[index]), config["attention_bias"]
        usual = parts.attention(config, index, rope, window=window, bias=bias)
        return replace(usual, scale=scale, softcap=softcap)

    return model(config, [layer(config, i, attention(i)) for i in config.layers], rope)


def layer(config: Config, index: int, attention: AttentionSpec, widening: int = 1) -> LayerSpec:
    name, inner = f"layers.{index}", widening * config.size("intermediate_size")
    norm = config.norm(f"{name}.pre_feedforward_layernorm")
    return LayerSpec(
        mixer_norm=config.norm(f"{name}.input_layernorm"),
        mixer=attention,
        mixer_post_norm=config.norm(f"{name}.post_attention_layernorm"),
        mlp=parts.mlp(config, f"{name}.mlp", norm, inner, config.activation("hidden_activation")),
        feed_forward_post_norm=config.norm(f"{name}.post_feedforward_layernorm"),
    )


def model(config: Config, layers: list[LayerSpec], rope: dict[str, Any]) -> ModelSpec:
    usual, softcap = parts.model(config, layers, rope), config["final_logit_softcapping"]
    return replace(usual, embedding_scale=config.hidden**0.5, softcap=softcap)
