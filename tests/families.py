"""A tiny model of each family, with odd sizes and every setting that changes its arithmetic."""

from copy import deepcopy
from functools import cache
from tempfile import TemporaryDirectory, mkdtemp

from tiny import VOCAB, save_tiny
from transformers import GptOssConfig

_FOLDER = TemporaryDirectory()

ODD = {"hidden_size": 42, "intermediate_size": 53, "num_attention_heads": 6, "head_dim": 10}
GEMMA = {**ODD, "num_hidden_layers": 3, "sliding_window": 11, "query_pre_attn_scalar": 7}
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA3 = {
    **GEMMA,
    "layer_types": [SLIDING, FULL, SLIDING],
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA4 = {
    **ODD, "global_head_dim": 24, "sliding_window": 11, "final_logit_softcapping": 3.0,
    "num_hidden_layers": 5, "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
    "num_kv_shared_layers": 2, "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 7, "vocab_size_per_layer_input": VOCAB,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25,
               "factor": 2.0},
    },
}  # fmt: skip
GEMMA4_MOE = {
    **GEMMA4, "num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1,
    "enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 19,
}  # fmt: skip
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 19}
QWEN3_5 = {
    **ODD, "head_dim": 24, "num_hidden_layers": 3,
    "layer_types": ["linear_attention", FULL, "linear_attention"], "linear_num_key_heads": 2,
    "linear_num_value_heads": 4, "linear_key_head_dim": 9, "linear_value_head_dim": 21,
}  # fmt: skip
LFM2 = {
    **ODD, "num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"], "conv_bias": True,
    "block_multiple_of": 5,
}  # fmt: skip
QWEN3_NEXT = {
    **QWEN3_5, **EXPERTS, "shared_expert_intermediate_size": 23, "mlp_only_layers": [1],
    "norm_topk_prob": False, "linear_num_key_heads": 3, "linear_num_value_heads": 6,
}  # fmt: skip
LFM2_MOE = {
    **ODD, **EXPERTS, "num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"],
    "num_dense_layers": 1, "routed_scaling_factor": 1.5,
}  # fmt: skip
LFM3 = {
    **ODD, "num_hidden_layers": 3, "layer_types": [SLIDING, "conv", FULL], "sliding_window": 11,
    "attention_bias": True, "pad_token_id": 0, "rope_parameters": GEMMA4["rope_parameters"],
}  # fmt: skip
GEMMA4_UNIFIED = {
    **{name: value for name, value in GEMMA4.items() if "per_layer" not in name},
    "num_hidden_layers": 3, "layer_types": [SLIDING, FULL, FULL], "num_kv_shared_layers": 1,
    "attention_k_eq_v": True, "num_global_key_value_heads": 1,
}  # fmt: skip
GLM4_MOE = {
    **ODD, "num_hidden_layers": 3, "head_dim": 12, "attention_bias": True, "use_qk_norm": True,
    "n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3,
    "moe_intermediate_size": 19, "n_shared_experts": 2, "routed_scaling_factor": 2.5,
}  # fmt: skip
OLMO3 = {
    **ODD, "layer_types": [SLIDING, FULL], "sliding_window": 11, "attention_bias": True,
    "rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64},
}  # fmt: skip
GRANITE = {
    **ODD, "embedding_multiplier": 1.5, "attention_multiplier": 0.11, "residual_multiplier": 0.22,
    "logits_scaling": 0.6, "rms_norm_eps": 0.01, "mlp_bias": True,
}  # fmt: skip
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.5, 4.0],
    "long_factor": [2.0, 8.0, 9.0],
}
GROWING = {
    "rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "mscale": 1.0,
    "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3,
}  # fmt: skip
# Older transformers clamp at 7 whatever the config says, so they can judge no other limit.
SWIGLU_LIMIT = 1.0 if hasattr(GptOssConfig, "swiglu_limit") else 7.0

# The model type and the settings of each.
CASES = {
    "llama2": ("llama", {"num_key_value_heads": 4, "shard": "20KB"}),
    "llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", "factor": 8.0, **LLAMA3}}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "odd": ("llama", {"hidden_size": 33, "intermediate_size": 1301, "head_dim": 6,
                      "vocab_size": 331, "num_attention_heads": 3, "num_key_value_heads": 1}),
    "mistral": ("mistral", {"sliding_window": 20}),
    "ministral3": ("ministral3", {**ODD, "rope_parameters": GROWING}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 128, "attention_bias": True}),
    "qwen3_moe": ("qwen3_moe", {**ODD, **EXPERTS, "num_hidden_layers": 3, "mlp_only_layers": [1]}),
    "smollm3": ("smollm3", {**ODD, "no_rope_layer_interval": 2, "pad_token_id": 0,
                            "use_sliding_window": True, "sliding_window": 13}),
    "phi3": ("phi3", {"pad_token_id": 0, "intermediate_size": 53, "partial_rotary_factor": 0.5,
                      "rope_parameters": LONGROPE, "original_max_position_embeddings": 512,
                      "max_position_embeddings": 2048}),
    "gemma2": ("gemma2", {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma4": ("gemma4_text", GEMMA4),
    "gemma4_moe": ("gemma4_text", GEMMA4_MOE),
    "gpt_oss": ("gpt_oss", {**ODD, "sliding_window": 11, "num_local_experts": 5,
                            "num_experts_per_tok": 2, "swiglu_limit": SWIGLU_LIMIT}),
    "qwen3_5": ("qwen3_5_text", QWEN3_5),
    "qwen3_5_moe": ("qwen3_5_moe_text", {**QWEN3_5, **EXPERTS,
                                         "shared_expert_intermediate_size": 23}),
    "lfm2": ("lfm2", LFM2),
    "lfm3": ("lfm3", LFM3),
    "glm4_moe": ("glm4_moe", GLM4_MOE),
    "olmo3": ("olmo3", OLMO3),
    "gemma4_unified": ("gemma4_unified_text", GEMMA4_UNIFIED),
    "granite": ("granite", GRANITE),
    "lfm2_moe": ("lfm2_moe", LFM2_MOE),
    "mixtral": ("mixtral", {**ODD, "sliding_window": 20, "num_local_experts": 5}),
    "qwen3_next": ("qwen3_next", QWEN3_NEXT),
}  # fmt: skip
BEYOND_LLAMA = list(CASES)[list(CASES).index("qwen3_moe") :]
# The costly tests leave out those whose layers only put together what the others' have.
RECOMBINED = ["gemma4_unified", "granite", "lfm2_moe", "mixtral", "qwen3_next"]
DISTINCT = [name for name in BEYOND_LLAMA if name not in RECOMBINED]
RECURRENT = ["qwen3_5", "qwen3_5_moe", "lfm2"]


@cache
def saved(name):
    """The folder of a case. Tests must not change it."""
    kind, settings = CASES[name]
    return save_tiny(mkdtemp(prefix=name, dir=_FOLDER.name), kind, **deepcopy(settings))
