"""Puts a model on the Triton backend, with CUDA graphs or without."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from kvfork.backends.base import Backend, Model
from kvfork.backends.devices import use_threads
from kvfork.backends.layout import CacheShape
from kvfork.backends.runner import Runner
from kvfork.backends.torch.runner import DeviceRunner
from kvfork.backends.triton.backend import TritonBackend
from kvfork.backends.triton.decoder import TritonDecoder
from kvfork.backends.triton.graphs import GraphedDecoder
from kvfork.backends.triton.lookahead import LookaheadRunner
from kvfork.models.spec import ModelSpec

SPARE_SLOTS = 1024  # Beyond the pool, for steps that run ahead of the scheduler.


@dataclass(frozen=True)
class TritonPlatform:
    device: torch.device
    threads: int | None = None
    graphs: bool = False

    def block_bytes(self, shape: CacheShape) -> int:
        return shape.block_bytes  # The kernels pad a head in registers only.

    def spare_blocks(self, block_size: int) -> int:
        return SPARE_SLOTS // block_size if self.graphs else 0

    def open_tuned(self, spec: ModelSpec, shape: CacheShape) -> Runner:
        backend = self._open_backend(shape)
        if self.graphs:
            return LookaheadRunner(GraphedDecoder(spec, backend), backend, self.threads)
        return DeviceRunner(TritonDecoder(spec, backend), backend, self.threads)

    def open_adapted(self, model: Callable[[Backend], Model], shape: CacheShape) -> Runner:
        backend = self._open_backend(shape)
        return DeviceRunner(model(backend), backend, self.threads)

    def _open_backend(self, shape: CacheShape) -> TritonBackend:
        use_threads(self.threads)
        name = "triton-graphs" if self.graphs else "triton"
        return TritonBackend(shape, self.device, name, self.spare_blocks(shape.block_size))
