"""Qwen3: Qwen2 with a norm on each query and key head, in place of the biases."""

from kvfork.models.families import qwen2
from kvfork.models.families.config import Config
from kvfork.models.spec import ModelSpec

DEFAULTS = {
    "vocab_size": 151_936, "hidden_size": 4096, "intermediate_size": 22_016,
    "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
    "max_position_embeddings": 32_768, "rms_norm_eps": 1e-6, "tie_word_embeddings": False,
    "rope_parameters": None, "hidden_act": "silu", "use_sliding_window": False,
    "sliding_window": 4096, "max_window_layers": 28, "layer_types": None, "head_dim": 128,
    "attention_bias": False,
}  # fmt: skip


def spec(config: Config) -> ModelSpec:
    return qwen2.with_windows(config, bias=config["attention_bias"], head_norms=True)
