"""Gemma 4 Unified's text model: Gemma 4 with neither experts nor inputs for each layer."""

from kvfork.models.families import gemma4
from kvfork.models.families.config import Config
from kvfork.models.spec import ModelSpec

DEFAULTS = {
    "vocab_size": 262_144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
    "num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 262_144,
    "rms_norm_eps": 1e-6, "tie_word_embeddings": True, "rope_parameters": None,
    "hidden_activation": "gelu_pytorch_tanh", "head_dim": 256, "attention_bias": False,
    "layer_types": None, "use_bidirectional_attention": "vision", "sliding_window": 1024,
    "final_logit_softcapping": None, "attention_k_eq_v": False, "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False, "per_layer_config": None, "global_head_dim": 512,
    "num_global_key_value_heads": None,
}  # fmt: skip


def spec(config: Config) -> ModelSpec:
    # Its class in transformers reads neither, whatever a config says.
    config.values |= {"enable_moe_block": False, "hidden_size_per_layer_input": 0}
    return gemma4.spec(config)
