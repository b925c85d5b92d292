"""The text model of Qwen3-VL: Qwen3 with no windows."""

from kvfork.models.families import parts
from kvfork.models.families.config import Config
from kvfork.models.spec import ModelSpec

DEFAULTS = {
    "vocab_size": 151_936, "hidden_size": 4096, "intermediate_size": 22_016,
    "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
    "max_position_embeddings": 128_000, "rms_norm_eps": 1e-6, "tie_word_embeddings": False,
    "rope_parameters": None, "hidden_act": "silu", "head_dim": 128, "attention_bias": False,
}  # fmt: skip


def spec(config: Config) -> ModelSpec:
    rope, bias = config.rope(500_000.0), config["attention_bias"]
    mixers = (parts.attention(config, i, rope, bias=bias, head_norms=True) for i in config.layers)
    return parts.model(config, (parts.layer(config, *one) for one in enumerate(mixers)), rope)
