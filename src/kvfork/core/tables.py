"""Every change to a block table: fork, copy-on-write, truncation and the prefix cache."""

from kvfork.core.closed_form import blocks_for
from kvfork.core.pool import BlockPool
from kvfork.core.sequence import Sequence, Table
from kvfork.core.step import Copy


class Tables:
    def __init__(self, pool: BlockPool, block_size: int, *, share: bool = True) -> None:
        self.pool = pool
        self.block_size = block_size
        self.share = share
        self.copies: list[Copy] = []  # Owed before the next write.
        self.cow_copies = 0

    def fork(self, source: Table, target: Table, tokens: int) -> None:
        """Give `target` the cache of the first `tokens` of `source`, in place of its own.

        Without sharing the blocks are copied, and with no room for that nothing changes.
        """
        blocks = source.blocks[: blocks_for(tokens, self.block_size)]
        if self.share:
            self.pool.hold(blocks)
            self.truncate(target, 0)
        elif len(blocks) <= self.pool.available + len(target.blocks):
            self.truncate(target, 0)
            for i, block in enumerate(blocks):
                blocks[i] = self._copy(block)
            self.pool.mark_peak()
        else:
            return
        target.blocks, target.computed = blocks, tokens

    def reserve(self, sequence: Sequence) -> bool:
        """Make the slots of all uncomputed tokens the sequence's own, or change nothing."""
        pool, blocks = self.pool, sequence.blocks
        missing = blocks_for(sequence.length, self.block_size) - len(blocks)
        spare = pool.available - missing
        if spare < 0:
            return False
        at = sequence.computed // self.block_size
        if at < len(blocks):
            block = blocks[at]
            shared = pool.refs[block] > 1
            if spare and (shared or block in pool.index):
                blocks[at] = self._copy(block)
                pool.release((block,))
                self.cow_copies += 1
                sequence.cow_copies += 1
            elif shared:
                return False
            elif block in pool.index:  # The prefix cache never makes a request wait.
                pool.index.unseal(block)
        for _ in range(missing):
            blocks.append(pool.allocate())
        pool.mark_peak()
        return True

    def truncate(self, table: Table, tokens: int) -> None:
        """Keep the cache of at most `tokens` tokens."""
        table.computed = min(table.computed, tokens)
        keep = blocks_for(table.computed, self.block_size)
        self.pool.release(table.blocks[keep:])
        del table.blocks[keep:]

    def trim(self, table: Table) -> None:
        """Keep only the full blocks that others hold too, which cost nothing."""
        keep = table.computed // self.block_size
        while keep and self.pool.refs[table.blocks[keep - 1]] == 1:
            keep -= 1
        self.truncate(table, keep * self.block_size)

    def match(self, sequence: Sequence) -> list[int]:
        """The sealed blocks that go on from the sequence's full blocks."""
        size, found = self.block_size, []
        at = sequence.computed // size
        block = sequence.blocks[at - 1] if at else None
        for start in range(at * size, sequence.reusable - size + 1, size):
            content = sequence.content(start, start + size)
            block = None if content is None else self.pool.index.find(block, content)
            if block is None:
                break
            found.append(block)
        return found

    def attach(self, table: Table, found: list[int]) -> None:
        """Append the result of `match`, in place of a partial block."""
        self.pool.hold(found)
        self.truncate(table, table.computed - table.computed % self.block_size)
        table.blocks.extend(found)
        table.computed = len(table.blocks) * self.block_size

    def seal(self, sequence: Sequence, start: int, stop: int) -> None:
        """Enter the blocks that the tokens from `start` to `stop` fill into the prefix index."""
        size, blocks = self.block_size, sequence.blocks
        for at in range(start // size, stop // size):
            content = sequence.content(at * size, (at + 1) * size)
            if content is None:
                break
            self.pool.index.seal(blocks[at], blocks[at - 1] if at else None, content)

    def _copy(self, block: int) -> int:
        copy = self.pool.allocate()
        self.copies.append((block, copy))
        return copy
