"""A tiny model of each family, with only such settings as a GGUF file can hold."""

from families import CASES, EXPERTS, FULL, GEMMA4, GEMMA4_MOE, GROWING, QWEN3_5, SLIDING

# Matrices are whole blocks wide, so that they can be quantised.
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 16}
_EXPERTS = {**EXPERTS, "moe_intermediate_size": 32}
_GEMMA = {"sliding_window": 11, "head_dim": 32, "query_pre_attn_scalar": 32}
_GEMMA4 = {
    "global_head_dim": 32,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 2e4},
        FULL: {"rope_type": "proportional", "rope_theta": 1e3, "partial_rotary_factor": 0.25},
    },
}
_QWEN3_5 = {**QWEN3_5, **SIZES, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
_LONGROPE = {
    "rope_type": "longrope", "short_factor": [1.0, 1.5, 4.0, 5.0], "long_factor": [9.0] * 4,
}  # fmt: skip

# The model type, llama.cpp's architecture, and the settings of each.
GGUF_CASES = {
    name: (kind, architecture, {**SIZES, "pad_token_id": 0, **settings})
    for name, (kind, architecture, settings) in {
        "llama3": ("llama", "llama", CASES["llama3"][1]),
        "biased": ("llama", "llama", CASES["biased"][1] | CASES["linear"][1]),
        "mistral": ("mistral", "llama", {"sliding_window": None}),
        "ministral3": ("ministral3", "mistral3", {
            "rope_parameters": GROWING | {"original_max_position_embeddings": 16, "factor": 32.0},
        }),
        "smollm3": ("smollm3", "smollm3", {"num_hidden_layers": 4}),
        "qwen2": ("qwen2", "qwen2", CASES["yarn"][1]),
        "qwen3": ("qwen3", "qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
        "qwen3_moe": ("qwen3_moe", "qwen3moe", {**_EXPERTS, "norm_topk_prob": True}),
        "qwen3_5": ("qwen3_5_text", "qwen35", _QWEN3_5),
        "qwen3_5_moe": ("qwen3_5_moe_text", "qwen35moe", {
            **_QWEN3_5, **_EXPERTS, "shared_expert_intermediate_size": 64,
        }),
        "phi3": ("phi3", "phi3", {
            "partial_rotary_factor": 0.5, "rope_parameters": _LONGROPE, "sliding_window": 13,
            "original_max_position_embeddings": 512, "max_position_embeddings": 2048,
        }),
        "gemma2": ("gemma2", "gemma2", {
            **_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0,
        }),
        "gemma3": ("gemma3_text", "gemma3", {
            **_GEMMA, "num_hidden_layers": 6, "rope_scaling": CASES["gemma3"][1]["rope_scaling"],
        }),
        "gemma4": ("gemma4_text", "gemma4", {
            **GEMMA4, **SIZES, **_GEMMA4, "hidden_size_per_layer_input": 32,
        }),
        "gemma4_moe": ("gemma4_text", "gemma4", {
            **GEMMA4_MOE, **SIZES, **_GEMMA4, "moe_intermediate_size": 32,
        }),
        "gpt_oss": ("gpt_oss", "gpt-oss", {
            "sliding_window": 11, "num_local_experts": 5, "num_experts_per_tok": 2,
        }),
        "lfm2": ("lfm2", "lfm2", {
            "num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"], "block_multiple_of": 32,
        }),
    }.items()
}  # fmt: skip
