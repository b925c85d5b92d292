"""Tiny models whose files depend on no library's version or random numbers."""

import json
from hashlib import shake_256
from math import prod
from string import ascii_lowercase, digits

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL = ["<s>", "</s>"]
WORDS = [*SPECIAL, *ascii_lowercase, *digits, *".,:?ĠĊ", "th", "in", "an", "er"]
HIDDEN, INNER, LAYERS, HEADS, KV_HEADS, HEAD_SIZE = 64, 96, 2, 4, 2, 16
TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}: {{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float32",
    "vocab_size": len(WORDS),
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "max_position_embeddings": 1024,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
LAYER = {
    "input_layernorm": (HIDDEN,),
    "self_attn.q_proj": (HEADS * HEAD_SIZE, HIDDEN),
    "self_attn.k_proj": (KV_HEADS * HEAD_SIZE, HIDDEN),
    "self_attn.v_proj": (KV_HEADS * HEAD_SIZE, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HEADS * HEAD_SIZE),
    "post_attention_layernorm": (HIDDEN,),
    "mlp.gate_proj": (INNER, HIDDEN),
    "mlp.up_proj": (INNER, HIDDEN),
    "mlp.down_proj": (HIDDEN, INNER),
}
SHAPES = {
    "model.embed_tokens": (len(WORDS), HIDDEN),
    **{f"model.layers.{i}.{name}": shape for i in range(LAYERS) for name, shape in LAYER.items()},
    "model.norm": (HIDDEN,),
    "lm_head": (len(WORDS), HIDDEN),
}
LFM2_LAYER = {
    "operator_norm": (HIDDEN,),
    "ffn_norm": (HIDDEN,),
    "feed_forward.w1": (INNER, HIDDEN),
    "feed_forward.w2": (HIDDEN, INNER),
    "feed_forward.w3": (INNER, HIDDEN),
}
LFM2_SHAPES = {
    **{name: SHAPES[name] for name in ("model.embed_tokens", "lm_head")},
    **{f"model.layers.{i}.{name}": shape for i in (0, 1) for name, shape in LFM2_LAYER.items()},
    "model.embedding_norm": (HIDDEN,),
    "model.layers.0.conv.conv": (HIDDEN, 1, 3),
    "model.layers.0.conv.in_proj": (3 * HIDDEN, HIDDEN),
    "model.layers.0.conv.out_proj": (HIDDEN, HIDDEN),
    **{f"model.layers.1.self_attn.{x}_proj": LAYER[f"self_attn.{x}_proj"] for x in "qkv"},
    **{f"model.layers.1.self_attn.{x}_layernorm": (HEAD_SIZE,) for x in "qk"},
    "model.layers.1.self_attn.out_proj": LAYER["self_attn.o_proj"],
}
# By kind of cache: what its config changes, and its tensors.
KINDS = {
    "full": ({}, SHAPES),
    "windowed": (
        {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 9},
        SHAPES,
    ),
    "recurrent": (
        {
            "architectures": ["Lfm2ForCausalLM"], "model_type": "lfm2",
            "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False,
        },
        LFM2_SHAPES,
    ),
}  # fmt: skip


def weights_of(name, shape):
    """Multiples of 1/512 within a quarter of 0, or of 1 in a norm: exact in float32."""
    noise = np.frombuffer(shake_256(name.encode()).digest(prod(shape)), np.int8).reshape(shape)
    return (noise / 512 + ("norm" in name)).astype(np.float32)


def save_checkpoint(folder, kind="full"):
    changed, shapes = KINDS[kind]
    tensors = {f"{name}.weight": weights_of(name, shape) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    merges = [tuple(word) for word in WORDS[len(SPECIAL) :] if len(word) == 2]
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(WORDS)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(CONFIG | changed))
    return str(folder.resolve())
