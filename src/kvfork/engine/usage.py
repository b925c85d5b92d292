"""Counts the blocks that a job's outputs held when they ended, for `Result.memory`."""

from collections.abc import Iterable
from dataclasses import dataclass

from kvfork.scheduler.closed_form import Memory, blocks_for, memory_figures
from kvfork.scheduler.kv_cache.base import Cache
from kvfork.scheduler.sequence import Sequence


class BlockUsage:
    """Blocks are known by serial, since an id may be freed and used again within one job."""

    def __init__(self, prompt_length: int) -> None:
        self._prompt_length = prompt_length
        self._prompt_blocks = self._shared = self.copies = 0
        self._parents: dict[int, int | None] = {}

    def record(self, cache: Cache, sequence: Sequence, tokens: int, into: "Footprint") -> None:
        """Of its first `tokens`, note the blocks that no relative had."""
        size, parents, serials = cache.block_size, cache.pool.parents, cache.pool.serials
        self._prompt_blocks = blocks_for(self._prompt_length, size)
        self._shared = self._prompt_length // size if cache.share else 0
        into.copies, into.blocks, sequence.cow_copies = sequence.cow_copies, sequence.num_blocks, 0
        self.copies += into.copies
        if (block := sequence.last_block) is None:
            return
        while (into.blocks - 1) * size >= tokens:  # It ran rows past its end.
            block, into.blocks = parents[block], into.blocks - 1
        into.last = serials[block]
        while (serial := serials[block]) not in self._parents:
            self._parents[serial] = None if parents[block] == block else serials[parents[block]]
            block = parents[block]
        # Drafts that were right may have had to give their blocks back.
        while into.blocks * size < tokens and sequence.computed > self._prompt_length:
            self._parents[serial := ~len(self._parents)] = into.last
            into.last, into.blocks = serial, into.blocks + 1

    def memory(self, footprints: Iterable["Footprint"], copies: int) -> Memory:
        seen: dict[int, None] = {}
        logical = new = 0
        for footprint in footprints:
            serial, count = footprint.last, footprint.blocks
            logical += count
            while serial is not None and serial not in seen:
                seen[serial] = None
                new += count > self._prompt_blocks
                serial, count = self._parents[serial], count - 1
        return memory_figures(
            physical=len(seen), logical=logical, shared=self._shared, copies=copies, new=new
        )


@dataclass(slots=True)
class Footprint:
    """The blocks of one sequence at one moment."""

    usage: BlockUsage
    last: int | None = None  # A serial.
    blocks: int = 0
    copies: int = 0  # By the sequence, since it was last counted.


def joined_memory(parts: list[Memory]) -> Memory:
    """Of samples that ran in several workers. The prompt's blocks count once, as in one engine."""
    if len(parts) == 1:
        return parts[0]
    shared, more = parts[0]["shared_prompt_blocks"], len(parts) - 1
    copies = sum(part["cow_events"] for part in parts)
    return memory_figures(
        physical=sum(part["total_physical_blocks"] for part in parts) - more * shared,
        logical=sum(part["total_logical_blocks"] for part in parts),
        shared=shared,
        copies=copies and copies + more,  # In each part, one sample wrote to the last in place.
        new=sum(part["new_generation_blocks"] for part in parts),
    )
