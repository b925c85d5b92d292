"""Llama and SmolLM2."""

from kvfork.models.families import parts
from kvfork.models.families.config import Config
from kvfork.models.spec import LayerSpec, ModelSpec

DEFAULTS = {
    "vocab_size": 32_000, "hidden_size": 4096, "intermediate_size": 11_008, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": None, "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6, "tie_word_embeddings": False, "rope_parameters": None,
    "hidden_act": "silu", "head_dim": None, "attention_bias": False, "mlp_bias": False,
}  # fmt: skip


def spec(config: Config) -> ModelSpec:
    rope = config.rope()

    def layer(index: int) -> LayerSpec:
        attention = parts.attention(config, index, rope, bias=config["attention_bias"])
        return parts.layer(config, index, attention, mlp_bias=config["mlp_bias"])

    return parts.model(config, map(layer, config.layers), rope)
