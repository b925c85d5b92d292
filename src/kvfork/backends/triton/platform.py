"""Puts a model on the Triton backend, with CUDA graphs or without."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from kvfork.backends.base import Backend, Model
from kvfork.backends.devices import selected, use_threads, whole_device
from kvfork.backends.layout import CacheShape, Layout
from kvfork.backends.runner import Runner
from kvfork.backends.torch.decoder import TorchDecoder
from kvfork.backends.triton.backend import TritonBackend
from kvfork.backends.triton.graphs import GraphedDecoder, GraphRunner
from kvfork.backends.triton.tuning import tune
from kvfork.models.formats import tensor_bytes, weight_bytes
from kvfork.models.spec import ModelSpec


@dataclass(frozen=True)
class TritonPlatform:
    device: torch.device
    threads: int | None = None
    graphs: bool = False
    one_tile: bool = False  # For each kind of work, whatever the batch: slower, but surely alike.
    keeps_float32 = False

    def weight_bytes(self, spec: ModelSpec, dtype: torch.dtype) -> int:
        return weight_bytes(spec, dtype.itemsize, tensor_bytes)

    def layout(self, shape: CacheShape) -> Layout:
        return shape.layout()  # Heads are padded in registers only.

    def open_native(self, spec: ModelSpec, shape: CacheShape, donor: Model | None = None) -> Runner:
        backend = self._open_backend(shape)
        model = (GraphedDecoder if self.graphs else TorchDecoder)(spec, backend, donor)
        if self.device.type == "cuda" and not self.one_tile:
            with whole_device, selected(self.device):
                products = model.weights.products.values()
                backend.operators.tiles = tune(products, backend.chip, self.device)
        return (GraphRunner if self.graphs else Runner)(model, backend, self.threads)

    def open_fallback(self, model: Callable[[Backend], Model], shape: CacheShape) -> Runner:
        backend = self._open_backend(shape)
        return Runner(model(backend), backend, self.threads)

    def _open_backend(self, shape: CacheShape) -> TritonBackend:
        use_threads(self.threads)
        name = "triton-graphs" if self.graphs else "triton"
        return TritonBackend(shape, self.device, name, self.one_tile)
