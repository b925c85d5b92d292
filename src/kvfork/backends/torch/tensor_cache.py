"""What the backends that keep their cache in one PyTorch tensor have in common.

A layer's part of a block, of which only an int8 cache has the scales:

    | keys: token, head, value | values: token, head, value | scales: head, token, key or value |
"""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from kvfork.backends.base import AttentionParams
from kvfork.backends.batch import Batch, Ints
from kvfork.backends.devices import empty_cache, upload
from kvfork.backends.layout import CacheShape
from kvfork.backends.records import Records, check_places, check_records
from kvfork.backends.slots import SlotTables
from kvfork.backends.torch import sampler
from kvfork.backends.torch.operators import Operators
from kvfork.backends.torch.parts import Angles, Heads
from kvfork.models.cache import KeysValues, State
from kvfork.scheduler.kinds import Copy, Kind

COPIED_BYTES = 1 << 30  # In one operation, which holds them all in a temporary.


class TensorCache(ABC):
    name: str
    arithmetic: str
    batch_invariant = orders_ties = False

    def __init__(self, shape: CacheShape, device: torch.device) -> None:
        self.operators = Operators()  # Its own, since a pass leaves its adapters there.
        self.shape = shape
        self.layout = shape.layout()
        self.overlaps = device.type != "cpu"
        self.device = device
        self._unit = torch.bfloat16 if shape.quantised else shape.dtype
        self._cache: Tensor | None = self._allocate()
        self._blocks: dict[int, tuple[Tensor, ...]] = {}

    @abstractmethod
    def prepare(self, batch: Batch) -> None: ...

    @abstractmethod
    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams
    ) -> Tensor: ...

    @abstractmethod
    def rotate_and_attend(
        self, heads: Heads, qkv: Tensor, angles: Angles | None, positions: Tensor
    ) -> Tensor:
        """All of `AttentionSpec` between its projections: [row, head, head size]."""

    @property
    def cache(self) -> Tensor:
        """All of the memory, flat, in the model's dtype or in that of an int8 cache's scales."""
        if self._cache is None:
            self._cache = self._allocate()
        return self._cache

    def attended(self, layer: int) -> KeysValues:
        cache = self.shape.layers[layer]
        assert isinstance(cache, KeysValues)
        return cache

    def keys_values(self, layer: int) -> tuple[Tensor, Tensor]:
        """Each is [address, token, head, head size]."""
        keys, values, *_ = self._tokens(layer)
        return keys, values

    def scales(self, layer: int) -> Tensor | None:
        """Of an int8 cache: [address, token, head, key or value]."""
        return self._tokens(layer)[2] if self.shape.quantised else None

    def states(self, layer: int) -> Tensor:
        """[address, value], in float32."""
        cache = self.shape.layers[layer]
        assert isinstance(cache, State)
        return self._part(layer, cache).view(torch.float32)

    def release(self) -> None:
        self._cache, self._blocks = None, {}
        if self.device.type == "cuda":
            empty_cache()

    def copy_blocks(self, copies: list[Copy]) -> None:
        if self._kinds_are_apart(copies):
            copies = sorted(copies, key=itemgetter(0))
        for kind, alike in groupby(copies, itemgetter(0)):
            contents, some = self._contents_of(kind), list(alike)
            most = max(1, COPIED_BYTES // contents[0].nbytes)
            for first in range(0, len(some), most):
                origins: dict[int, int] = {}  # One operation reads every source before it writes.
                for _, source, target in some[first : first + most]:
                    origins[target] = origins.get(source, source)
                pairs = np.array([list(origins), list(origins.values())], np.int64)
                targets, sources = upload(pairs, self.device).unbind()
                contents[targets] = contents[sources]

    def record_bytes(self, kind: Kind) -> int:
        return self.shape.bytes.of(kind) // (1 if kind is Kind.STATE else self.shape.block_size)

    def read(self, kind: Kind, addresses: Ints, offsets: Ints) -> Records:
        records = np.empty((len(addresses), self.record_bytes(kind)), np.uint8)
        for part, places, columns in self._record_parts(kind, addresses, offsets):
            records[:, columns] = part[places].flatten(1).view(torch.uint8).cpu().numpy()
        return records

    def write(self, kind: Kind, addresses: Ints, offsets: Ints, records: Records) -> None:
        check_records(records, len(addresses), self.record_bytes(kind))
        for part, places, columns in self._record_parts(kind, addresses, offsets):
            values = upload(records[:, columns].copy(), self.device).view(part.dtype)
            part[places] = values.unflatten(1, part.shape[len(places) :])

    def slot_tables(self, vocab: int) -> SlotTables:
        return SlotTables(vocab, self.device)

    def sample(
        self,
        logits: Tensor,
        records: np.ndarray,
        slots: SlotTables,
        processed: Tensor | None = None,
    ) -> Tensor:
        return sampler.sample(logits, records, slots, processed)

    def _tokens(self, layer: int) -> tuple[Tensor, ...]:
        """A layer's keys, its values, and its scales if it has any."""
        if layer not in self._blocks:
            cache, tokens = self.attended(layer), self.shape.block_size
            both, scales = self._part(layer, cache), []
            if self.shape.quantised:
                count = 2 * tokens * cache.kv_heads
                both, last = both[:, :-count].view(torch.int8), both[:, -count:]
                scales.append(last.unflatten(1, (cache.kv_heads, tokens, 2)).transpose(1, 2))
            both = both.unflatten(1, (2, tokens, cache.kv_heads, cache.head_size))
            self._blocks[layer] = both[:, 0], both[:, 1], *scales
        return self._blocks[layer]

    def _record_parts(
        self, kind: Kind, addresses: Ints, offsets: Ints
    ) -> Iterator[tuple[Tensor, tuple[Tensor, ...], slice]]:
        """Each tensor of each layer, the records' places there, and their bytes of it."""
        check_places(self.layout, self.shape.block_size, kind, addresses, offsets)
        places, start = upload(np.array([addresses, offsets], np.int64), self.device).unbind(), 0
        places = places[:1] if kind is Kind.STATE else places
        for layer, cache in enumerate(self.shape.layers):
            if cache and cache.kind is kind and len(addresses):
                for part in [self.states(layer)] if kind is Kind.STATE else self._tokens(layer):
                    size = part.shape[len(places) :].numel() * part.itemsize
                    yield part, places, slice(start, start := start + size)

    def _kinds_are_apart(self, copies: list[Copy]) -> bool:
        """Whether every full block that they touch lies below every address of the other kind."""
        below, above = 0, self.layout.size
        for kind, *addresses in copies:
            region = self.layout.regions[kind]
            if kind is Kind.FULL:
                below = max(below, region.start + (max(addresses) + 1) * region.stride)
            else:
                above = min(above, region.start + min(addresses) * region.stride)
        return below <= above

    def _contents_of(self, kind: Kind) -> Tensor:
        region, size = self.layout.regions[kind], self._unit.itemsize
        memory = self.cache.narrow(0, region.start // size, region.capacity * region.stride // size)
        return memory.view(region.capacity, -1)

    def _part(self, layer: int, cache: KeysValues | State) -> Tensor:
        """A layer's part of each block or state of its kind."""
        offset, size = self.layout.offsets[layer], self._unit.itemsize
        assert offset is not None
        length = cache.bytes(self.shape.block_size, self.shape.precision)
        return self._contents_of(cache.kind).narrow(1, offset // size, length // size)

    def _allocate(self) -> Tensor:
        size, dtype = self.layout.size, self._unit
        try:
            if self.device.type != "cpu":
                return torch.empty(size // dtype.itemsize, dtype=dtype, device=self.device)
            # Only the blocks in use are resident, and unlike malloc's, all go back on release.
            return torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=dtype)
        except (RuntimeError, OSError, OverflowError):
            blocks = self.shape.num_blocks
            raise MemoryError(f"cannot reserve a pool of {blocks:,} blocks") from None
