"""Which tables give way when a pool with windows or states is short, and how far they go back.

Such a table cannot lose a block or two, since it could not resume there. It goes back to the
nearest checkpoint of its ancestors that others still hold, or else to nothing.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from collections.abc import Sequence as Some
from typing import Any

from kvfork.scheduler.kv_cache.eviction import Groups, freed_by
from kvfork.scheduler.kv_cache.hybrid import Hybrid
from kvfork.scheduler.kv_cache.pool import BlockPool
from kvfork.scheduler.sequence import Checkpoint, Sequence, Table

Group = tuple[Checkpoint, Mapping[Table, None]]


class Trial:
    """What would be freed, if the tables that it is told of let go of everything."""

    def __init__(self, pool: BlockPool, hybrid: Hybrid[Any], needy: Sequence) -> None:
        self.blocks: set[int] = set()
        self.parts: set[Hashable] = set()
        self.dropped_refs = Counter[int]()
        self.dropped_pins = Counter[Hashable]()
        self.victims: dict[Checkpoint, list[Table]] = {}
        self._pool = pool
        self._hybrid = hybrid
        self._needy = needy
        self._seen: dict[Checkpoint, list[Mapping[Table, None]]] = {}

    def add(self, checkpoint: Checkpoint, tables: Mapping[Table, None]) -> bool:
        """False if others would still hold their checkpoint."""
        groups = self._seen.setdefault(checkpoint, [])
        groups.append(tables)
        own = checkpoint is self._needy.checkpoint
        if sum(map(len, groups)) + own < checkpoint.refs:
            return False
        victims = self.victims[checkpoint] = [table for group in groups for table in group]
        for part in () if own else self._hybrid.parts(checkpoint.hold):
            self.dropped_pins[part] += 1
            if self.dropped_pins[part] == self._hybrid.pins(part):
                self.parts.add(part)
        last = victims[0].last_block
        self.blocks.update(freed_by(self._pool, self.dropped_refs, last, len(victims)))
        return True

    def cuts(self) -> dict[Table, Checkpoint]:
        """Of the victims that play a part in what is freed."""
        checkpoints = dict.fromkeys(filter(self._helps, self.victims))

        def stays(checkpoint: Checkpoint) -> bool:
            # The needy sequence may be about to write over a checkpoint that is its alone.
            return checkpoint not in checkpoints and (
                checkpoint is not self._needy.checkpoint or checkpoint.refs > 1
            )

        return {
            table: _refuge(table, stays)
            for checkpoint in checkpoints
            for table in self.victims[checkpoint]
        }

    def _helps(self, checkpoint: Checkpoint) -> bool:
        last, own = self.victims[checkpoint][0].last_block, self._needy
        if last in self.blocks or last == own.last_block:
            return True
        contested = own.checkpoint.hold if own.checkpoint else None
        parts = self._hybrid.parts(checkpoint.hold)
        return checkpoint.hold is contested or any(part in self.parts for part in parts)


def in_order(
    candidates: Some[Groups], own: Checkpoint | None, *, last_resort: bool
) -> Iterator[Group]:
    """Idle ones first, and of those the roots of trees last.

    What those who wait have in common with others is spared while anybody can be preempted.
    """
    spared: list[Group] = []
    for rank, groups in enumerate(candidates):
        roots: list[Group] = []
        for checkpoint, tables in groups.items():
            assert isinstance(checkpoint, Checkpoint)
            if rank and (checkpoint.ancestral or checkpoint is own):
                spared.append((checkpoint, tables))
            elif checkpoint.ancestral and not any(checkpoint.ancestors()):
                roots.append((checkpoint, tables))
            else:
                yield checkpoint, tables
        yield from roots
    if last_resort:
        yield from sorted(
            spared, key=lambda group: (group[0] is own, not any(group[0].ancestors()))
        )


def _refuge(table: Table, stays: Callable[[Checkpoint], bool]) -> Checkpoint:
    assert table.checkpoint
    found = next(filter(stays, table.checkpoint.ancestors()), Checkpoint())
    pinned_prompt = (
        table.request.pinned_prompt if isinstance(table, Sequence) and table.request else None
    )
    if (
        pinned_prompt
        and pinned_prompt.checkpoint
        and stays(pinned_prompt.checkpoint)
        and found.computed < pinned_prompt.computed <= table.computed
    ):
        return pinned_prompt.checkpoint
    return found
