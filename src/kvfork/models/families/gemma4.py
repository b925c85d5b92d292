"""Gemma 4: wider heads in full layers, shared caches, inputs for each layer, and experts."""

from copy import copy
from dataclasses import replace
from typing import Any

from kvfork.models.families import gemma2, parts
from kvfork.models.families.config import FULL, SLIDING, Config, with_type
from kvfork.models.spec import (
    AttentionSpec,
    LayerInputSpec,
    LayerInputsSpec,
    LayerSpec,
    ModelSpec,
    NormSpec,
)

DEFAULTS = {
    "vocab_size": 262_144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
    "num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-6, "tie_word_embeddings": True, "rope_parameters": None,
    "hidden_activation": "gelu_pytorch_tanh", "head_dim": 256, "attention_bias": False,
    "layer_types": None, "use_bidirectional_attention": None, "sliding_window": 512,
    "final_logit_softcapping": None, "vocab_size_per_layer_input": 262_144,
    "hidden_size_per_layer_input": 256, "attention_k_eq_v": False, "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False, "enable_moe_block": False, "num_experts": None,
    "top_k_experts": None, "moe_intermediate_size": None, "per_layer_config": None,
    "global_head_dim": 512, "num_global_key_value_heads": None,
}  # fmt: skip
_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}


def spec(config: Config) -> ModelSpec:
    config.require("use_bidirectional_attention", None, "vision")
    kinds = [*config.layer_types(config.every(6))[:-1], FULL]
    owners = len(kinds) - config["num_kv_shared_layers"]
    last = {kind: index for index, kind in enumerate(kinds[: max(0, owners)])}
    if last.keys() != set(kinds):
        raise ValueError("num_kv_shared_layers leaves a layer with no cache to read")
    ropes = {kind: with_type(config.get("rope_parameters", _ROPE)[kind]) for kind in last}
    layers: list[LayerSpec] = []
    for index, kind in enumerate(kinds):
        attention, shares = _attention(config, index, kind, ropes[kind]), index >= owners
        if shares:
            owner = layers[last[kind]].mixer
            assert isinstance(owner, AttentionSpec)
            if (owner.kv_heads, owner.head_size) != (attention.kv_heads, attention.head_size):
                raise ValueError("per_layer_config gives other heads to layers with one cache")
            attention = replace(
                attention, key=None, value=None, key_norm=None, value_norm=None, reads=last[kind]
            )
        widening = 2 if shares and config["use_double_wide_mlp"] else 1
        layers.append(_finish(config, index, gemma2.layer(config, index, attention, widening)))
    model = gemma2.model(config, layers, ropes[FULL])
    spare = tuple(rf"layers\.{index}\.self_attn\.[kv]_" for index in config.layers[owners:])
    return replace(model, layer_inputs=_layer_inputs(config), unused=model.unused + spare)


def _attention(config: Config, index: int, kind: str, rope: dict[str, Any]) -> AttentionSpec:
    alike, its = config["attention_k_eq_v"] and kind == FULL, copy(config)
    if config["per_layer_config"] is not None:
        changes = {int(at): one for at, one in config["per_layer_config"].items()}.get(index, {})
    elif kind == FULL:
        changes = {"head_dim": config.size("global_head_dim")}
        if alike and (kv_heads := config["num_global_key_value_heads"]):
            changes["num_key_value_heads"] = kv_heads
    else:
        changes = {}
    if unknown := changes.keys() - {"head_dim", "num_key_value_heads"}:
        raise ValueError(f"per_layer_config sets {min(unknown)}, which is not supported")
    its.values = config.values | changes
    window, bias = config.window(kind), config["attention_bias"]
    usual = parts.attention(its, index, rope, window=window, bias=bias, head_norms=True)
    norm = NormSpec(None, usual.head_size, config["rms_norm_eps"])
    return replace(usual, scale=1.0, value=None if alike else usual.value, value_norm=norm)


def _finish(config: Config, index: int, layer: LayerSpec) -> LayerSpec:
    name, hidden = f"layers.{index}", config.hidden
    activation = config.activation("hidden_activation")
    if config["enable_moe_block"]:
        count, chosen = config.size("num_experts"), config.size("top_k_experts")
        router = config.linear(f"{name}.router.proj", count, hidden)
        norm = config.norm(f"{name}.pre_feedforward_layernorm_2")
        scale = config.vector(f"{name}.router.scale", hidden)
        experts = replace(
            parts.experts(config, f"{name}.experts", norm, router, chosen, activation),
            router_norm=replace(norm, weight=scale, scale=hidden**-0.5),
            scales=config.vector(f"{name}.router.per_expert_scale", count),
            post_norm=config.norm(f"{name}.post_feedforward_layernorm_2"),
        )
        assert layer.mlp
        mlp = replace(layer.mlp, post_norm=config.norm(f"{name}.post_feedforward_layernorm_1"))
        layer = replace(layer, mlp=mlp, experts=experts)
    if size := config["hidden_size_per_layer_input"]:
        layer_input = LayerInputSpec(
            gate=config.linear(f"{name}.per_layer_input_gate", size, hidden),
            down=config.linear(f"{name}.per_layer_projection", hidden, size),
            activation=activation,
            post_norm=config.norm(f"{name}.post_per_layer_input_norm"),
        )
        layer = replace(layer, layer_input=layer_input)
    return replace(layer, scale=config.vector(f"{name}.layer_scalar", 1))


def _layer_inputs(config: Config) -> LayerInputsSpec | None:
    if not (size := config["hidden_size_per_layer_input"]):
        return None
    vocab, width = config.size("vocab_size_per_layer_input"), len(config.layers) * size
    if vocab < config.size("vocab_size"):
        raise ValueError("vocab_size_per_layer_input leaves some tokens with no input")
    return LayerInputsSpec(
        embedding=config.linear("embed_tokens_per_layer", vocab, width),
        embedding_scale=size**0.5,
        projection=config.linear("per_layer_model_projection", width, config.hidden),
        projection_scale=config.hidden**-0.5,
        norm=config.norm("per_layer_projection_norm", size),
        scale=0.5**0.5,
    )
