"""The Triton kernels as a backend."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from kvfork.runtime.backends.base import CacheShape, Scoring
from kvfork.runtime.backends.tensor_cache import TensorCache
from kvfork.runtime.batch import Batch
from kvfork.runtime.devices import selected, upload
from kvfork.runtime.gpu import attention_kernels as kernels
from kvfork.runtime.gpu.interpreter import INTERPRETED
from kvfork.runtime.gpu.tiling import NARROW, TASK_FIELDS, Tiling, lay_out, pack, tile

MAX_HEAD_SIZE = 256
MAX_SLOTS = (1 << 31) - 1
# Heads that one program of an element-wise kernel takes. The interpreter pays by the program.
HEAD_TILE = 512 if INTERPRETED else 16
PROGRAMS_PER_PROCESSOR = 2
INTERPRETED_PROCESSORS = 4
OPTIONS = {"enable_fp_fusion": True}  # Triton 3.9 warns that this default will change.


@dataclass(frozen=True)
class Tile:
    queries: int
    keys: int
    warps: int
    stages: int


def choose_tiles(padded_head_size: int, dtype: torch.dtype) -> tuple[Tile, Tile]:
    """The narrow and the wide. They fit the 99 KiB of shared memory of the smaller GPUs."""
    if dtype == torch.float32 and not INTERPRETED:  # No tensor cores take it.
        return Tile(NARROW, 16, 4, 2), Tile(32, 16, 8, 2)
    if padded_head_size > 128:
        return Tile(NARROW, 32, 4, 3), Tile(64, 32, 8, 2)
    return Tile(NARROW, 64, 4, 3), Tile(128, 64, 8, 3)


@dataclass(frozen=True)
class Staged:
    """A tiling on the device."""

    buffer: Tensor
    layout: Tiling[slice]
    arrays: Tiling[Tensor]
    programs: tuple[int, int]  # For narrow and for wide tasks. Fewer than the tasks will do.

    @classmethod
    def of(cls, buffer: Tensor, layout: Tiling[slice], programs: tuple[int, int]) -> "Staged":
        return cls(buffer, layout, Tiling(*(buffer[place] for place in layout)), programs)

    def refill(self, tiling: Tiling[np.ndarray]) -> bool:
        """False, with nothing changed, if it does not fit."""
        if any(len(new) > len(old) for new, old in zip(tiling, self.arrays, strict=True)):
            return False
        packed = pack(tiling, self.layout)
        self.buffer[: len(packed)].copy_(upload(packed, self.buffer.device))
        return True


class TritonBackend(TensorCache):
    def __init__(
        self,
        shape: CacheShape,
        device: torch.device,
        threads: int | None = None,
        name: str = "triton",
    ) -> None:
        if shape.head_size > MAX_HEAD_SIZE:
            raise ValueError(
                f"the triton backend takes heads of up to {MAX_HEAD_SIZE}, not {shape.head_size}"
            )
        if (slots := shape.num_blocks * shape.block_size) > MAX_SLOTS:
            raise ValueError(f"the triton backend takes up to {MAX_SLOTS:,} slots, not {slots:,}")
        super().__init__(shape, device, threads)
        self.name = name
        processors = INTERPRETED_PROCESSORS
        if device.type == "cuda":
            processors = torch.cuda.get_device_properties(device).multi_processor_count
        self._tasks_wanted = cdiv(processors * PROGRAMS_PER_PROCESSOR, shape.kv_heads)
        self._padded = max(16, next_power_of_2(shape.head_size))
        self._tiles = choose_tiles(self._padded, shape.dtype)
        self._step: Batch | Staged | None = None

    def prepare(self, batch: Batch | Staged) -> None:
        self._step = batch  # Tiling needs the number of heads, which the first layer brings.

    def tile(self, batch: Batch, heads: int) -> Tiling[np.ndarray]:
        group, wide = heads // self.shape.kv_heads, self._tiles[1].queries
        return tile(batch, self.shape.block_size, group, wide, self._tasks_wanted)

    def reserve(self, rows: int, partials: int) -> Staged:
        """Fixed buffers for steps of up to that many rows and partials."""
        tasks = TASK_FIELDS * partials
        lengths = 3, rows, rows, rows + 1, tasks, tasks, partials, partials, self.shape.num_blocks
        layout = lay_out(Tiling(*lengths))
        buffer = torch.zeros(layout.tables.stop, dtype=torch.int32, device=self.device)
        programs = self._tasks_wanted * self.shape.kv_heads
        return Staged.of(buffer, layout, (programs + rows * self.shape.kv_heads, 2 * programs))

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        rows, heads, size = q.shape
        if isinstance(self._step, Batch):
            self._step = self._stage(self.tile(self._step, heads))
        assert self._step is not None, "prepare comes first"
        step, kv_heads, padded = self._step.arrays, self.shape.kv_heads, self._padded
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        keys, values = self.cache[layer].unbind()
        out = torch.empty_like(q)
        totals = q.new_empty((len(step.rows), heads, size), dtype=torch.float32)
        tops, weights = (totals.new_empty(totals.shape[:2]) for _ in range(2))
        launches = zip((step.narrow, step.wide), self._tiles, self._step.programs, strict=True)
        with selected(self.device):
            kernels.write[(cdiv(rows * kv_heads, HEAD_TILE),)](
                k, v, keys, values, step.counts, step.slots, kv_heads, size, padded, HEAD_TILE,
                **OPTIONS,
            )  # fmt: skip
            for kind, (tasks, shape, programs) in enumerate(launches, 1):
                if programs:
                    kernels.attend[(programs,)](
                        q, keys, values, totals, tops, weights, step.counts, tasks, step.rows,
                        step.places, step.positions, step.tables, float(scoring.scale),
                        kind, scoring.window or None, scoring.softcap or None,
                        self.shape.block_size, kv_heads, heads // kv_heads, size, padded,
                        shape.queries, shape.keys, num_warps=shape.warps, num_stages=shape.stages,
                        **OPTIONS,
                    )  # fmt: skip
            kernels.merge[(cdiv(rows * heads, HEAD_TILE),)](
                out, totals, tops, weights, step.counts, step.bounds, rows,
                heads, size, padded, HEAD_TILE, **OPTIONS,
            )  # fmt: skip
        return out

    def _stage(self, tiling: Tiling[np.ndarray]) -> Staged:
        layout = lay_out(Tiling(*map(len, tiling)))
        _, narrow, wide = (tiling.counts * self.shape.kv_heads).tolist()
        return Staged.of(upload(pack(tiling, layout), self.device), layout, (narrow, wide))
