"""Qwen2: Llama with biased queries, keys and values, and a window in some layers."""

from typing import Any

from kvfork.models.families import parts
from kvfork.models.families.config import FULL, SLIDING, Config
from kvfork.models.spec import LayerSpec, ModelSpec

DEFAULTS = {
    "vocab_size": 151_936, "hidden_size": 4096, "intermediate_size": 22_016,
    "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
    "max_position_embeddings": 32_768, "rms_norm_eps": 1e-6, "tie_word_embeddings": False,
    "rope_parameters": None, "hidden_act": "silu", "use_sliding_window": False,
    "sliding_window": 4096, "max_window_layers": 28, "layer_types": None,
}  # fmt: skip


def spec(config: Config) -> ModelSpec:
    return with_windows(config, bias=True, output_bias=False)


def with_windows(config: Config, **options: Any) -> ModelSpec:
    """`options` are for each layer's attention."""
    rope, window = config.rope(), config.window() if config["use_sliding_window"] else None
    first = config["max_window_layers"]
    kinds = config.layer_types([SLIDING if window and i >= first else FULL for i in config.layers])

    def layer(index: int) -> LayerSpec:
        its = window if kinds[index] == SLIDING else None
        attention = parts.attention(config, index, rope, window=its, **options)
        return parts.layer(config, index, attention)

    return parts.model(config, map(layer, config.layers), rope)
