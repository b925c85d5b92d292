"""GLM-4.5 and its successors: partly rotated heads, a sigmoid router, and shared experts."""

from dataclasses import replace

from kvfork.arguments.checks import integer
from kvfork.models.families import parts, qwen3_moe
from kvfork.models.families.config import MAX_LAYERS, Config
from kvfork.models.spec import ExpertsSpec, LayerSpec, MlpSpec, ModelSpec, SigmoidRouting

DEFAULTS = {
    "vocab_size": 151_552, "hidden_size": 4096, "intermediate_size": 10_944,
    "num_hidden_layers": 46, "num_attention_heads": 96, "num_key_value_heads": 8,
    "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "tie_word_embeddings": False,
    "rope_parameters": None, "hidden_act": "silu", "attention_bias": False, "use_qk_norm": False,
    "first_k_dense_replace": 1, "n_routed_experts": 128, "n_shared_experts": 1,
    "num_experts_per_tok": 8, "moe_intermediate_size": 1408, "routed_scaling_factor": 1.0,
    "norm_topk_prob": True, "n_group": 1, "topk_group": 1, "num_mtp_layers": 1,
}  # fmt: skip


def spec(config: Config) -> ModelSpec:
    rope = config.rope(partial_rotary_factor=0.5)
    bias, norms = config["attention_bias"], config["use_qk_norm"]

    def layer(index: int) -> LayerSpec:
        attention = parts.attention(
            config, index, rope, bias=bias, output_bias=False, head_norms=norms, partial=True
        )
        dense = index < config["first_k_dense_replace"]
        return parts.layer(config, index, attention, *(() if dense else _sparse(config, index)))

    model = parts.model(config, map(layer, config.layers), rope)
    # Layers that guess further tokens are numbered on from the last one.
    guessing = config.get("num_nextn_predict_layers", config.get("num_mtp_layers", 0))
    further = range(integer("num_nextn_predict_layers", guessing, 0, MAX_LAYERS))
    spare = (rf"\blayers\.{len(config.layers) + nth}\." for nth in further)
    return replace(model, unused=(*model.unused, *spare))


def _sparse(config: Config, index: int) -> tuple[MlpSpec, ExpertsSpec]:
    name = f"layers.{index}.mlp"
    count = config.size("num_local_experts", config["n_routed_experts"])
    experts = qwen3_moe.experts(config, index, count)
    sigmoid = SigmoidRouting(
        bias=config.vector(f"{name}.gate.e_score_correction_bias", count),
        scale=config.positive("routed_scaling_factor"),
        epsilon=1e-20,
        groups=_groups(config, experts),
    )
    inner = config.size("n_shared_experts") * experts.up.outputs
    shared = parts.mlp(config, f"{name}.shared_experts", experts.norm, inner, experts.activation)
    return shared, replace(experts, renormalise=bool(config["norm_topk_prob"]), sigmoid=sigmoid)


def _groups(config: Config, experts: ExpertsSpec) -> tuple[int, int] | None:
    count, kept = config.size("n_group"), config.size("topk_group")
    size, over = divmod(experts.count, count)
    if over or size < 2:
        raise ValueError(f"n_group {count} makes no equal groups of two or more experts")
    if kept > count or kept * size < experts.chosen:
        raise ValueError(f"topk_group {kept} of {count} cannot give {experts.chosen} experts")
    return None if kept == count else (count, kept)
