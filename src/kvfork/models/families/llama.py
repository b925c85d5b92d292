"""Llama, and the layers and tensor names that other families take from it."""

from collections.abc import Sequence

from transformers import PreTrainedConfig

from kvfork.models.families.config import check_decoder, read_heads, read_rotary, require
from kvfork.models.spec import AttentionSpec, LayerSpec, LinearSpec, MlpSpec, ModelSpec, NormSpec


def spec(config: PreTrainedConfig) -> ModelSpec:
    bias = config.attention_bias
    return llama_like(config, qkv_bias=bias, output_bias=bias, mlp_bias=config.mlp_bias)


def llama_like(
    config: PreTrainedConfig,
    *,
    windows: Sequence[int | None] | None = None,
    qkv_bias: bool = False,
    output_bias: bool = False,
    mlp_bias: bool = False,
    head_norms: bool = False,
) -> ModelSpec:
    check_decoder(config)
    require("hidden_act", config.hidden_act, ("silu", "swish"))
    hidden, inner, vocab = config.hidden_size, config.intermediate_size, config.vocab_size
    heads, kv_heads, head_size = read_heads(config)
    rotary = read_rotary(config, head_size)

    def linear(name: str, outputs: int, inputs: int, bias: bool = False) -> LinearSpec:
        return LinearSpec(f"{name}.weight", outputs, inputs, f"{name}.bias" if bias else None)

    def norm(name: str, size: int = hidden) -> NormSpec:
        return NormSpec(f"{name}.weight", size, config.rms_norm_eps)

    def attention(name: str, window: int | None) -> AttentionSpec:
        return AttentionSpec(
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            query=linear(f"{name}.q_proj", heads * head_size, hidden, qkv_bias),
            key=linear(f"{name}.k_proj", kv_heads * head_size, hidden, qkv_bias),
            value=linear(f"{name}.v_proj", kv_heads * head_size, hidden, qkv_bias),
            output=linear(f"{name}.o_proj", hidden, heads * head_size, output_bias),
            rotary=rotary,
            window=window,
            query_norm=norm(f"{name}.q_norm", head_size) if head_norms else None,
            key_norm=norm(f"{name}.k_norm", head_size) if head_norms else None,
        )

    def layer(index: int) -> LayerSpec:
        name = f"model.layers.{index}"
        return LayerSpec(
            attention_norm=norm(f"{name}.input_layernorm"),
            attention=attention(f"{name}.self_attn", windows[index] if windows else None),
            mlp_norm=norm(f"{name}.post_attention_layernorm"),
            mlp=MlpSpec(
                gate=linear(f"{name}.mlp.gate_proj", inner, hidden, mlp_bias),
                up=linear(f"{name}.mlp.up_proj", inner, hidden, mlp_bias),
                down=linear(f"{name}.mlp.down_proj", hidden, inner, mlp_bias),
            ),
        )

    return ModelSpec(
        embedding=linear("model.embed_tokens", vocab, hidden),
        layers=tuple(map(layer, range(config.num_hidden_layers))),
        norm=norm("model.norm"),
        head=linear("lm_head", vocab, hidden),
        tied=config.tie_word_embeddings,
        context=config.max_position_embeddings,
        unused=("rotary_emb.inv_freq",),
    )
