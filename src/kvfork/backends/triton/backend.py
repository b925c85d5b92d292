"""The Triton kernels as a backend."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import triton
from torch import Tensor
from triton import cdiv, next_power_of_2

from kvfork.backends.base import AttentionParams
from kvfork.backends.batch import Batch
from kvfork.backends.devices import selected, upload
from kvfork.backends.layout import CacheShape
from kvfork.backends.slots import SlotTables
from kvfork.backends.torch import int8_cache, sampler
from kvfork.backends.torch.parts import Angles, Heads
from kvfork.backends.torch.tensor_cache import TensorCache
from kvfork.backends.torch.weights import Norm
from kvfork.backends.triton import attention_kernels, attention_tiles, decoder_kernels, sampling
from kvfork.backends.triton.attention_tiles import Tile, choose_tiles
from kvfork.backends.triton.launching import UNFUSED, Chip, lines_per_tile, options
from kvfork.backends.triton.operators import TritonOperators, gain_of
from kvfork.backends.triton.stacks import Geometry
from kvfork.backends.triton.staging import Staged, same_tiling
from kvfork.backends.triton.tiling import LAUNCHES, Tiling, tile
from kvfork.models.cache import KeysValues
from kvfork.sampling.metadata import table_of

MAX_HEAD_SIZE = 512


@dataclass(frozen=True)
class Pattern:
    """All of a layer that its tiling depends on. Layers with one pattern share a tiling."""

    cache: KeysValues
    heads: int
    window: int | None = None

    @property
    def padded(self) -> int:
        return max(16, int(next_power_of_2(self.cache.head_size)))


class TritonBackend(TensorCache):
    operators: TritonOperators
    batch_invariant = orders_ties = True

    def __init__(
        self, shape: CacheShape, device: torch.device, name: str = "triton", one_tile: bool = False
    ) -> None:
        """With `one_tile`, all attention runs in one compiled kernel."""
        widest = max(one.head_size for one in shape.layers if isinstance(one, KeysValues))
        if widest > MAX_HEAD_SIZE:
            raise ValueError(
                f"the triton backend takes heads of up to {MAX_HEAD_SIZE}, not {widest}"
            )
        super().__init__(shape, device)
        self.overlaps = True  # In the interpreter too, which is to show what a GPU would do.
        self.name, self.chip, self._one_tile = name, Chip.of(device), one_tile
        self.arithmetic = f"triton {triton.__version__} on {self.chip.name}, {one_tile=}"
        self.operators = TritonOperators(shape.dtype)
        self._batch: Batch | None = None
        self._staged: dict[Pattern, Staged] = {}
        self._positions = torch.empty(0)
        self._signs = int8_cache.signs(widest).to(device) if shape.quantised else None

    def prepare(self, batch: Batch) -> None:
        """Tiling needs the heads, which each layer brings."""
        if not same_tiling(batch, self._batch):
            self._staged = {}
        self._batch, self._positions = batch, upload(batch.positions(), self.device)

    def prepare_staged(self, staged: dict[Pattern, Staged], positions: Tensor) -> None:
        self._batch, self._staged, self._positions = None, staged, positions

    def tile(self, batch: Batch, pattern: Pattern) -> Tiling[np.ndarray]:
        return tile(batch, self._geometry(pattern))

    def reserve(self, rows: int, partials: int, pattern: Pattern, totals: Tensor) -> Staged:
        """Fixed buffers for steps of up to that many rows and stored partials."""
        blocks = self.layout.regions[pattern.cache.kind].capacity
        return Staged.reserved(rows, partials, blocks, self._geometry(pattern), totals)

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams
    ) -> Tensor:
        pattern = Pattern(self.attended(layer), q.shape[1], params.window)
        with selected(self.device):
            queries = self._rotate(layer, pattern, q.contiguous(), k.contiguous(), v.contiguous())
            return self._attend(layer, pattern, queries, params, q.dtype)

    def rotate_and_attend(
        self, heads: Heads, qkv: Tensor, angles: Angles | None, positions: Tensor
    ) -> Tensor:
        spec, layer, (q, gates, k, v) = heads.spec, heads.layer, heads.split(qkv)
        pattern = Pattern(self.attended(layer), spec.heads, spec.window)
        queries = self._rotate(layer, pattern, q, k, v, heads.norms, angles, spec.query_growth)
        return self._attend(layer, pattern, queries, heads.params, q.dtype, heads.sinks, gates)

    def sample(
        self,
        logits: Tensor,
        records: np.ndarray,
        slots: SlotTables,
        processed: Tensor | None = None,
    ) -> Tensor:
        table, top = upload(table_of(records), self.device), int(records["top_logprobs"].max())
        rows = logits.index_select(0, sampler.indices(table, "row"))
        measured, edits = bool(records["measures"].any()), sampler.edits_in(records)
        return sampling.sample(rows, table, slots, top, measured, edits, processed)

    def _rotate(
        self,
        layer: int,
        pattern: Pattern,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        norms: tuple[Norm | None, ...] = (None,) * 3,
        angles: Angles | None = None,
        growth: tuple[float, int] | None = None,
    ) -> Tensor:
        """Write the cache, and return the queries as attention reads them."""
        (rows, heads, size), (keys, values) = q.shape, self.keys_values(layer)
        queries, kv_heads = keys.new_empty(q.shape, dtype=self.shape.dtype), pattern.cache.kv_heads
        gains, epsilons = zip(*map(gain_of, norms), strict=True)
        lines = lines_per_tile(pattern.padded, rows * heads)
        programs = cdiv(rows * heads, lines) + (0 if k is None else cdiv(rows * kv_heads, lines))
        decoder_kernels.rotate[(programs,)](
            queries, keys, values, self.scales(layer), self._signs, q, k, v, *gains, *epsilons,
            *angles or (None, None), self._staged_for(pattern).arrays.addresses, self._positions,
            rows, *(0 if x is None else x.stride(0) for x in (q, k, v)), q.stride(1),
            *growth or (None, None), self.shape.block_size, keys.stride(0), heads, kv_heads, size,
            angles[0].shape[2] if angles else 0, pattern.padded, lines, **UNFUSED,
        )  # fmt: skip
        return queries

    def _attend(
        self,
        layer: int,
        pattern: Pattern,
        q: Tensor,
        params: AttentionParams,
        dtype: torch.dtype,
        sinks: Tensor | None = None,
        gates: Tensor | None = None,
    ) -> Tensor:
        staged, (keys, values) = self._staged_for(pattern), self.keys_values(layer)
        step, kv_heads, (_, heads, size) = staged.arrays, pattern.cache.kv_heads, q.shape
        out, (wide, narrow) = q.new_empty(q.shape, dtype=dtype), self._tiles(pattern)
        new = partial(q.new_empty, dtype=torch.float32)
        tops, weights = new((staged.partials, heads)), new((staged.partials, heads))
        totals = new((staged.partials, heads, size)) if staged.totals is None else staged.totals
        scales = self.scales(layer)
        aligned = scales is not None and not (scales.data_ptr() % 4 or keys.stride(0) % 4)
        for launch, own, tasks in zip(LAUNCHES, (wide, narrow, narrow), staged.tasks, strict=True):
            if tasks:
                attention_kernels.attend[(tasks * kv_heads * cdiv(size, own.columns),)](
                    out, q, keys, values, scales, tops, weights, totals, sinks, gates, step.bounds,
                    step.tasks, step.rows, step.places, self._positions, step.tables, launch,
                    float(params.scale), 0 if gates is None else gates.stride(0),
                    params.window or None, params.softcap or None, self.shape.block_size,
                    keys.stride(0), kv_heads, heads // kv_heads, size, pattern.padded,
                    attention_tiles.SPAN, own.queries, own.keys, own.columns, own.resumes, aligned,
                    **options(own.warps, own.stages, own.resident),
                )  # fmt: skip
        return out

    def _tiles(self, pattern: Pattern) -> tuple[Tile, Tile]:
        shape = self.shape
        wide, narrow = choose_tiles(pattern.padded, shape.dtype, self.chip, shape.quantised)
        return narrow if self._one_tile else wide, narrow

    def _geometry(self, pattern: Pattern) -> Geometry:
        cache, tiles = pattern.cache, self._tiles(pattern)
        jobs = [cache.kv_heads * cdiv(cache.head_size, one.columns) for one in tiles]
        wide, narrow = (
            max(1, self.chip.processors * one.resident // each)
            for one, each in zip(tiles, jobs, strict=True)
        )
        return Geometry(
            self.shape.block_size, pattern.heads // cache.kv_heads, tiles[0].keys,
            attention_tiles.SPAN, (tiles[0].queries, tiles[1].queries), (wide, narrow), cache.kind,
            pattern.window,
        )  # fmt: skip

    def _staged_for(self, pattern: Pattern) -> Staged:
        if pattern not in self._staged:
            assert self._batch, "prepare comes first"
            self._staged[pattern] = Staged.of(self.tile(self._batch, pattern), self.device)
        return self._staged[pattern]
