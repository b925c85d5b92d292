"""Which tables give way when a pool with windows or states is short, and how far they go back.

Such a table cannot lose a block or two, since it could not resume there. It goes back to the
nearest tip of its ancestors that others still hold, or else to nothing.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from collections.abc import Sequence as Some
from typing import Any

from kvfork.scheduler.kv_cache.hybrid import Bounded
from kvfork.scheduler.kv_cache.eviction import Groups
from kvfork.scheduler.kv_cache.pool import BlockPool
from kvfork.scheduler.sequence import Sequence, Table, Tip

Group = tuple[Tip, Mapping[Table, None]]


class Trial:
    """What would be freed, if the tables that it is told of let go of everything."""

    def __init__(self, pool: BlockPool, bounded: Bounded[Any], needy: Sequence) -> None:
        self.blocks: set[int] = set()
        self.parts: set[Hashable] = set()
        self.dropped_refs = Counter[int]()
        self.dropped_pins = Counter[Hashable]()
        self.victims: dict[Tip, list[Table]] = {}
        self._pool = pool
        self._bounded = bounded
        self._needy = needy
        self._seen: dict[Tip, list[Mapping[Table, None]]] = {}

    def add(self, tip: Tip, tables: Mapping[Table, None]) -> bool:
        """False if others would still hold their tip."""
        groups = self._seen.setdefault(tip, [])
        groups.append(tables)
        own = tip is self._needy.tip
        if sum(map(len, groups)) + own < tip.refs:
            return False
        victims = self.victims[tip] = [table for group in groups for table in group]
        for part in () if own else self._bounded.parts(tip.hold):
            self.dropped_pins[part] += 1
            if self.dropped_pins[part] == self._bounded.pins(part):
                self.parts.add(part)
        block, references = victims[0].last_block, len(victims)
        while block is not None:
            self.dropped_refs[block] += references
            if self.dropped_refs[block] < self._pool.refs[block]:
                break
            self.blocks.add(block)
            block, references = self._pool.parent(block), 1
        return True

    def cuts(self) -> dict[Table, Tip]:
        """Of the victims that play a part in what is freed."""
        tips = dict.fromkeys(filter(self._helps, self.victims))

        def stays(tip: Tip) -> bool:
            # The needy sequence may be about to write over a tip that is its alone.
            return tip not in tips and (tip is not self._needy.tip or tip.refs > 1)

        return {table: _refuge(table, stays) for tip in tips for table in self.victims[tip]}

    def _helps(self, tip: Tip) -> bool:
        last, own = self.victims[tip][0].last_block, self._needy
        if last in self.blocks or last == own.last_block:
            return True
        contested = own.tip.hold if own.tip else None
        parts = self._bounded.parts(tip.hold)
        return tip.hold is contested or any(part in self.parts for part in parts)


def in_order(candidates: Some[Groups], own: Tip | None, *, last_resort: bool) -> Iterator[Group]:
    """Idle ones first, and of those the roots of trees last.

    What those who wait have in common with others is spared while anybody can be preempted.
    """
    spared: list[Group] = []
    for rank, groups in enumerate(candidates):
        roots: list[Group] = []
        for tip, tables in groups.items():
            assert isinstance(tip, Tip)
            if rank and (tip.ancestral or tip is own):
                spared.append((tip, tables))
            elif tip.ancestral and not any(tip.ancestors()):
                roots.append((tip, tables))
            else:
                yield tip, tables
        yield from roots
    if last_resort:
        yield from sorted(
            spared, key=lambda group: (group[0] is own, not any(group[0].ancestors()))
        )


def _refuge(table: Table, stays: Callable[[Tip], bool]) -> Tip:
    assert table.tip
    found = next(filter(stays, table.tip.ancestors()), Tip())
    guard = table.request.guard if isinstance(table, Sequence) and table.request else None
    if (
        guard
        and guard.tip
        and stays(guard.tip)
        and found.computed < guard.computed <= table.computed
    ):
        return guard.tip
    return found
