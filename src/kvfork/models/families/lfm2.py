"""LFM2: short gated convolutions in most layers, and attention in the rest."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kvfork.models.families import parts
from kvfork.models.families.config import FULL, Config
from kvfork.models.spec import (
    Activation,
    AttentionSpec,
    ConvolutionSpec,
    ExpertsSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    ShortConvSpec,
)

DEFAULTS = {
    "vocab_size": 65_536, "hidden_size": 2560, "intermediate_size": 12_288, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 128_000,
    "tie_word_embeddings": True, "rope_parameters": None, "norm_eps": 1e-5, "layer_types": None,
    "full_attn_idxs": None, "conv_L_cache": 3, "conv_bias": False, "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256,
}  # fmt: skip
CONV = "conv"


def spec(config: Config) -> ModelSpec:
    full, inner = config.get("full_attn_idxs", config.layers), _inner(config)
    kinds = [FULL if index in full else CONV for index in config.layers]
    return hybrid(config, kinds, lambda index: mlp(config, index, inner))


def hybrid(
    config: Config, usual_kinds: list[str], feed_forward: Callable[[int], MlpSpec | ExpertsSpec]
) -> ModelSpec:
    config.values["rms_norm_eps"] = config["norm_eps"]
    config.values["tie_word_embeddings"] = config.get(
        "tie_embedding", config["tie_word_embeddings"]
    )
    rope, kinds = config.rope(1_000_000.0), config.layer_types(usual_kinds, FULL, CONV)

    def layer(index: int) -> LayerSpec:
        mixer = _attention(config, index, rope) if kinds[index] == FULL else conv(config, index)
        norm, own = config.norm(f"layers.{index}.operator_norm"), feed_forward(index)
        if isinstance(own, ExpertsSpec):
            return LayerSpec(norm, mixer, None, own)
        return LayerSpec(norm, mixer, own)

    return parts.model(config, map(layer, config.layers), rope, norm="embedding_norm")


def mlp(config: Config, index: int, inner: int) -> MlpSpec:
    name, hidden = f"layers.{index}", config.hidden
    return MlpSpec(
        norm=config.norm(f"{name}.ffn_norm"),
        gate=config.linear(f"{name}.feed_forward.w1", inner, hidden),
        up=config.linear(f"{name}.feed_forward.w3", inner, hidden),
        down=config.linear(f"{name}.feed_forward.w2", hidden, inner),
        activation=Activation("silu"),
    )


def _inner(config: Config) -> int:
    inner = config.size("block_ff_dim", config["intermediate_size"])
    if config["block_auto_adjust_ff_dim"]:
        inner = 2 * inner // 3
        if config["block_ffn_dim_multiplier"] is not None:
            inner = int(config["block_ffn_dim_multiplier"] * inner)
            inner += -inner % config.size("block_multiple_of")
    return inner


def _attention(config: Config, index: int, rope: dict[str, Any]) -> AttentionSpec:
    name, usual = f"layers.{index}.self_attn", parts.attention(config, index, rope)
    return replace(
        usual,
        output=config.linear(f"{name}.out_proj", config.hidden, usual.output.inputs),
        query_norm=config.norm(f"{name}.q_layernorm", usual.head_size),
        key_norm=config.norm(f"{name}.k_layernorm", usual.head_size),
    )


def conv(config: Config, index: int) -> ShortConvSpec:
    name, hidden, bias = f"layers.{index}.conv", config.hidden, config["conv_bias"]
    return ShortConvSpec(
        projection=config.linear(f"{name}.in_proj", 3 * hidden, hidden, bias),
        convolution=ConvolutionSpec(
            config.vector(f"{name}.conv.weight", hidden, 1, config.size("conv_L_cache")),
            config.vector(f"{name}.conv.bias", hidden) if bias else None,
        ),
        output=config.linear(f"{name}.out_proj", hidden, hidden, bias),
    )
