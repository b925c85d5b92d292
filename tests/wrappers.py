"""A tiny model of each wrapper: a case of `families`, beside the towers that kvfork leaves out."""

from copy import deepcopy

import torch
from families import CASES, ODD
from tiny import SIZES, randomise
from transformers import AutoConfig, AutoModelForImageTextToText

_TOWER = {"hidden_size": 16, "intermediate_size": 8}
_SIGLIP = {**_TOWER, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}
_QWEN = {**_TOWER, "depth": 1, "num_heads": 2, "out_hidden_size": 42, "patch_size": 2}
_PATCHES = {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 8, "output_proj_dims": 16}
_LFM3 = {**_SIGLIP, "num_key_value_heads": 2}
_AUDIO = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def _sections(settings, *sections):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    return settings | {"rope_parameters": rope}


# The type and settings of the text model, and the wrapper's own settings.
WRAPPED = {
    "gemma3": (*CASES["gemma3"], {"vision_config": _SIGLIP | {"image_size": 32}}),
    "gemma4": (*CASES["gemma4"], {"vision_config": _SIGLIP, "audio_config": _AUDIO}),
    "lfm2_vl": (*CASES["lfm2"], {"vision_config": _SIGLIP, "projector_hidden_size": 8}),
    "gemma4_unified": (*CASES["gemma4_unified"], {"vision_config": _PATCHES, "audio_config": {}}),
    "lfm3_vl": (*CASES["lfm3"], {"vision_config": _LFM3, "projector_hidden_size": 8}),
    "mistral3": (*CASES["ministral3"], {"vision_config": _SIGLIP, "tie_word_embeddings": False}),
    "qwen3_5": ("qwen3_5_text", _sections(CASES["qwen3_5"][1], 1, 1, 1), {"vision_config": _QWEN}),
    "qwen3_5_moe": (
        "qwen3_5_moe_text", _sections(CASES["qwen3_5_moe"][1], 1, 1, 1), {"vision_config": _QWEN}
    ),
    "qwen3_vl": (
        "qwen3_vl_text", _sections(ODD, 2, 2, 1),
        {"vision_config": _QWEN | {"deepstack_visual_indexes": [0]}, "tie_word_embeddings": True},
    ),
}  # fmt: skip


def build_wrapper(kind, **more):
    """`more` are settings of the text model."""
    text_kind, text, settings = deepcopy(WRAPPED[kind])
    text = {"model_type": text_kind, **SIZES, "pad_token_id": 0, **text, **more}
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(
        AutoConfig.for_model(kind, text_config=text, **settings),
        attn_implementation="eager",
        experts_implementation="eager",
    )
    randomise(model)
    return model.eval()
