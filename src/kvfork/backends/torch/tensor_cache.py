"""What the backends that keep their cache in one PyTorch tensor have in common."""

import math
import mmap

import numpy as np
import torch

from kvfork.backends.batch import Batch
from kvfork.backends.devices import upload
from kvfork.backends.layout import CacheShape
from kvfork.backends.torch import sampler
from kvfork.core.step import Copy
from kvfork.sampling.draw import Draw, Pick

COPIED_BYTES = 1 << 30  # In one operation, which holds them all in a temporary.


class TensorCache:
    def __init__(self, shape: CacheShape, device: torch.device, spare: int = 0) -> None:
        """`spare` blocks follow the pool's. The scheduler does not know of them."""
        self.shape = shape
        self.blocks = shape.num_blocks + spare
        self.device = device
        self._cache: torch.Tensor | None = self._allocate()

    @property
    def cache(self) -> torch.Tensor:
        """[layer, key or value, slot, head, head size]"""
        if self._cache is None:
            self._cache = self._allocate()
        return self._cache

    def release(self) -> None:
        self._cache = None
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def copy_blocks(self, copies: list[Copy]) -> None:
        blocks = self.cache.unflatten(2, (-1, self.shape.block_size))
        most = max(1, COPIED_BYTES // blocks[:, :, 0].nbytes)
        for first in range(0, len(copies), most):
            origins: dict[int, int] = {}  # One operation reads every source before it writes.
            for source, target in copies[first : first + most]:
                origins[target] = origins.get(source, source)
            pairs = np.array([list(origins), list(origins.values())], np.int64)
            targets, sources = upload(pairs, self.device).unbind()
            blocks[:, :, targets] = blocks[:, :, sources]

    def sample(self, logits: torch.Tensor, draws: list[Draw]) -> list[Pick]:
        return sampler.collect(self.launch(logits, draws), draws)

    def launch(self, logits: torch.Tensor, draws: list[Draw]) -> list[torch.Tensor]:
        return sampler.launch(logits, draws)

    def _allocate(self) -> torch.Tensor:
        shape = self.shape
        slots = self.blocks * shape.block_size
        size = shape.layers, 2, slots, shape.kv_heads, shape.head_size
        try:
            if self.device.type != "cpu":
                return torch.empty(size, dtype=shape.dtype, device=self.device)
            # Only the blocks in use are resident, and unlike malloc's, all go back on release.
            memory = mmap.mmap(-1, math.prod(size) * shape.dtype.itemsize, access=mmap.ACCESS_COPY)
            return torch.frombuffer(memory, dtype=shape.dtype).view(size)
        except (RuntimeError, OSError, OverflowError):
            raise MemoryError(f"cannot reserve a pool of {shape.num_blocks:,} blocks") from None


def row_slots(batch: Batch, block_size: int) -> np.ndarray:
    """Where each row's key and value go."""
    counts, positions = batch.chunks[:, 1], batch.positions()
    lengths = batch.table_lengths(block_size)
    blocks = batch.tables[(lengths.cumsum() - lengths).repeat(counts) + positions // block_size]
    return np.asarray(blocks.astype(np.int64) * block_size + positions % block_size)
