"""The interface through which a model is put on a backend."""

from collections.abc import Callable
from typing import Protocol

import torch

from kvfork.backends.base import Backend, Model
from kvfork.backends.layout import CacheShape, Layout
from kvfork.backends.runner import Runner
from kvfork.models.spec import ModelSpec


class Platform(Protocol):
    """One kind of backend on one device, before anything is allocated."""

    @property
    def device(self) -> torch.device: ...

    @property
    def keeps_float32(self) -> bool:
        """Whether a native family's activations are float32, whatever its dtype."""

    def weight_bytes(self, spec: ModelSpec, dtype: torch.dtype) -> int: ...

    def layout(self, shape: CacheShape) -> Layout:
        """The cache as this backend stores it, with its padding."""

    def open_native(self, spec: ModelSpec, shape: CacheShape, donor: Model | None = None) -> Runner:
        """A runner on its own decoder, whose weights are still to be loaded, or are a `donor`'s."""

    def open_fallback(self, model: Callable[[Backend], Model], shape: CacheShape) -> Runner:
        """A runner on a model whose layers run in PyTorch, and leave attention to the backend."""
