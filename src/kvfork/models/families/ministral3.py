"""Ministral 3: Mistral with queries that grow in steps along the sequence."""

from dataclasses import replace

from kvfork.models.families import parts
from kvfork.models.families.config import Config
from kvfork.models.spec import LayerSpec, ModelSpec

DEFAULTS = {
    "vocab_size": 131_072, "hidden_size": 4096, "intermediate_size": 14_336,
    "num_hidden_layers": 34, "num_attention_heads": 32, "num_key_value_heads": 8,
    "max_position_embeddings": 262_144, "rms_norm_eps": 1e-5, "tie_word_embeddings": False,
    "hidden_act": "silu", "head_dim": 128, "sliding_window": None,
    "rope_parameters": {
        "type": "yarn", "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 16_384, "llama_4_scaling_beta": 0.1,
    },
}  # fmt: skip


def spec(config: Config) -> ModelSpec:
    rope = config.rope()
    growth = rope.pop("llama_4_scaling_beta"), rope["original_max_position_embeddings"]

    def layer(index: int) -> LayerSpec:
        attention = parts.attention(config, index, rope, window=config.window())
        return parts.layer(config, index, replace(attention, query_growth=growth))

    return parts.model(config, map(layer, config.layers), rope)
