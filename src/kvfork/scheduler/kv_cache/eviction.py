"""Which tables give up blocks when the pool is short."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from itertools import chain

from kvfork.scheduler.kv_cache.pool import BlockPool
from kvfork.scheduler.sequence import End, Table

# Cutting costs time for each table that is cut, so a block with many holders takes more with it.
_HOLDERS_PER_BLOCK = 16

Groups = dict[End, dict[Table, None]]


class Evictable:
    """Tables that do not run, in the order in which they lose blocks.

    They are listed by their end, so that a thousand forks of one branch are one entry.
    """

    def __init__(self) -> None:
        self.groups: OrderedDict[End, dict[Table, None]] = OrderedDict()
        self.additions = 0

    def add(self, table: Table, *, first: bool = False) -> None:
        unlist(table)
        table.evictable = self
        self.additions += 1
        if (end := _end(table)) is not None:
            self.groups.setdefault(end, {})[table] = None
            self.groups.move_to_end(end, last=not first)

    def moved(self, table: Table, old: End | None) -> None:
        """Its end is no longer `old`."""
        self.discard(table, old)
        if (end := _end(table)) is not None:
            self.groups.setdefault(end, {})[table] = None

    def discard(self, table: Table, end: End | None) -> None:
        if end is not None:
            tables = self.groups[end]
            del tables[table]
            if not tables:
                del self.groups[end]

    def tables(self) -> list[Table]:
        return [table for tables in self.groups.values() for table in tables]


def unlist(table: Table) -> None:
    if table.evictable:
        table.evictable.discard(table, _end(table))
        table.evictable = None


def group(tables: Iterable[Table]) -> Groups:
    groups: Groups = {}
    for table in tables:
        if (end := _end(table)) is not None:
            groups.setdefault(end, {})[table] = None
    return groups


def choose_losses(
    pool: BlockPool, candidates: Iterable[Groups], shortfall: int, contested: int | None
) -> dict[Table, int] | None:
    """How many blocks each victim loses from its end; None if all of them would not be enough.

    `contested` is a block that the needy sequence must copy, unless its other holders let go.
    """
    dropped: dict[int, int] = {}  # The references to each block that victims would give up.
    freed: set[int] = set()
    seen: list[tuple[int, Iterable[Table]]] = []
    for end, tables in chain.from_iterable(groups.items() for groups in candidates):
        assert isinstance(end, int)
        seen.append((end, tables))
        block: int | None = end
        references, extra = len(tables), len(tables) // _HOLDERS_PER_BLOCK
        while block is not None and len(freed) < shortfall + extra:
            dropped[block] = dropped.get(block, 0) + references
            if pool.refs[block] - dropped[block] > (block == contested):
                break
            freed.add(block)
            block, references = None if block == contested else pool.parent(block), 1
        if len(freed) >= shortfall:
            losses = [(_run(pool, end, freed), tables) for end, tables in seen if end in freed]
            return {table: lost for lost, tables in losses for table in tables}
    return None


def freed_by(pool: BlockPool, dropped: Counter[int], last: int | None, tables: int) -> list[int]:
    """The blocks that would go if tables with one end let go, after the references `dropped`."""
    block, references, freed = last, tables, list[int]()
    while block is not None:
        dropped[block] += references
        if dropped[block] < pool.refs[block]:
            break
        freed.append(block)
        block, references = pool.parent(block), 1
    return freed


def _end(table: Table) -> End | None:
    return table.checkpoint or table.last_block


def _run(pool: BlockPool, block: int | None, among: set[int]) -> int:
    """How many blocks in a row, back from `block`, are `among` some."""
    count = 0
    while block is not None and block in among:
        block, count = pool.parent(block), count + 1
    return count
