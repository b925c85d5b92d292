"""Where each kind of cache lies in the one stretch of memory that a backend reserves.

An *address* is the number of one block, or one state, of all the layers of its kind. Two kinds lie
over the same memory. One is filled from each end, and the scheduler's `arena.py` keeps them apart:

    | full 0 | full 1 | full 2 | ->         <- | window n-2    | window n-1    |
     \\______/
      layer 5 | layer 11 | ...
"""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

import torch

from kvfork.models.cache import (
    INT8,
    STATE_VALUE_BYTES,
    KeysValues,
    LayerCache,
    Precision,
    cache_bytes,
)
from kvfork.scheduler.kinds import CacheBytes, Kind

LINE = 64  # Bytes. Each layer's state begins a cache line.


@dataclass(frozen=True)
class Region:
    """The block or state at address i begins at byte `start + i * stride`."""

    start: int
    stride: int
    capacity: int


@dataclass(frozen=True)
class Layout:
    size: int
    regions: dict[Kind, Region]  # Of the kinds that some layer has.
    offsets: tuple[int | None, ...]  # Of each layer's part of a block or a state, in bytes.


@dataclass(frozen=True)
class CacheShape:
    layers: tuple[LayerCache, ...]
    num_blocks: int
    block_size: int
    dtype: torch.dtype  # The model's.
    quantised: bool = False  # Keys and values are int8.

    @property
    def precision(self) -> Precision:
        return INT8 if self.quantised else Precision(self.dtype.itemsize)

    @property
    def bytes(self) -> CacheBytes:
        """With no padding, as the scheduler counts them."""
        return cache_bytes(self.layers, self.block_size, self.precision)

    def layout(self, head_multiple: int = 1) -> Layout:
        """Heads are padded to a multiple."""
        strides, offsets = dict[Kind, int](), list[int | None]()
        for layer in (_padded(layer, head_multiple) for layer in self.layers):
            offsets.append(strides.setdefault(layer.kind, 0) if layer else None)
            if layer:
                strides[layer.kind] += layer.bytes(self.block_size, self.precision)
        plain = self.bytes
        pool = plain.pool(self.num_blocks)
        size = math.ceil(pool * max(Fraction(strides[kind], plain.of(kind)) for kind in strides))
        size += -size % LINE if len(strides) > 1 else 0
        regions = {}
        for kind, stride in strides.items():
            capacity = pool // plain.of(kind)
            regions[kind] = Region(
                0 if kind is Kind.FULL else size - capacity * stride, stride, capacity
            )
        return Layout(size, regions, tuple(offsets))


def _padded(layer: LayerCache, head_multiple: int) -> LayerCache:
    if isinstance(layer, KeysValues):
        return replace(layer, head_size=layer.head_size + -layer.head_size % head_multiple)
    line = LINE // STATE_VALUE_BYTES
    return layer and replace(layer, values=layer.values + -layer.values % line)
