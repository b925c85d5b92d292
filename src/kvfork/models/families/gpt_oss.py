"""gpt-oss: attention sinks, a short window in every other layer, and clamped experts."""

from dataclasses import replace

from kvfork.models.families import parts
from kvfork.models.families.config import Config
from kvfork.models.spec import Activation, ExpertsSpec, LayerSpec, LinearSpec, ModelSpec, Weight

DEFAULTS = {
    "vocab_size": 201_088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
    "num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5, "tie_word_embeddings": False,
    "hidden_act": "silu", "head_dim": 64, "attention_bias": True, "sliding_window": 128,
    "layer_types": None, "num_local_experts": 128, "num_experts_per_tok": 4, "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
    "rope_parameters": {
        "rope_type": "yarn", "factor": 32.0, "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}  # fmt: skip


def spec(config: Config) -> ModelSpec:
    rope, kinds = config.rope(150_000.0), config.layer_types(config.every(2))

    def layer(index: int) -> LayerSpec:
        window, bias = config.window(kinds[index]), config["attention_bias"]
        attention = parts.attention(config, index, rope, window=window, bias=bias)
        sinks = config.vector(f"layers.{index}.self_attn.sinks", attention.heads)
        return parts.layer(config, index, replace(attention, sinks=sinks), _experts(config, index))

    return parts.model(config, map(layer, config.layers), rope)


def _experts(config: Config, index: int) -> ExpertsSpec:
    name, hidden, inner = f"layers.{index}.mlp", config.hidden, config.size("intermediate_size")
    count, norm = config.size("num_local_experts"), parts.feed_forward_norm(config, index)

    def stacked(which: str, outputs: int, inputs: int, part: range | None = None) -> LinearSpec:
        tensor = f"{config.prefix}{name}.experts.{which}"
        weight = Weight(tensor, (count, inputs, outputs), matrix=True, transposed=True, part=part)
        return LinearSpec(weight, Weight(f"{tensor}_bias", (count, outputs), part=part))

    return ExpertsSpec(
        count=count,
        chosen=config.size("num_experts_per_tok"),
        router_norm=norm,
        router=config.linear(f"{name}.router", count, hidden, bias=True),
        renormalise=True,
        norm=norm,
        gate=stacked("gate_up_proj", 2 * inner, hidden, range(0, 2 * inner, 2)),
        up=stacked("gate_up_proj", 2 * inner, hidden, range(1, 2 * inner, 2)),
        down=stacked("down_proj", hidden, inner),
        activation=Activation("clamped", config["swiglu_alpha"], config["swiglu_limit"]),
    )
