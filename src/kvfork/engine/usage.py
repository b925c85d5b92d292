"""Counts the blocks that a job's outputs held when they ended, for `Result.memory`."""

from collections.abc import Iterable

from kvfork.core.cache.base import Cache
from kvfork.core.closed_form import Memory, blocks_for, memory_figures
from kvfork.core.sequence import Sequence


class BlockUsage:
    """Blocks are known by serial, since an id may be freed and used again within one job."""

    def __init__(self, prompt_length: int) -> None:
        self._prompt_length = prompt_length
        self._prompt_blocks = self._shared = self._copies = 0
        self._parents: dict[int, int | None] = {}

    def record(self, cache: Cache, sequence: Sequence) -> int | None:
        """Note the blocks that no relative had. Returns the serial of its last."""
        pool, size, block = cache.pool, cache.block_size, sequence.last_block
        self._prompt_blocks = blocks_for(self._prompt_length, size)
        self._shared = self._prompt_length // size if cache.share else 0
        self._copies, sequence.cow_copies = self._copies + sequence.cow_copies, 0
        while block is not None and (serial := pool.serials[block]) not in self._parents:
            block = pool.parent(block)
            self._parents[serial] = None if block is None else pool.serials[block]
        return None if sequence.last_block is None else pool.serials[sequence.last_block]

    def memory(self, footprints: Iterable["Footprint"]) -> Memory:
        seen: set[int] = set()
        logical = new = 0
        for footprint in footprints:
            serial, count = footprint.last, footprint.blocks
            logical += count
            while serial is not None and serial not in seen:
                seen.add(serial)
                new += count > self._prompt_blocks
                serial, count = self._parents[serial], count - 1
        return memory_figures(
            physical=len(seen), logical=logical, shared=self._shared, copies=self._copies, new=new
        )


class Footprint:
    """The blocks of one sequence at one moment."""

    __slots__ = ("_usage", "blocks", "last")

    def __init__(self, usage: BlockUsage) -> None:
        self._usage = usage
        self.last: int | None = None
        self.blocks = 0

    def take(self, cache: Cache, sequence: Sequence) -> None:
        self.last, self.blocks = self._usage.record(cache, sequence), sequence.num_blocks
