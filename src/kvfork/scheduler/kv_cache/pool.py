"""The pool of reference-counted blocks."""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Iterator

from kvfork.scheduler.kinds import Copy, Kind
from kvfork.scheduler.kv_cache.prefix import PrefixIndex

_ONE_MORE = array("i", [0])


class BlockPool:
    """Every block is used, cached (only the prefix index keeps it) or free.

    Used blocks form trees: each refers to the block before it, and a first block to itself. So a
    block table is one reference, to its last block, and a fork costs the same at any length.

        A ──────────────> [2] ─┐
                               ├─> [1] ─> [0]       refs: [0] 1, [1] 2, [2] 1, [3] 2
        B, C ───────────> [3] ─┘

    Block ids are handed out from 0 and freed ones are reused first, so neither this class nor
    the memory behind the ids costs anything for capacity that was never needed.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.peak_used = 0
        self.allocated = 0
        self.cow_copies = 0
        self.clear()

    def clear(self) -> None:
        """Free every block. The caller drops its tables."""
        self.used = 0  # With those that are reserved, and have no id yet.
        self.refs: list[int] = []
        self.parents = array("i")
        self.serials: list[int] = []  # Tells one use of a block id from the next.
        self.listed = array("i")  # For `RunFinder`. It is -1 for a block that is newly in use.
        self.index = PrefixIndex()
        self.copies: list[Copy] = []  # Owed before the next write.
        self._free: list[int] = []
        self._made = 0  # Ids.
        self._cached: OrderedDict[int, None] = OrderedDict()  # Least recently used first.

    @property
    def available(self) -> int:
        return self.capacity - self.used

    @property
    def cached(self) -> int:
        return len(self._cached)

    def parent(self, block: int) -> int | None:
        parent = self.parents[block]
        return None if parent == block else parent

    def backwards(self, last: int | None, count: int) -> Iterator[tuple[int, int]]:
        """The places and the blocks of a table of `count`, from its last."""
        for at in reversed(range(count)):
            assert last is not None
            yield at, last
            last = self.parents[last]

    def last_blocks(self, last: int | None, count: int) -> list[int]:
        """The last `count` of a table, in order. Unlike `backwards`, it makes no call for each."""
        blocks: list[int] = []
        block: int = last  # type: ignore[assignment]
        for _ in range(count):
            blocks += [block]
            block = self.parents[block]
        return blocks[::-1]

    def blocks(self, last: int | None) -> list[int]:
        """A whole table, in order."""
        blocks = []
        while last is not None:
            blocks.append(last)
            last = self.parent(last)
        return blocks[::-1]

    def reserve(self, count: int) -> None:
        """Set some of the available blocks aside, or with a negative count give them back."""
        self.used += count
        if self.used > self.peak_used:
            self.peak_used = self.used

    def allocate(self, parent: int | None) -> int:
        """A reserved block to follow `parent`, which takes over the caller's reference to that."""
        if self._free:
            block = self._free.pop()
        elif (block := self._made) < self.capacity:
            self._made += 1
            self.refs += [0]
            self.serials += [0]
            self.parents += _ONE_MORE
            self.listed += _ONE_MORE
        else:
            block, _ = self._cached.popitem(last=False)
            self.uncache_block(block)
        self.refs[block], self.listed[block] = 1, -1
        self.parents[block] = block if parent is None else parent
        self.serials[block] = self.allocated = self.allocated + 1
        return block

    def revive(self, block: int, parent: int | None) -> None:
        """As `allocate`, but of one cached block, whose content stays."""
        del self._cached[block]
        self.used += 1
        self.refs[block], self.listed[block] = 1, -1
        self.parents[block] = block if parent is None else parent

    def copy(self, source: int, target: int) -> None:
        self.copies.append((Kind.FULL, source, target))

    def cache_block(self, block: int, parent: int | None, content: Hashable) -> None:
        self.index.cache_block(block, parent, content)

    def uncache_block(self, block: int) -> None:
        self.index.uncache_block(block)

    def hold(self, block: int | None) -> None:
        if block is not None:
            self.refs[block] += 1

    def release(self, block: int | None) -> None:
        """Drop a reference. Blocks go last first, so leaves age before their parents."""
        refs, parents, indexed = self.refs, self.parents, self.index.keys
        while block is not None:
            refs[block] -= 1
            if refs[block]:
                return
            self.used -= 1
            if block in indexed:
                if (duplicate := self.index.elect(block)) == block:
                    self._keep(block)
                else:
                    self._yield_to(duplicate, block)
            else:
                self._discard(block)
            parent = parents[block]
            block = None if parent == block else parent

    def check(self, last_blocks: Iterable[int], reserved: int) -> None:
        """Assert that the counts match the tables, and that used, cached and free partition."""
        used = {block: count for block, count in enumerate(self.refs) if count}
        links = Counter(parent for block in used if (parent := self.parent(block)) is not None)
        assert links + Counter(last_blocks) == used, "counts differ from tables"
        assert len(used) + reserved == self.used <= self.capacity
        assert sorted([*used, *self._cached, *self._free]) == list(range(len(self.refs)))
        assert len(self.refs) <= self.capacity
        assert all(self.index.elect(block) == block for block in self._cached)
        self.index.check({*used, *self._cached})

    def _yield_to(self, duplicate: int, block: int) -> None:
        self.uncache_block(block)
        self._discard(block)
        if duplicate in self._cached:
            del self._cached[duplicate]
            self._keep(duplicate)

    def _keep(self, block: int) -> None:
        self._cached[block] = None

    def _discard(self, block: int) -> None:
        self._free.append(block)
