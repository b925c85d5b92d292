"""What the backends that keep their cache in one PyTorch tensor have in common."""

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
    operators = Operators()
    batch_invariant = orders_ties = False

    def __init__(self, shape: CacheShape, device: torch.device) -> None:
        self.shape = shape
        self.layout = shape.layout()
        self.overlaps = device.type != "cpu"
        self.device = device
        self._cache: Tensor | None = self._allocate()
        self._blocks: dict[int, tuple[Tensor, Tensor]] = {}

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
        """All of the memory, flat, in the model's dtype."""
        if self._cache is None:
            self._cache = self._allocate()
        return self._cache

    def attended(self, layer: int) -> KeysValues:
        cache = self.shape.layers[layer]
        assert isinstance(cache, KeysValues)
        return cache

    def keys_values(self, layer: int) -> tuple[Tensor, Tensor]:
        """Each is [address, token, head, head size]."""
        if layer not in self._blocks:
            cache = self.attended(layer)
            shape = 2, self.shape.block_size, cache.kv_heads, cache.head_size
            both = self._part(layer, cache).unflatten(1, shape)
            self._blocks[layer] = both[:, 0], both[:, 1]
        return self._blocks[layer]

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
            records[:, columns] = part[places].view(torch.uint8).cpu().numpy()
        return records

    def write(self, kind: Kind, addresses: Ints, offsets: Ints, records: Records) -> None:
        check_records(records, len(addresses), self.record_bytes(kind))
        for part, places, columns in self._record_parts(kind, addresses, offsets):
            part[places] = upload(records[:, columns].copy(), self.device).view(part.dtype)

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

    def _record_parts(
        self, kind: Kind, addresses: Ints, offsets: Ints
    ) -> Iterator[tuple[Tensor, tuple[Tensor, ...], slice]]:
        """Each layer's keys, values or states, the records' places there, and their bytes of it."""
        check_places(self.layout, self.shape.block_size, kind, addresses, offsets)
        places, start = upload(np.array([addresses, offsets], np.int64), self.device).unbind(), 0
        for layer, cache in enumerate(self.shape.layers):
            if cache and cache.kind is kind and len(addresses):
                both = [self.states(layer)] if kind is Kind.STATE else self.keys_values(layer)
                for part in (one.flatten(2) if one.ndim > 2 else one for one in both):
                    columns = slice(start, start := start + part.shape[-1] * part.itemsize)
                    yield part, places[: part.ndim - 1], columns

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
        region, size = self.layout.regions[kind], self.shape.dtype.itemsize
        memory = self.cache.narrow(0, region.start // size, region.capacity * region.stride // size)
        return memory.view(region.capacity, -1)

    def _part(self, layer: int, cache: KeysValues | State) -> Tensor:
        """A layer's part of each block or state of its kind."""
        offset, size = self.layout.offsets[layer], self.shape.dtype.itemsize
        assert offset is not None
        length = cache.bytes(self.shape.block_size, self.shape.precision)
        return self._contents_of(cache.kind).narrow(1, offset // size, length // size)

    def _allocate(self) -> Tensor:
        size, dtype = self.layout.size, self.shape.dtype
        try:
            if self.device.type != "cpu":
                return torch.empty(size // dtype.itemsize, dtype=dtype, device=self.device)
            # Only the blocks in use are resident, and unlike malloc's, all go back on release.
            return torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=dtype)
        except (RuntimeError, OSError, OverflowError):
            blocks = self.shape.num_blocks
            raise MemoryError(f"cannot reserve a pool of {blocks:,} blocks") from None
