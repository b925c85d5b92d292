"""Counts the blocks that a request's outputs held when they ended."""

from kvfork.core.closed_form import Memory, blocks_for, memory_figures
from kvfork.core.scheduler import Scheduler
from kvfork.core.sequence import Sequence


class Census:
    def __init__(self, scheduler: Scheduler, prompt_length: int) -> None:
        self.copies = 0
        self._scheduler = scheduler
        self._prompt_length = prompt_length
        self._logical = 0
        self._prompt_blocks: set[int] = set()
        self._new_blocks: set[int] = set()

    def snapshot(self, sequence: Sequence) -> list[int]:
        """Its blocks by serial, since an id may be freed and used again within one request."""
        return list(map(self._scheduler.pool.serials.__getitem__, sequence.blocks))

    def add(self, snapshot: list[int]) -> None:
        prompt_blocks = blocks_for(self._prompt_length, self._scheduler.block_size)
        self._logical += len(snapshot)
        self._prompt_blocks.update(snapshot[:prompt_blocks])
        self._new_blocks.update(snapshot[prompt_blocks:])

    def memory(self) -> Memory:
        scheduler = self._scheduler
        return memory_figures(
            physical=len(self._prompt_blocks) + len(self._new_blocks),
            logical=self._logical,
            shared=self._prompt_length // scheduler.block_size if scheduler.tables.share else 0,
            copies=self.copies,
            new=len(self._new_blocks),
        )
