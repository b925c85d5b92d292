"""Puts a model on the portable backend."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from kvfork.backends.base import Backend, Model
from kvfork.backends.devices import use_threads
from kvfork.backends.layout import CacheShape, Layout
from kvfork.backends.runner import Runner
from kvfork.backends.torch.backend import TorchBackend
from kvfork.backends.torch.decoder import TorchDecoder
from kvfork.models.formats import tensor_bytes, weight_bytes
from kvfork.models.spec import ModelSpec


@dataclass(frozen=True)
class TorchPlatform:
    device: torch.device
    threads: int | None = None
    keeps_float32 = False

    def weight_bytes(self, spec: ModelSpec, dtype: torch.dtype) -> int:
        return weight_bytes(spec, dtype.itemsize, tensor_bytes)

    def layout(self, shape: CacheShape) -> Layout:
        return shape.layout()

    def open_native(self, spec: ModelSpec, shape: CacheShape, donor: Model | None = None) -> Runner:
        return self._open(partial(TorchDecoder, spec, donor=donor), shape)

    def open_fallback(self, model: Callable[[Backend], Model], shape: CacheShape) -> Runner:
        return self._open(model, shape)

    def _open(self, model: Callable[[TorchBackend], Model], shape: CacheShape) -> Runner:
        use_threads(self.threads)
        backend = TorchBackend(shape, self.device)
        return Runner(model(backend), backend, self.threads)
