"""SmolLM3: Llama, where some layers do not rotate, and those may have a window."""

from kvfork.models.families import parts
from kvfork.models.families.config import FULL, SLIDING, Config
from kvfork.models.spec import LayerSpec, ModelSpec

DEFAULTS = {
    "vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 11_008,
    "num_hidden_layers": 36, "num_attention_heads": 16, "num_key_value_heads": 4,
    "max_position_embeddings": 32_768, "rms_norm_eps": 1e-6, "tie_word_embeddings": True,
    "rope_parameters": None, "hidden_act": "silu", "attention_bias": False, "mlp_bias": False,
    "no_rope_layers": None, "no_rope_layer_interval": 4, "use_sliding_window": False,
    "sliding_window": None, "layer_types": None,
}  # fmt: skip


def spec(config: Config) -> ModelSpec:
    rope, period = config.rope(2_000_000.0), config.size("no_rope_layer_interval")
    # Despite its name, the list has a 1 for each layer that rotates.
    rotates = config.get("no_rope_layers", [(index + 1) % period for index in config.layers])
    slides = config["use_sliding_window"]
    kinds = config.layer_types(
        [FULL if rotates[i] or not slides else SLIDING for i in config.layers]
    )

    def layer(index: int) -> LayerSpec:
        attention = parts.attention(
            config,
            index,
            rope if rotates[index] else None,
            window=config.window(kinds[index]),
            bias=config["attention_bias"],
        )
        return parts.layer(config, index, attention, mlp_bias=config["mlp_bias"])

    return parts.model(config, map(layer, config.layers), rope)
