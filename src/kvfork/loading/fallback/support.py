"""Refuses a model that the fallback cannot run, before any weight is read where that shows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING, PreTrainedConfig

from kvfork.loading.fallback.probe import ropes_of
from kvfork.loading.weights.live import class_for
from kvfork.models.classifier import classifies

_LAYER_TYPES = ("attention", "full_attention", "sliding_attention")
_RECURRENT = ("state_size", "mamba_d_state", "lru_width", "rescale_every", "chunkwise_kernel")


@contextmanager
def refusing(model_type: str, not_native: str | None) -> Iterator[None]:
    """Whatever goes wrong inside a model's own code means that it cannot run here.

    `not_native` is why its family did not take it, if it has one.
    """
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = str(error) if type(error) is ValueError else f"it fails with {error!r}"
        if not_native:
            cause = f"{not_native}. Nor can the transformers fallback run it: {cause}"
        raise ValueError(f"model_type {model_type!r} is not supported: {cause}") from error


def supported_class(config: PreTrainedConfig, architecture: str, model_class: Any) -> Any:
    """`model_class`, or transformers' own for the config if that is None."""
    masked, causal = (
        type(config) in one for one in (MODEL_FOR_MASKED_LM_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING)
    )
    # BERT and its like are listed as both, and a setting chooses.
    encodes = masked and not (causal and getattr(config, "is_decoder", False))
    if classifies(architecture) and encodes and not config.is_encoder_decoder:
        raise ValueError(
            f"{architecture} is an encoder: each token sees later ones, so no cache can be shared"
        )
    model_class = model_class or class_for(config, architecture)
    check_config(config, model_class)
    return model_class


def check_config(config: PreTrainedConfig, model_class: Any) -> None:
    text = config.get_text_config(decoder=True)
    if config.is_encoder_decoder:
        raise ValueError("it is an encoder-decoder")
    if not getattr(text, "is_causal", True):
        raise ValueError("is_causal is false")
    if getattr(text, "alibi", False):
        raise ValueError("ALiBi (alibi) adds a bias to the attention scores")
    for kind in getattr(text, "layer_types", None) or ():
        if kind not in _LAYER_TYPES:
            raise ValueError(f"it has layers of type {kind}")
    for name in _RECURRENT:
        if getattr(text, name, None) and not getattr(text, "layer_types", None):
            raise ValueError(f"it has recurrent layers: its config sets {name}")
    for rope in ropes_of(text):
        if "dynamic" in (kind := rope["rope_type"]):
            raise ValueError(f"rope_type {kind!r} changes with the sequence's length")
    if not model_class._can_set_attn_implementation():
        raise ValueError("its attention does not go through AttentionInterface")
