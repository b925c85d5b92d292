"""Qwen3-Next: Qwen3.5 with experts, whose delta rules have their projections in two tensors."""

from dataclasses import replace
from itertools import accumulate, pairwise

from kvfork.models.families import qwen3_5, qwen3_5_moe, qwen3_moe
from kvfork.models.families.config import Config
from kvfork.models.spec import DeltaRuleSpec, ExpertsSpec, LinearSpec, MlpSpec, ModelSpec

DEFAULTS = {
    "vocab_size": 151_936, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 48,
    "num_attention_heads": 16, "num_key_value_heads": 2, "max_position_embeddings": 32_768,
    "rms_norm_eps": 1e-6, "tie_word_embeddings": False, "rope_parameters": None,
    "hidden_act": "silu", "head_dim": 256, "attention_bias": False, "layer_types": None,
    "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "linear_num_key_heads": 16, "linear_num_value_heads": 32, "num_experts": 512,
    "num_experts_per_tok": 10, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    "norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": None,
}  # fmt: skip


def spec(config: Config) -> ModelSpec:
    return qwen3_5.hybrid(config, _delta_rule, _feed_forward)


def _feed_forward(config: Config, index: int) -> tuple[MlpSpec | ExpertsSpec, ...]:
    if not config["num_experts"] or qwen3_moe.is_dense(config, index):
        return ()
    shared, experts = qwen3_5_moe.feed_forward(config, index)
    return shared, replace(experts, renormalise=bool(config["norm_topk_prob"]))


def _delta_rule(config: Config, index: int) -> DeltaRuleSpec:
    """Both tensors go key head by key head, each with the value heads that use it.

    in_proj_qkvz:  | q0 | k0 | v0 v1 | gate0 gate1 | q1 | k1 | v2 v3 | gate2 gate3 | ...
    in_proj_ba:    | beta0 beta1 | decay0 decay1 | beta2 beta3 | decay2 decay3 | ...
    """
    usual = qwen3_5.delta_rule(config, index)
    heads, keys, group = usual.key_heads, usual.key_size, usual.value_heads // usual.key_heads

    def rows(*sizes: int) -> list[tuple[range, ...]]:
        """For each of a key head's parts, where all key heads have theirs."""
        starts = range(0, heads * sum(sizes), sum(sizes))
        bounds = pairwise(accumulate(sizes, initial=0))
        return [tuple(range(at + first, at + end) for at in starts) for first, end in bounds]

    def linears(tensor: str, *parts: tuple[range, ...]) -> list[LinearSpec]:
        name = f"layers.{index}.linear_attn.{tensor}"
        outputs = sum(len(run) for part in parts for run in part)
        return [config.linear(name, outputs, config.hidden, part=part) for part in parts]

    q, k, v, gates = rows(keys, keys, group * usual.value_size, group * usual.value_size)
    query_key_value, gate = linears("in_proj_qkvz", q + k + v, gates)
    beta, decay = linears("in_proj_ba", *rows(group, group))
    return replace(usual, query_key_value=query_key_value, gate=gate, beta=beta, decay=decay)
