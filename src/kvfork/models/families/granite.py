"""Granite: Llama with factors on its embeddings, scores, residual branches and logits."""

from dataclasses import replace

from kvfork.models.families import parts
from kvfork.models.families.config import Config
from kvfork.models.spec import LayerSpec, ModelSpec

DEFAULTS = {
    "vocab_size": 32_000, "hidden_size": 4096, "intermediate_size": 11_008, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": None, "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6, "tie_word_embeddings": False, "rope_parameters": None,
    "hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "embedding_multiplier": 1.0,
    "attention_multiplier": 1.0, "residual_multiplier": 1.0, "logits_scaling": 1.0,
}  # fmt: skip


def spec(config: Config) -> ModelSpec:
    """Its residual stream is kept divided by the branches' factor, so that they need none.

    Only RMS norms read that stream. They give x / m what they give x, if epsilon is divided by m².
    """
    rope, residual = config.rope(), config.positive("residual_multiplier")
    config.values["rms_norm_eps"] /= residual**2

    def layer(index: int) -> LayerSpec:
        usual = parts.attention(config, index, rope, bias=config["attention_bias"])
        attention = replace(usual, scale=config.positive("attention_multiplier"))
        return parts.layer(config, index, attention, mlp_bias=config["mlp_bias"])

    return replace(
        parts.model(config, map(layer, config.layers), rope),
        embedding_scale=config.positive("embedding_multiplier") / residual,
        logit_scale=1 / config.positive("logits_scaling"),
    )
