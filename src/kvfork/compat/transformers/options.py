"""The arguments of `generate` that the drop-in cannot honour."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kvfork.models.families import WRAPPERS

_PLAIN_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")
# What selects each of the other modes.
_MODE_OPTIONS = {
    "assisted_generation": "prompt_lookup_num_tokens, assistant_early_exit or use_mtp",
    "constrained_beam_search": "constraints or force_words_ids",
    "contrastive_search": "penalty_alpha",
    "dola_generation": "dola_layers",
    "group_beam_search": "num_beam_groups",
}
_CACHES = ("cache", "past_key_values")
_UNDERSTOOD = ("attention_mask", "position_ids", "logits_to_keep", "use_cache", *_CACHES)
_MODALITIES = ("token_type_ids", "mm_token_type_ids")  # In a wrapper, they are 0 for text.


def check_options(model_type: str, config: Any, model_kwargs: Mapping[str, Any]) -> None:
    mode = config.get_generation_mode().value
    if mode not in _PLAIN_MODES:
        raise _refusal(_MODE_OPTIONS.get(mode, mode))
    for name in ("output_attentions", "output_hidden_states"):
        if getattr(config, name):
            raise _refusal(name)
    if config.cache_implementation == "quantized":
        raise _refusal("cache_implementation='quantized'")
    for name, value in model_kwargs.items():
        if name in _CACHES and value is not None:
            if getattr(value, "_is_user_defined", False) or value.get_seq_length():
                raise _refusal("a cache of the caller's (cache, past_key_values)")
        elif name in _MODALITIES and model_type in WRAPPERS and value is not None:
            if value.any():
                raise _refusal(f"{name} that mark anything but text")
        elif name == "mm_encoder_outputs":  # transformers has encoded any images by now.
            if value:
                raise _refusal(f"{min(value)} inputs")
        elif name not in _UNDERSTOOD and value is not None and value is not False:
            raise _refusal(name)


def count_padding(input_ids: Tensor, model_kwargs: Mapping[str, Any]) -> list[int]:
    """How many tokens of padding each row starts with."""
    mask = model_kwargs.get("attention_mask")
    mask = torch.ones_like(input_ids) if mask is None else mask.to(input_ids)
    if mask.shape != input_ids.shape or not mask.numel():
        raise ValueError("input_ids must have tokens, and attention_mask must have its shape")
    if not mask[:, -1].all() or (mask.diff(dim=1) < 0).any():
        raise _refusal("an attention_mask with padding after a token: use padding_side='left'")
    positions = model_kwargs.get("position_ids")
    if positions is not None and ((positions.to(mask) - mask.cumsum(1) + 1) * mask).any():
        raise _refusal("position_ids that do not count each row's tokens from 0")
    padding: list[int] = (mask == 0).sum(1).tolist()
    return padding


def _refusal(what: str) -> ValueError:
    return ValueError(f"kvfork.hf_generate cannot honour {what}")
