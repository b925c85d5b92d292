"""Qwen3.5 with experts, and one more that every token uses."""

from dataclasses import replace

from kvfork.models.families import parts, qwen3_5, qwen3_moe
from kvfork.models.families.config import Config
from kvfork.models.spec import ExpertsSpec, MlpSpec, ModelSpec

DEFAULTS = {
    "vocab_size": 248_320, "hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16,
    "num_key_value_heads": 2, "max_position_embeddings": 32_768, "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False, "rope_parameters": None, "hidden_act": "silu", "head_dim": 256,
    "attention_bias": False, "layer_types": None, "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
    "linear_num_value_heads": 32, "num_experts": 256, "num_experts_per_tok": 8,
    "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
}  # fmt: skip


def spec(config: Config) -> ModelSpec:
    return qwen3_5.hybrid(config, qwen3_5.delta_rule, feed_forward)


def feed_forward(config: Config, index: int) -> tuple[MlpSpec, ExpertsSpec]:
    name = f"layers.{index}.mlp.shared_expert"
    experts = qwen3_moe.experts(config, index, config.size("num_experts"))
    inner = config.size("shared_expert_intermediate_size")
    shared = parts.mlp(config, name, experts.norm, inner, experts.activation)
    return replace(shared, output_gate=config.linear(f"{name}_gate", 1, config.hidden)), experts
