"""Phi-3 and Phi-4: Llama with fused tensors, and perhaps only part of each head rotated."""

from dataclasses import replace

from kvfork.models.families import parts
from kvfork.models.families.config import Config
from kvfork.models.spec import LayerSpec, LinearSpec, MlpSpec, ModelSpec

DEFAULTS = {
    "vocab_size": 32_064, "hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": None, "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5, "tie_word_embeddings": False, "rope_parameters": None,
    "hidden_act": "silu", "original_max_position_embeddings": 4096, "sliding_window": None,
}  # fmt: skip


def spec(config: Config) -> ModelSpec:
    rope, hidden, inner = config.rope(), config.hidden, config.size("intermediate_size")
    if rope["rope_type"] in ("su", "yarn"):  # Its earlier names.
        rope["rope_type"] = "longrope"

    def layer(index: int) -> LayerSpec:
        name = f"layers.{index}"
        attention = parts.attention(config, index, rope, window=config.window(), partial=True)
        queries, keys = attention.query.outputs, attention.kv_heads * attention.head_size
        query, key, value = fused(f"{name}.self_attn.qkv_proj", queries, keys, keys)
        gate, up = fused(f"{name}.mlp.gate_up_proj", inner, inner)
        down = config.linear(f"{name}.mlp.down_proj", hidden, inner)
        mlp = MlpSpec(parts.feed_forward_norm(config, index), gate, up, down, config.activation())
        attention = replace(attention, query=query, key=key, value=value)
        return parts.layer(config, index, attention, mlp)

    def fused(name: str, *sizes: int) -> list[LinearSpec]:
        rows = (range(sum(sizes[:at]), sum(sizes[: at + 1])) for at in range(len(sizes)))
        return [config.linear(name, sum(sizes), hidden, part=part) for part in rows]

    return parts.model(config, map(layer, config.layers), rope)
