"""The attention and mask functions that kvfork registers with transformers."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

NAME = "kvfork"


class AttentionHandler(Protocol):
    """What answers a model's calls during one forward pass."""

    def mask(self, **arguments: Any) -> Tensor | None: ...

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Tensor:
        """Takes and returns [row, head, head size]."""


# Neither the cache nor, in some models, extra keyword arguments reach the attention function.
_handler: ContextVar[AttentionHandler] = ContextVar("handler")


@contextmanager
def handled_by(handler: AttentionHandler) -> Iterator[None]:
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def use_attention(model: nn.Module, name: str) -> None:
    for module in model.modules():
        config = getattr(module, "config", None)
        if config is not None and hasattr(config, "_attn_implementation"):
            config._attn_implementation = name


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **rest: Any
) -> tuple[Tensor, None]:
    q, k, v = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    return _handler.get().attend(q, k, v, attention_mask, **rest)[None].contiguous(), None


def _mask(**arguments: Any) -> Tensor | None:
    return _handler.get().mask(**arguments)


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
