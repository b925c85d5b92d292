"""Qwen3 with experts in some or all layers."""

from dataclasses import replace

from kvfork.models.families import parts
from kvfork.models.families.config import Config
from kvfork.models.spec import ExpertsSpec, LayerSpec, ModelSpec

DEFAULTS = {
    "vocab_size": 151_936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
    "num_attention_heads": 32, "num_key_value_heads": 4, "max_position_embeddings": 32_768,
    "rms_norm_eps": 1e-6, "tie_word_embeddings": False, "rope_parameters": None,
    "hidden_act": "silu", "attention_bias": False, "use_sliding_window": False,
    "sliding_window": 4096, "num_experts": 128, "num_experts_per_tok": 8,
    "moe_intermediate_size": 768, "norm_topk_prob": False, "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}  # fmt: skip


def spec(config: Config) -> ModelSpec:
    rope, window = config.rope(), config.window() if config["use_sliding_window"] else None
    bias, count = config["attention_bias"], config.get("num_local_experts", config["num_experts"])

    def layer(index: int) -> LayerSpec:
        attention = parts.attention(config, index, rope, window=window, bias=bias, head_norms=True)
        if not count or is_dense(config, index):
            return parts.layer(config, index, attention)
        sparse = replace(experts(config, index, count), renormalise=config["norm_topk_prob"])
        return parts.layer(config, index, attention, sparse)

    return parts.model(config, map(layer, config.layers), rope)


def is_dense(config: Config, index: int) -> bool:
    step = config.size("decoder_sparse_step")
    return (index + 1) % step > 0 or index in config.get("mlp_only_layers", ())


def experts(
    config: Config, index: int, count: int, width: str = "moe_intermediate_size"
) -> ExpertsSpec:
    name, norm = f"layers.{index}.mlp", parts.feed_forward_norm(config, index)
    router = config.linear(f"{name}.gate", count, config.hidden)
    chosen, activation = config.size("num_experts_per_tok"), config.activation()
    return parts.experts(config, f"{name}.experts", norm, router, chosen, activation, width)
