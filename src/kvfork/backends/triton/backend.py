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
from kvfork.backends.slots import SlotTables
from kvfork.backends.torch import sampler
from kvfork.backends.torch.tensor_cache import TensorCache
from kvfork.backends.triton import attention_kernels as kernels
from kvfork.backends.triton import sampling
from kvfork.backends.triton.interpreter import HEAD_TILE, INTERPRETED, OPTIONS
from kvfork.backends.triton.operators import TritonOperators
from kvfork.backends.triton.tiling import NARROW, TASK_FIELDS, Tiling, lay_out, pack, tile
from kvfork.models.cache import KeysValues
from kvfork.sampling.metadata import table_of

MAX_HEAD_SIZE = 512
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
    if padded_head_size > 256:
        stages = 1 if dtype == torch.float32 else 2
        return Tile(NARROW, 16, 8, stages, 1), Tile(NARROW * stages, 16, 8, stages, 1)
    if dtype == torch.float32 and not INTERPRETED:  # No tensor cores take it.
        return Tile(NARROW, 16, 4, 2, 2), Tile(32, 16, 8, 2, 2)
    if padded_head_size > 128:
        return Tile(NARROW, 32, 4, 3, 2), Tile(64, 32, 8, 2, 1)
    return Tile(NARROW, 64, 4, 3, 2), Tile(128, 64, 8, 3, 1, True)


@dataclass(frozen=True)
class Pattern:
    """All of a layer that its tiling depends on. Layers with one pattern share a tiling."""

    cache: KeysValues
    heads: int
    window: int | None = None

    @property
    def padded(self) -> int:
        return max(16, int(next_power_of_2(self.cache.head_size)))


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

    def fits(self, tiling: Tiling[np.ndarray]) -> bool:
        return all(len(new) <= len(old) for new, old in zip(tiling, self.arrays, strict=True))

    def refill(self, tiling: Tiling[np.ndarray]) -> None:
        packed = pack(tiling, self.layout)
        self.buffer[: len(packed)].copy_(upload(packed, self.buffer.device))


class TritonBackend(TensorCache):
    def __init__(self, shape: CacheShape, device: torch.device, name: str = "triton") -> None:
        widest = max(one.head_size for one in shape.layers if isinstance(one, KeysValues))
        if widest > MAX_HEAD_SIZE:
            raise ValueError(
                f"the triton backend takes heads of up to {MAX_HEAD_SIZE}, not {widest}"
            )
        super().__init__(shape, device)
        self.overlaps = True  # In the interpreter too, which is to show what a GPU would do.
        self.name = name
        self.operators = TritonOperators(shape.dtype)
        processors = INTERPRETED_PROCESSORS
        if device.type == "cuda":
            processors = torch.cuda.get_device_properties(device).multi_processor_count
        self._processors = processors
        self._batch: Batch | None = None
        self._staged: dict[Pattern, Staged] = {}
        self._positions = torch.empty(0)

    def prepare(self, batch: Batch) -> None:
        """Tiling needs the heads, which each layer brings."""
        if not same_tiling(batch, self._batch):
            self._staged = {}
        self._batch, self._positions = batch, upload(batch.positions(), self.device)

    def prepare_staged(self, staged: dict[Pattern, Staged], positions: Tensor) -> None:
        self._batch, self._staged, self._positions = None, staged, positions

    def tile(self, batch: Batch, pattern: Pattern) -> Tiling[np.ndarray]:
        cache, wanted = pattern.cache, self._tasks_wanted(pattern)
        group, wide = pattern.heads // cache.kv_heads, self._tiles(pattern)[1].queries
        return tile(batch, self.shape.block_size, group, wide, wanted, cache.kind, pattern.window)

    def reserve(self, rows: int, partials: int, pattern: Pattern) -> Staged:
        """Fixed buffers for steps of up to that many rows and partials."""
        tasks, cache = TASK_FIELDS * -(-partials // 2), pattern.cache
        blocks = self.layout.regions[cache.kind].capacity
        layout = lay_out(Tiling(3, rows, rows + 1, tasks, tasks, partials, partials, blocks))
        buffer = torch.zeros(layout.tables.stop, dtype=torch.int32, device=self.device)
        narrow, wide = (tasks * cache.kv_heads for tasks in self._tasks_wanted(pattern))
        return Staged.of(buffer, layout, (max(narrow, rows * cache.kv_heads), wide))

    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        params: AttentionParams,
        sinks: Tensor | None = None,
    ) -> Tensor:
        rows, heads, size = q.shape
        pattern = Pattern(self.attended(layer), heads, params.window)
        staged = self._staged.get(pattern) or self._stage(pattern)
        step, kv_heads, padded = staged.arrays, pattern.cache.kv_heads, pattern.padded
        q, (keys, values) = _packed(q), self.keys_values(layer)
        blocks = self.shape.block_size, keys.stride(0)
        out = q.new_empty(q.shape)
        totals = q.new_empty((len(step.rows), heads, size), dtype=torch.float32)
        tops, weights = (totals.new_empty(totals.shape[:2]) for _ in range(2))
        launches = zip((step.narrow, step.wide), self._tiles(pattern), staged.programs, strict=True)
        with selected(self.device):
            if k is not None and v is not None:
                k, v = _packed(k), _packed(v)
                kernels.write[(cdiv(rows * kv_heads, HEAD_TILE),)](
                    k, v, keys, values, step.counts, step.addresses, self._positions, k.stride(0),
                    v.stride(0), *blocks, kv_heads, size, padded, HEAD_TILE, **OPTIONS,
                )  # fmt: skip
            for kind, (tasks, shape, programs) in enumerate(launches, 1):
                if programs:
                    kernels.attend[(programs,)](
                        q, keys, values, totals, tops, weights, step.counts, tasks, step.rows,
                        step.places, self._positions, step.tables, float(params.scale), q.stride(0),
                        kind, params.window or None, params.softcap or None, *blocks, kv_heads,
                        heads // kv_heads, size, padded, shape.queries, shape.keys, shape.split,
                        num_warps=shape.warps, num_stages=shape.stages, **OPTIONS,
                    )  # fmt: skip
            kernels.merge[(cdiv(rows * heads, HEAD_TILE),)](
                out, totals, tops, weights, sinks, step.counts, step.bounds, rows,
                heads, size, padded, HEAD_TILE, **OPTIONS,
            )  # fmt: skip
        return out

    def sample(
        self,
        logits: Tensor,
        records: np.ndarray,
        slots: SlotTables,
        processed: Tensor | None = None,
    ) -> Tensor:
        table, top = upload(table_of(records), self.device), int(records["top_logprobs"].max())
        rows = logits.index_select(0, sampler.indices(table, "row"))
        return sampling.sample(rows, table, slots, top, sampler.edits_in(records), processed)

    def _tiles(self, pattern: Pattern) -> tuple[Tile, Tile]:
        return choose_tiles(pattern.padded, self.shape.dtype)

    def _tasks_wanted(self, pattern: Pattern) -> tuple[int, int]:
        """The narrow and the wide tasks that fill the chip once."""
        kv_heads = pattern.cache.kv_heads
        narrow, wide = (self._processors * one.resident // kv_heads for one in self._tiles(pattern))
        return max(1, narrow), max(1, wide)

    def _stage(self, pattern: Pattern) -> Staged:
        assert self._batch, "prepare comes first"
        tiling = self.tile(self._batch, pattern)
        layout = lay_out(Tiling(*map(len, tiling)))
        _, narrow, wide = (tiling.counts * pattern.cache.kv_heads).tolist()
        buffer = upload(pack(tiling, layout), self.device)
        self._staged[pattern] = Staged.of(buffer, layout, (narrow, wide))
        return self._staged[pattern]


def same_tiling(batch: Batch, earlier: Batch | None) -> bool:
    return earlier is not None and batch.runs is earlier.runs and batch.decodes and earlier.decodes


def _packed(x: Tensor) -> Tensor:
    """With each row's heads end to end."""
    return x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()
