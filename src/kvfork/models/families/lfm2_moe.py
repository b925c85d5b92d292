"""LFM2 with experts after its first layers, which a sigmoid and a bias choose."""

from dataclasses import replace

from kvfork.models.families import lfm2, parts
from kvfork.models.families.config import Config
from kvfork.models.spec import Activation, ExpertsSpec, MlpSpec, ModelSpec, SigmoidRouting

DEFAULTS = {
    "vocab_size": 65_536, "hidden_size": 2048, "intermediate_size": 7168, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 128_000,
    "tie_word_embeddings": True, "rope_parameters": None, "norm_eps": 1e-5, "layer_types": None,
    "conv_L_cache": 3, "conv_bias": False, "num_dense_layers": 2, "num_experts": 32,
    "num_experts_per_tok": 4, "moe_intermediate_size": 1792, "use_expert_bias": True,
    "routed_scaling_factor": 1.0, "norm_topk_prob": True,
}  # fmt: skip


def spec(config: Config) -> ModelSpec:
    def feed_forward(index: int) -> MlpSpec | ExpertsSpec:
        if index < config["num_dense_layers"]:
            return lfm2.mlp(config, index, config.size("intermediate_size"))
        return _experts(config, index)

    return lfm2.hybrid(config, [], feed_forward)  # Its `layer_types` has no default.


def _experts(config: Config, index: int) -> ExpertsSpec:
    name, norm = f"layers.{index}.feed_forward", config.norm(f"layers.{index}.ffn_norm")
    count, chosen = config.size("num_experts"), config.size("num_experts_per_tok")
    router = config.linear(f"{name}.gate", count, config.hidden)
    bias = config.vector(f"{name}.expert_bias", count) if config["use_expert_bias"] else None
    return replace(
        parts.experts(config, f"{name}.experts", norm, router, chosen, Activation("silu")),
        renormalise=bool(config["norm_topk_prob"]),
        sigmoid=SigmoidRouting(bias, config.positive("routed_scaling_factor"), epsilon=1e-6),
    )
