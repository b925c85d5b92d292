"""Gemma 3: Gemma 2 with norms on heads, mostly windows, and a rotation for each kind of layer."""

from dataclasses import replace

from kvfork.models.families import gemma2, parts
from kvfork.models.families.config import FULL, SLIDING, Config
from kvfork.models.spec import LayerSpec, ModelSpec

DEFAULTS = {
    "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
    "num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-6, "tie_word_embeddings": True, "rope_parameters": None,
    "hidden_activation": "gelu_pytorch_tanh", "head_dim": 256, "attention_bias": False,
    "layer_types": None, "use_bidirectional_attention": None, "sliding_window": 4096,
    "query_pre_attn_scalar": 256, "attn_logit_softcapping": None, "final_logit_softcapping": None,
}  # fmt: skip


def spec(config: Config) -> ModelSpec:
    """As in transformers, scores have no cap, and inside its wrapper nor have the logits."""
    config.require("use_bidirectional_attention", None, False)
    config.norm_offset = 1.0
    kinds = config.layer_types(config.every(config.size("sliding_window_pattern", 6)))
    full = config.rope_of(FULL, config.get("rope_theta", 1e6), config.get("rope_scaling", {}))
    sliding = config.rope_of(SLIDING, config.get("rope_local_base_freq", 1e4), {})

    def layer(index: int) -> LayerSpec:
        attention = parts.attention(
            config,
            index,
            full if kinds[index] == FULL else sliding,
            window=config.window(kinds[index]),
            bias=config["attention_bias"],
            head_norms=True,
        )
        scale = config["query_pre_attn_scalar"] ** -0.5
        return gemma2.layer(config, index, replace(attention, scale=scale))

    model = gemma2.model(config, list(map(layer, config.layers)), full)
    return model if config.prefix == "model." else replace(model, softcap=None)
