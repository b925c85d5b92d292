"""The C++ kernels as a backend."""

import os
from importlib import import_module
from typing import Any

import numpy as np
import torch

from kvfork.backends.base import AttentionParams
from kvfork.backends.batch import Batch
from kvfork.backends.layout import CacheShape
from kvfork.backends.machine import default_threads
from kvfork.core.step import Copy
from kvfork.sampling.draw import Draw, Pick


def instruction_sets() -> list[str]:
    """Those that are built and that this processor runs, the best first; or `KVFORK_ISA`."""
    try:
        found: list[str] = import_module("kvfork._kernels.processor").instruction_sets()
    except ModuleNotFoundError:
        return []
    chosen = os.environ.get("KVFORK_ISA", "").strip().lower()
    if chosen and chosen not in found:
        raise ValueError(f"KVFORK_ISA is {chosen!r}, but this processor runs {', '.join(found)}")
    return sorted(found, key=lambda name: name != chosen)


def as_floats(tensor: torch.Tensor) -> Any:
    return tensor.detach().to("cpu", torch.float32).contiguous().numpy()


class NativeBackend:
    def __init__(self, shape: CacheShape, isa: str, threads: int | None = None) -> None:
        self.name = f"native-{isa}"
        self.shape = shape
        self.device = torch.device("cpu")
        self._module = import_module(f"kvfork._kernels.{isa.replace('-', '_')}")
        self.kernels = getattr(self._module, str(shape.dtype).removeprefix("torch."))
        self.threads = self._module.Threads(threads or default_threads())
        try:
            self.cache = self.kernels.Cache(
                shape.layers, shape.kv_heads, shape.head_size, shape.num_blocks, shape.block_size
            )
        except MemoryError:
            raise MemoryError(f"cannot reserve a pool of {shape.num_blocks:,} blocks") from None
        self._batch: Any = None
        self._attention: Any = None
        self._samplers: Any = None

    def copy_blocks(self, copies: list[Copy]) -> None:
        self.cache.copy(self.threads, np.array(copies, np.int32))

    def release(self) -> None:
        self.cache.release()

    def convert(self, batch: Batch) -> Any:
        shape = self.shape
        return self._module.Batch(batch.chunks, batch.tables, shape.num_blocks, shape.block_size)

    def prepare(self, batch: Batch) -> None:
        self._batch, self._attention = self.convert(batch), None

    def attend(
        self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, params: AttentionParams
    ) -> torch.Tensor:
        if self._attention is None:
            self._attention = self.kernels.PagedAttention(
                self.threads, self.cache, q.shape[1], self._batch
            )
        out = torch.empty(q.shape, dtype=torch.float32)
        scale, softcap, window = params.scale, params.softcap or 0.0, params.window or 0
        self._attention.attend(
            layer, *map(as_floats, (q, k, v)), scale, softcap, window, out.numpy()
        )
        return out.to(q.dtype)

    def sample(self, logits: torch.Tensor, draws: list[Draw]) -> list[Pick]:
        if self._samplers is None:
            self._samplers = self._module.Samplers(self.threads, logits.shape[1])
        picks: list[Pick] = self._samplers.pick(as_floats(logits), draws)
        return picks
