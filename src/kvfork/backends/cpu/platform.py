"""Puts a model on the native backend."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from kvfork.backends.base import Backend, Model
from kvfork.backends.cpu.backend import PANEL, NativeBackend
from kvfork.backends.cpu.decoder import NativeDecoder
from kvfork.backends.devices import use_threads
from kvfork.backends.layout import CacheShape, Layout
from kvfork.backends.runner import Runner
from kvfork.models.formats import native_bytes, weight_bytes
from kvfork.models.spec import ModelSpec


@dataclass(frozen=True)
class NativePlatform:
    isa: str
    threads: int | None = None
    keeps_float32 = True

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def weight_bytes(self, spec: ModelSpec, dtype: torch.dtype) -> int:
        return weight_bytes(spec, dtype.itemsize, native_bytes)

    def layout(self, shape: CacheShape) -> Layout:
        return shape.layout(PANEL)

    def open_native(self, spec: ModelSpec, shape: CacheShape, donor: Model | None = None) -> Runner:
        assert donor is None, "packed weights belong to one decoder"
        backend = NativeBackend(shape, self.isa, self.threads)
        return Runner(NativeDecoder(spec, backend), backend, uses_torch=False)

    def open_fallback(self, model: Callable[[Backend], Model], shape: CacheShape) -> Runner:
        use_threads(self.threads)
        # The layers run on PyTorch's threads, and both pools spin while they wait.
        backend = NativeBackend(shape, self.isa, max(1, torch.get_num_threads() // 2))
        return Runner(model(backend), backend, self.threads)
