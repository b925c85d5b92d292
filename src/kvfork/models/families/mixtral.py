"""Mixtral: Mistral with experts in every layer."""

from kvfork.models.families import parts, qwen3_moe
from kvfork.models.families.config import Config
from kvfork.models.spec import LayerSpec, ModelSpec

DEFAULTS = {
    "vocab_size": 32_000, "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5, "tie_word_embeddings": False, "rope_parameters": None,
    "hidden_act": "silu", "head_dim": None, "sliding_window": None, "num_local_experts": 8,
    "num_experts_per_tok": 2, "router_jitter_noise": 0.0,  # Only training adds that noise.
}  # fmt: skip


def spec(config: Config) -> ModelSpec:
    rope, count = config.rope(1_000_000.0), config.size("num_experts", config["num_local_experts"])

    def layer(index: int) -> LayerSpec:
        attention = parts.attention(config, index, rope, window=config.window())
        experts = qwen3_moe.experts(config, index, count, width="intermediate_size")
        return parts.layer(config, index, attention, experts)

    return parts.model(config, map(layer, config.layers), rope)
