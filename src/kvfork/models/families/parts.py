"""The parts that most families have, under the names that transformers usually gives them."""

from collections.abc import Iterable, Mapping
from typing import Any

from kvfork.models.families.config import Config
from kvfork.models.rotary import context_with, rotary_of
from kvfork.models.spec import (
    Activation,
    AttentionSpec,
    ExpertsSpec,
    LayerSpec,
    LinearSpec,
    MixerSpec,
    MlpSpec,
    ModelSpec,
    NormSpec,
    Weight,
)


def attention(
    config: Config,
    index: int,
    rope: Mapping[str, Any] | None,
    *,
    window: int | None = None,
    bias: bool = False,
    output_bias: bool | None = None,
    head_norms: bool = False,
    partial: bool = False,
) -> AttentionSpec:
    name, hidden = f"layers.{index}.self_attn", config.hidden
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    size = config.size("head_dim", hidden // heads)
    if heads % kv_heads:
        raise ValueError(f"num_key_value_heads {kv_heads} does not divide the {heads} heads")
    context = config.size("max_position_embeddings")
    output_bias = bias if output_bias is None else output_bias
    return AttentionSpec(
        heads=heads,
        kv_heads=kv_heads,
        head_size=size,
        query=config.linear(f"{name}.q_proj", heads * size, hidden, bias),
        key=config.linear(f"{name}.k_proj", kv_heads * size, hidden, bias),
        value=config.linear(f"{name}.v_proj", kv_heads * size, hidden, bias),
        output=config.linear(f"{name}.o_proj", hidden, heads * size, output_bias),
        scale=size**-0.5,
        rotary=rotary_of(rope, size, context, partial=partial) if rope else None,
        window=window,
        query_norm=config.norm(f"{name}.q_norm", size) if head_norms else None,
        key_norm=config.norm(f"{name}.k_norm", size) if head_norms else None,
    )


def mlp(
    config: Config,
    name: str,
    norm: NormSpec | None,
    inner: int,
    activation: Activation,
    *,
    bias: bool = False,
) -> MlpSpec:
    return MlpSpec(
        norm=norm,
        gate=config.linear(f"{name}.gate_proj", inner, config.hidden, bias),
        up=config.linear(f"{name}.up_proj", inner, config.hidden, bias),
        down=config.linear(f"{name}.down_proj", config.hidden, inner, bias),
        activation=activation,
    )


def experts(
    config: Config,
    name: str,
    norm: NormSpec,
    router: LinearSpec,
    chosen: int,
    activation: Activation,
    width: str = "moe_intermediate_size",
) -> ExpertsSpec:
    """All are stacked in two tensors, and each has its gate's rows before its others."""
    count, hidden = router.outputs, config.hidden
    inner, name = config.size(width), config.prefix + name
    if chosen > count:
        raise ValueError(f"each token is to choose {chosen} experts, but there are {count}")
    gate, up = (
        LinearSpec(Weight(f"{name}.gate_up_proj", (count, 2 * inner, hidden), True, part=part))
        for part in (range(inner), range(inner, 2 * inner))
    )
    down = LinearSpec(Weight(f"{name}.down_proj", (count, hidden, inner), True))
    return ExpertsSpec(count, chosen, norm, router, True, norm, gate, up, down, activation)


def feed_forward_norm(config: Config, index: int) -> NormSpec:
    return config.norm(f"layers.{index}.post_attention_layernorm")


def layer(
    config: Config,
    index: int,
    mixer: MixerSpec,
    *feed_forward: MlpSpec | ExpertsSpec,
    mlp_bias: bool = False,
) -> LayerSpec:
    """With no `feed_forward`, it has the usual MLP."""
    name = f"layers.{index}"
    if not feed_forward:
        norm, inner = feed_forward_norm(config, index), config.size("intermediate_size")
        usual = mlp(config, f"{name}.mlp", norm, inner, config.activation(), bias=mlp_bias)
        feed_forward = (usual,)
    return LayerSpec(
        mixer_norm=config.norm(f"{name}.input_layernorm"),
        mixer=mixer,
        mlp=next((one for one in feed_forward if isinstance(one, MlpSpec)), None),
        experts=next((one for one in feed_forward if isinstance(one, ExpertsSpec)), None),
    )


def model(
    config: Config, layers: Iterable[LayerSpec], rope: Mapping[str, Any], norm: str = "norm"
) -> ModelSpec:
    vocab, layers = config.size("vocab_size"), tuple(layers)
    if not any(isinstance(one.mixer, AttentionSpec) for one in layers):
        raise ValueError("layer_types has no layer that attends")
    return ModelSpec(
        embedding=config.linear("embed_tokens", vocab, config.hidden),
        layers=layers,
        norm=config.norm(norm),
        head=LinearSpec(Weight("lm_head.weight", (vocab, config.hidden), matrix=True)),
        tied=bool(config["tie_word_embeddings"]),
        context=context_with(rope, config.size("max_position_embeddings")),
        unused=(r"rotary_emb\.inv_freq$",),
    )
