"""The pool of reference-counted blocks."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Reversible

from kvfork.core.prefix import PrefixIndex


class BlockPool:
    """Every block is used (it has holders), cached (only the prefix index keeps it) or free.

    Block ids are handed out from 0 and freed ones are reused first, so neither this class nor
    the memory behind the ids costs anything for capacity that was never needed.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.peak_used = 0
        self.allocated = 0
        self.clear()

    def clear(self) -> None:
        """Free every block. The caller drops its tables."""
        self.used = 0
        self.refs: list[int] = []
        self.serials: list[int] = []  # Tells one use of a block id from the next.
        self.index = PrefixIndex()
        self._free: list[int] = []
        self._cached: OrderedDict[int, None] = OrderedDict()  # Least recently used first.

    @property
    def available(self) -> int:
        return self.capacity - self.used

    @property
    def cached(self) -> int:
        return len(self._cached)

    def allocate(self) -> int:
        """Take a free block, or else a cached one. The caller has checked `available`."""
        if self._free:
            block = self._free.pop()
        elif len(self.refs) < self.capacity:
            block = len(self.refs)
            self.refs.append(0)
            self.serials.append(0)
        else:
            block, _ = self._cached.popitem(last=False)
            self.index.unseal(block)
        self.refs[block] = 1
        self.serials[block] = self.allocated = self.allocated + 1
        self.used += 1
        return block

    def hold(self, blocks: Iterable[int]) -> None:
        """Add a reference to each of some used or cached blocks."""
        refs = self.refs
        for block in blocks:
            if not refs[block]:
                del self._cached[block]
                self.used += 1
            refs[block] += 1

    def release(self, blocks: Reversible[int]) -> None:
        """Drop a reference to each block, last first, so that leaves age before their parents."""
        refs = self.refs
        for block in reversed(blocks):
            refs[block] -= 1
            if not refs[block]:
                self.used -= 1
                if block in self.index:
                    self._cache(block)
                else:
                    self._free.append(block)

    def mark_peak(self) -> None:
        """Called once blocks are there to stay, so that a failed admission sets no peak."""
        if self.used > self.peak_used:
            self.peak_used = self.used

    def check(self, tables: Iterable[Iterable[int]]) -> None:
        """Assert that the counts match `tables`, and that used, cached and free partition."""
        holders = Counter(block for table in tables for block in table)
        assert holders == {b: n for b, n in enumerate(self.refs) if n}, "counts differ from tables"
        assert self.used == len(holders)
        assert sorted([*holders, *self._cached, *self._free]) == list(range(len(self.refs)))
        assert len(self.refs) <= self.capacity
        assert all(self.index.elect(block) == block for block in self._cached)
        self.index.check({*holders, *self._cached})

    def _cache(self, block: int) -> None:
        twin = self.index.elect(block)
        if twin == block:
            self._cached[block] = None
            return
        self.index.unseal(block)
        self._free.append(block)
        if twin in self._cached:
            self._cached.move_to_end(twin)
