"""Qwen3.5: the gated delta rule in most layers, and gated attention in the rest."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kvfork.models.families import parts
from kvfork.models.families.config import FULL, Config
from kvfork.models.spec import (
    AttentionSpec,
    ConvolutionSpec,
    DeltaRuleSpec,
    ExpertsSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
)

DEFAULTS = {
    "vocab_size": 248_320, "hidden_size": 4096, "intermediate_size": 12_288,
    "num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 4,
    "max_position_embeddings": 32_768, "rms_norm_eps": 1e-6, "tie_word_embeddings": False,
    "rope_parameters": None, "hidden_act": "silu", "head_dim": 256, "attention_bias": False,
    "layer_types": None, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
}  # fmt: skip
_LINEAR = "linear_attention"


def spec(config: Config) -> ModelSpec:
    return hybrid(config, delta_rule, lambda *_: ())


def hybrid(
    config: Config,
    recurrent: Callable[[Config, int], DeltaRuleSpec],
    feed_forward: Callable[[Config, int], tuple[MlpSpec | ExpertsSpec, ...]],
) -> ModelSpec:
    config.require("hidden_act", "silu", "swish")  # Its convolutions use it too.
    config.norm_offset = 1.0
    rope, period = (
        config.rope(partial_rotary_factor=0.25),
        config.size("full_attention_interval", 4),
    )
    kinds = config.layer_types(config.every(period, _LINEAR), FULL, _LINEAR)

    def layer(index: int) -> LayerSpec:
        full = kinds[index] == FULL
        mixer = _attention(config, index, rope) if full else recurrent(config, index)
        return parts.layer(config, index, mixer, *feed_forward(config, index))

    model = parts.model(config, map(layer, config.layers), rope)
    # A head that guesses further tokens, and the vision tower of a wrapper.
    return replace(model, unused=(*model.unused, r"^mtp\.", r"^model\.visual\."))


def _attention(config: Config, index: int, rope: dict[str, Any]) -> AttentionSpec:
    name, bias = f"layers.{index}.self_attn.q_proj", config["attention_bias"]
    usual = parts.attention(config, index, rope, bias=bias, head_norms=True, partial=True)
    query = config.linear(name, 2 * usual.query.outputs, config.hidden, bias)
    return replace(usual, query=query, gated=True)


def delta_rule(config: Config, index: int) -> DeltaRuleSpec:
    name, hidden = f"layers.{index}.linear_attn", config.hidden
    key_heads, key_size = config.size("linear_num_key_heads"), config.size("linear_key_head_dim")
    heads, size = config.size("linear_num_value_heads"), config.size("linear_value_head_dim")
    if heads % key_heads:
        raise ValueError(f"linear_num_key_heads {key_heads} does not divide the {heads} heads")
    channels, taps = 2 * key_heads * key_size + heads * size, config.size("linear_conv_kernel_dim")
    return DeltaRuleSpec(
        key_heads=key_heads,
        value_heads=heads,
        key_size=key_size,
        value_size=size,
        query_key_value=config.linear(f"{name}.in_proj_qkv", channels, hidden),
        gate=config.linear(f"{name}.in_proj_z", heads * size, hidden),
        beta=config.linear(f"{name}.in_proj_b", heads, hidden),
        decay=config.linear(f"{name}.in_proj_a", heads, hidden),
        convolution=ConvolutionSpec(config.vector(f"{name}.conv1d.weight", channels, 1, taps)),
        log_rate=config.vector(f"{name}.A_log", heads),
        decay_bias=config.vector(f"{name}.dt_bias", heads),
        norm=replace(config.norm(f"{name}.norm", size), offset=0.0),
        output=config.linear(f"{name}.out_proj", hidden, heads * size),
    )
