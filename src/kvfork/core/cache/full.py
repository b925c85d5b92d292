"""The cache of full attention: fork, copy-on-write, truncation and prefix hits on block tables."""

from kvfork.core.cache.kinds import Kind
from kvfork.core.cache.pool import BlockPool
from kvfork.core.closed_form import blocks_for
from kvfork.core.sequence import Sequence, Table
from kvfork.core.step import Copy


class FullCache:
    """Makes every change to a table. None costs more than the blocks that it adds or drops."""

    def __init__(
        self, pool: BlockPool, block_size: int, *, share: bool = True, prefix_cache: bool = True
    ) -> None:
        self.pool = pool
        self.block_size = block_size
        self.share = share
        self.prefix_cache = prefix_cache and share
        self.copies: list[Copy] = []  # Owed before the next write.
        self.cow_copies = 0

    def blocks(self, table: Table) -> list[int]:
        """The whole table, in order."""
        blocks, block = [], table.last_block
        while block is not None:
            blocks.append(block)
            block = self.pool.parent(block)
        return blocks[::-1]

    def fork(self, source: Table, target: Table, tokens: int) -> None:
        """Give `target` the cache of the first `tokens` of `source`, in place of its own.

        Without sharing the blocks are copied, and with no room for that nothing changes.
        """
        pool, count = self.pool, blocks_for(tokens, self.block_size)
        if self.share:
            self._point(target, self._end(source, count), count, tokens)
        elif count <= pool.available + target.num_blocks:
            originals, last = self.blocks(source)[:count], None
            self.truncate(target, 0)
            pool.reserve(count)
            for block in originals:
                last = pool.allocate(last)
                self.copies.append((Kind.FULL, block, last))
            self._point(target, last, count, tokens)
            pool.release(last)

    def truncate(self, table: Table, tokens: int) -> None:
        """Keep the cache of at most `tokens` tokens."""
        tokens = min(table.computed, tokens)
        count = blocks_for(tokens, self.block_size)
        self._point(table, self._end(table, count), count, tokens)

    def must_copy(self, sequence: Sequence) -> bool:
        """Its next token goes into a block that others hold too."""
        last = sequence.last_block
        partial = sequence.computed % self.block_size
        return last is not None and partial > 0 and self.pool.refs[last] > 1

    def need(self, sequence: Sequence) -> int:
        """The blocks that `reserve` takes."""
        have = sequence.num_blocks + sequence.reserved
        return blocks_for(sequence.length, self.block_size) - have + self.must_copy(sequence)

    def reserve(self, sequence: Sequence) -> bool:
        """Make the slots of all uncomputed tokens the sequence's own, or change nothing."""
        pool, last, size = self.pool, sequence.last_block, self.block_size
        missing = -(-sequence.length // size) - sequence.num_blocks - sequence.reserved
        spare = pool.capacity - pool.used - missing
        if spare < 0:
            return False
        if last is not None and sequence.computed % size:
            shared, sealed = pool.refs[last] > 1, last in pool.index.keys
            if spare and (shared or sealed):
                self._copy_on_write(sequence, last)
            elif shared:
                return False
            elif sealed:  # The prefix cache never makes a request wait.
                pool.index.unseal(last)
        sequence.reserved += missing
        pool.reserve(missing)
        return True

    def unreserve(self, sequence: Sequence) -> None:
        self.pool.reserve(-sequence.reserved)
        sequence.reserved = 0

    def grow(self, sequence: Sequence, stop: int) -> None:
        """Lengthen the table to `stop` tokens, and seal the blocks that those fill.

        They are sealed before they are written, for hits in the very same step.
        """
        pool, size, last = self.pool, self.block_size, sequence.last_block
        sealing, count = self.prefix_cache, -(-stop // size)
        for at in range(sequence.computed // size, count):
            if at >= sequence.num_blocks:
                last = pool.allocate(last)
            if sealing and (at + 1) * size <= stop:
                assert last is not None
                content = sequence.content(at * size, (at + 1) * size)
                if sealing := content is not None:
                    pool.index.seal(last, pool.parents[last] if at else None, content)
        sequence.reserved -= count - sequence.num_blocks
        sequence.last_block, sequence.num_blocks = last, count

    def take_hits(self, sequence: Sequence) -> None:
        """Go on from the sequence's full blocks with any that the prefix index has."""
        pool, size, found = self.pool, self.block_size, []
        count = sequence.computed // size
        block = last = self._end(sequence, count)
        for start in range(count * size, sequence.reusable - size + 1, size):
            content = sequence.content(start, start + size)
            block = None if content is None else pool.index.find(block, content)
            if block is None:
                break
            found.append(block)
        if not found:
            return
        # A used block brings the chain before it, which may be of twins of those found.
        used = next((at for at in range(len(found), 0, -1) if pool.refs[found[at - 1]]), 0)
        last = found[used - 1] if used else last
        pool.hold(last)
        for block in found[used:]:
            pool.revive(block, last)
            last = block
        count += len(found)
        self._point(sequence, last, count, count * size)
        pool.release(last)

    def _end(self, table: Table, count: int) -> int | None:
        """The last of a table's first `count` blocks."""
        block, parents = table.last_block, self.pool.parents
        if block is None or not count:
            return None
        for _ in range(table.num_blocks - count):
            block = parents[block]
        return block

    def _point(self, table: Table, last: int | None, count: int, tokens: int) -> None:
        old = table.last_block
        table.last_block, table.num_blocks, table.computed = last, count, tokens
        if last != old:
            self.pool.hold(last)
            self.pool.release(old)
            if table.evictable:
                table.evictable.moved(table, old)

    def _copy_on_write(self, sequence: Sequence, block: int) -> None:
        pool = self.pool
        parent = pool.parent(block)
        pool.hold(parent)
        pool.used += 1  # No peak yet: the original may be about to go.
        copy = pool.allocate(parent)
        self.copies.append((Kind.FULL, block, copy))
        self._point(sequence, copy, sequence.num_blocks, sequence.computed)
        pool.release(copy)
        self.cow_copies += 1
        sequence.cow_copies += 1
