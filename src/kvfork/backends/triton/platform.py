"""Puts a model on the Triton backend, with CUDA graphs or without."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from kvfork.backends.base import Backend, Model
from kvfork.backends.devices import use_threads
from kvfork.backends.layout import CacheShape, Layout
from kvfork.backends.runner import Runner
from kvfork.backends.torch.decoder import TorchDecoder
from kvfork.backends.torch.runner import DeviceRunner
from kvfork.backends.triton.backend import TritonBackend
from kvfork.backends.triton.graphs import GraphedDecoder
from kvfork.backends.triton.lookahead import LookaheadRunner
from kvfork.models.spec import ModelSpec

SPARE_TOKENS = 1024  # Beyond the pool, for steps that run ahead of the scheduler.


@dataclass(frozen=True)
class TritonPlatform:
    device: torch.device
    threads: int | None = None
    graphs: bool = False
    runs_quantised = False
    quantises_cache = False

    def layout(self, shape: CacheShape) -> Layout:
        return shape.layout(spare=self._spare_blocks(shape))  # Heads are padded in registers only.

    def open_tuned(self, spec: ModelSpec, shape: CacheShape, twin: Model | None = None) -> Runner:
        backend = self._open_backend(shape)
        if not self.graphs:
            return DeviceRunner(TorchDecoder(spec, backend, twin), backend, self.threads)
        runner = LookaheadRunner if self._looks_ahead(shape) else DeviceRunner
        return runner(GraphedDecoder(spec, backend, twin), backend, self.threads)

    def open_adapted(self, model: Callable[[Backend], Model], shape: CacheShape) -> Runner:
        backend = self._open_backend(shape)
        return DeviceRunner(model(backend), backend, self.threads)

    def _looks_ahead(self, shape: CacheShape) -> bool:
        return self.graphs and shape.bytes.bounded is None

    def _spare_blocks(self, shape: CacheShape) -> int:
        return SPARE_TOKENS // shape.block_size if self._looks_ahead(shape) else 0

    def _open_backend(self, shape: CacheShape) -> TritonBackend:
        use_threads(self.threads)
        name = "triton-graphs" if self.graphs else "triton"
        return TritonBackend(shape, self.device, name, self._spare_blocks(shape))
