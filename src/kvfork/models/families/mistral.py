"""Mistral: Llama with no biases, and one window for every layer."""

from kvfork.models.families import parts
from kvfork.models.families.config import Config
from kvfork.models.spec import ModelSpec

DEFAULTS = {
    "vocab_size": 32_000, "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-6, "tie_word_embeddings": False, "rope_parameters": None,
    "hidden_act": "silu", "head_dim": None, "sliding_window": 4096,
}  # fmt: skip


def spec(config: Config) -> ModelSpec:
    config.require("layer_types", None)  # transformers reads such a config as a `ministral`.
    rope, window = config.rope(), config.window()
    mixers = (parts.attention(config, index, rope, window=window) for index in config.layers)
    return parts.model(config, (parts.layer(config, *one) for one in enumerate(mixers)), rope)
