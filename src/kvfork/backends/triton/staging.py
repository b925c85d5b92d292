"""A tiling on the device, in one buffer."""

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from kvfork.backends.batch import Batch
from kvfork.backends.devices import upload
from kvfork.backends.triton.stacks import Geometry
from kvfork.backends.triton.tiling import LAUNCHES, Task, Tiling
from kvfork.scheduler.shared_runs import firsts


class Staged:
    def __init__(
        self,
        lengths: Tiling[int],
        tasks: list[int],
        device: torch.device,
        totals: Tensor | None = None,
    ) -> None:
        self.tasks = tasks  # That each launch has programs for. Fewer than there are will do.
        self.partials = max(1, lengths.rows - lengths.addresses)  # Each row has one more entry.
        self.totals = totals  # Room for the partials' values, if it is kept.
        # All are 16-byte aligned, or Triton would compile for each case.
        self._starts = firsts((np.array(lengths) + 3) // 4 * 4).tolist()
        self._buffer = torch.zeros(self._starts[-1] + lengths[-1], dtype=torch.int32, device=device)
        places = zip(self._starts, lengths, strict=True)
        self.arrays: Tiling[Tensor] = Tiling(*(self._buffer.narrow(0, *place) for place in places))

    @classmethod
    def of(cls, tiling: Tiling[np.ndarray], device: torch.device) -> "Staged":
        staged = cls(Tiling(*map(len, tiling)), np.diff(tiling.bounds).tolist(), device)
        staged.refill(tiling)
        return staged

    @classmethod
    def reserved(
        cls, rows: int, partials: int, blocks: int, geometry: Geometry, totals: Tensor
    ) -> "Staged":
        """For a CUDA graph. It has no tasks until it is filled."""
        (wide, narrow), queries, entries = geometry.widths, rows * geometry.group, rows + partials
        # Several tasks' tables may have the blocks before a fork.
        tables = blocks + rows * cdiv(geometry.span, geometry.block_size)
        lengths = len(LAUNCHES) + 1, rows, len(Task._fields) * entries, entries, entries, tables
        # A program with no task takes time too, so one that finds many takes them in turn.
        tasks = [
            max(geometry.wanted[0], cdiv(queries, wide)) if queries > narrow else 0,
            geometry.wanted[1],
            min(geometry.wanted[1], rows * cdiv(geometry.group, narrow)),
        ]
        return cls(Tiling(*lengths), tasks, totals.device, totals)

    def fits(self, tiling: Tiling[np.ndarray]) -> bool:
        fit = all(len(new) <= len(old) for new, old in zip(tiling, self.arrays, strict=True))
        return fit and len(tiling.rows) - len(tiling.addresses) <= self.partials

    def refill(self, tiling: Tiling[np.ndarray]) -> None:
        packed = np.zeros(self._starts[-1] + len(tiling[-1]), np.int32)
        for array, start in zip(tiling, self._starts, strict=True):
            packed[start : start + len(array)] = array
        self._buffer[: len(packed)].copy_(upload(packed, self._buffer.device))


def same_tiling(batch: Batch, earlier: Batch | None) -> bool:
    return earlier is not None and batch.runs is earlier.runs and batch.decodes and earlier.decodes
