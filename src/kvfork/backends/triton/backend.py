"""The Triton kernels as a backend."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from kvfork.backends.base import AttentionParams
from kvfork.backends.batch import Batch
from kvfork.backends.devices import selected, upload
from kvfork.backends.layout import CacheShape
from kvfork.backends.torch import sampler
from kvfork.backends.torch.tensor_cache import TensorCache
from kvfork.backends.triton import attention_kernels as kernels
from kvfork.backends.triton import sampling
from kvfork.backends.triton.interpreter import INTERPRETED, OPTIONS
from kvfork.backends.triton.tiling import NARROW, TASK_FIELDS, Tiling, lay_out, pack, tile
from kvfork.sampling.draw import Draw

MAX_HEAD_SIZE = 256
MAX_SLOTS = (1 << 31) - 1
# Heads that one program of an element-wise kernel takes. The interpreter pays by the program.
HEAD_TILE = 512 if INTERPRETED else 8
INTERPRETED_PROCESSORS = 4


@dataclass(frozen=True)
class Tile:
    queries: int
    keys: int
    warps: int
    stages: int
    resident: int  # Programs that one processor runs at a time.
    split: bool = False


def choose_tiles(padded_head_size: int, dtype: torch.dtype) -> tuple[Tile, Tile]:
    """The narrow and the wide. They fit the 99 KiB of shared memory of the smaller GPUs."""
    if dtype == torch.float32 and not INTERPRETED:  # No tensor cores take it.
        return Tile(NARROW, 16, 4, 2, 2), Tile(32, 16, 8, 2, 2)
    if padded_head_size > 128:
        return Tile(NARROW, 32, 4, 3, 2), Tile(64, 32, 8, 2, 1)
    return Tile(NARROW, 64, 4, 3, 2), Tile(128, 64, 8, 3, 1, True)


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
        self, shape: CacheShape, device: torch.device, name: str = "triton", spare: int = 0
    ) -> None:
        if shape.head_size > MAX_HEAD_SIZE:
            raise ValueError(
                f"the triton backend takes heads of up to {MAX_HEAD_SIZE}, not {shape.head_size}"
            )
        if (slots := (shape.num_blocks + spare) * shape.block_size) > MAX_SLOTS:
            raise ValueError(f"the triton backend takes up to {MAX_SLOTS:,} slots, not {slots:,}")
        super().__init__(shape, device, spare)
        self.name = name
        processors = INTERPRETED_PROCESSORS
        if device.type == "cuda":
            processors = torch.cuda.get_device_properties(device).multi_processor_count
        self._processors = processors
        self._padded = max(16, next_power_of_2(shape.head_size))
        self._tiles = choose_tiles(self._padded, shape.dtype)
        self._step: Batch | Staged | None = None

    def prepare(self, batch: Batch | Staged) -> None:
        self._step = batch  # Tiling needs the number of heads, which the first layer brings.

    def tile(self, batch: Batch, heads: int) -> Tiling[np.ndarray]:
        group, wide = heads // self.shape.kv_heads, self._tiles[1].queries
        return tile(batch, self.shape.block_size, group, wide, self._tasks_wanted())

    def reserve(self, rows: int, partials: int) -> Staged:
        """Fixed buffers for steps of up to that many rows and partials."""
        tasks = TASK_FIELDS * partials
        lengths = 3, rows, rows, rows + 1, tasks, tasks, partials, partials, self.blocks
        layout = lay_out(Tiling(*lengths))
        buffer = torch.zeros(layout.tables.stop, dtype=torch.int32, device=self.device)
        narrow, wide = (tasks * self.shape.kv_heads for tasks in self._tasks_wanted())
        return Staged.of(buffer, layout, (max(narrow, rows * self.shape.kv_heads), wide))

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams
    ) -> Tensor:
        rows, heads, size = q.shape
        if isinstance(self._step, Batch):
            self._step = self._stage(self.tile(self._step, heads))
        assert self._step is not None, "prepare comes first"
        step, kv_heads, padded = self._step.arrays, self.shape.kv_heads, self._padded
        q, k, v = (x if x.stride()[1:] == (size, 1) else x.contiguous() for x in (q, k, v))
        keys, values = self.cache[layer].unbind()
        out = q.new_empty(q.shape)
        totals = q.new_empty((len(step.rows), heads, size), dtype=torch.float32)
        tops, weights = (totals.new_empty(totals.shape[:2]) for _ in range(2))
        launches = zip((step.narrow, step.wide), self._tiles, self._step.programs, strict=True)
        with selected(self.device):
            kernels.write[(cdiv(rows * kv_heads, HEAD_TILE),)](
                k, v, keys, values, step.counts, step.slots, k.stride(0), v.stride(0),
                kv_heads, size, padded, HEAD_TILE, **OPTIONS,
            )  # fmt: skip
            for kind, (tasks, shape, programs) in enumerate(launches, 1):
                if programs:
                    kernels.attend[(programs,)](
                        q, keys, values, totals, tops, weights, step.counts, tasks, step.rows,
                        step.places, step.positions, step.tables, float(params.scale), q.stride(0),
                        kind, params.window or None, params.softcap or None,
                        self.shape.block_size, kv_heads, heads // kv_heads, size, padded,
                        shape.queries, shape.keys, shape.split,
                        num_warps=shape.warps, num_stages=shape.stages, **OPTIONS,
                    )  # fmt: skip
            kernels.merge[(cdiv(rows * heads, HEAD_TILE),)](
                out, totals, tops, weights, step.counts, step.bounds, rows,
                heads, size, padded, HEAD_TILE, **OPTIONS,
            )  # fmt: skip
        return out

    def launch(self, logits: Tensor, draws: list[Draw]) -> list[Tensor]:
        return sampler.launch(logits, draws, sampling.draw_some)

    def _tasks_wanted(self) -> tuple[int, int]:
        """The narrow and the wide tasks that fill the chip once."""
        narrow, wide = (
            self._processors * one.resident // self.shape.kv_heads for one in self._tiles
        )
        return max(1, narrow), max(1, wide)

    def _stage(self, tiling: Tiling[np.ndarray]) -> Staged:
        layout = lay_out(Tiling(*map(len, tiling)))
        _, narrow, wide = (tiling.counts * self.shape.kv_heads).tolist()
        return Staged.of(upload(pack(tiling, layout), self.device), layout, (narrow, wide))
