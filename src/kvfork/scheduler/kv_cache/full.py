"""The cache of full attention: fork, copy-on-write, truncation and prefix hits on block tables."""

from collections import Counter
from collections.abc import Sequence as Some

import numpy as np

from kvfork.scheduler.closed_form import blocks_for
from kvfork.scheduler.kinds import CacheBytes, Kind
from kvfork.scheduler.kv_cache.eviction import Groups, choose_losses, freed_by
from kvfork.scheduler.kv_cache.pool import BlockPool
from kvfork.scheduler.schedule import Chunk, Schedule
from kvfork.scheduler.sequence import Checkpoint, Counted, Sequence, Table


class FullCache:
    """Makes every change to a table. None costs more than the blocks that it adds or drops."""

    states_used = peak_states_used = moves = 0

    def __init__(
        self,
        pool: BlockPool,
        block_size: int,
        sizes: CacheBytes,
        *,
        share: bool,
        prefix_cache: bool,
    ) -> None:
        self.pool = pool
        self.sizes = sizes
        self.block_size = block_size
        self.share = share
        self.prefix_cache = prefix_cache and share
        self.capacity = pool.capacity * sizes.block
        self.max_length = pool.capacity * block_size

    @property
    def used(self) -> int:
        return self.pool.used * self.sizes.block

    @property
    def cached(self) -> int:
        return self.pool.cached * self.sizes.block

    @property
    def peak_used(self) -> int:
        return self.pool.peak_used * self.sizes.block

    def least_blocks(self, tokens: int) -> int:
        return blocks_for(tokens, self.block_size)

    def clear(self) -> None:
        self.pool.clear()

    def fork(self, source: Table, target: Table, tokens: int) -> None:
        pool, count = self.pool, blocks_for(tokens, self.block_size)
        if self.share:
            self._point(target, self._end(source, count), count, tokens)
        elif count <= pool.available + target.num_blocks:
            originals, last = pool.blocks(source.last_block)[:count], None
            self.truncate(target, 0)
            pool.reserve(count)
            for block in originals:
                last = pool.allocate(last)
                pool.copy(block, last)
            self._point(target, last, count, tokens)
            pool.release(last)

    def truncate(self, table: Table, tokens: int) -> None:
        tokens = min(table.computed, tokens)
        count = blocks_for(tokens, self.block_size)
        self._point(table, self._end(table, count), count, tokens)

    def must_copy(self, sequence: Sequence) -> bool:
        """Its next token goes into a block that others hold too."""
        last = sequence.last_block
        partial = sequence.computed % self.block_size
        return last is not None and partial > 0 and self.pool.refs[last] > 1

    def missing(self, sequence: Sequence) -> int:
        """The blocks that its tokens lack."""
        return -(-sequence.length // self.block_size) - sequence.num_blocks - sequence.reserved

    def need(self, sequence: Sequence) -> int:
        return (self.missing(sequence) + self.must_copy(sequence)) * self.sizes.block

    def reserve(self, sequence: Sequence) -> bool:
        spare = self.pool.capacity - self.pool.used - self.missing(sequence)
        if spare <= 0 and spare < self.must_copy(sequence):
            return False
        self.own_last_block(sequence, spare=spare > 0)
        self.set_aside(sequence)
        return True

    def reserve_block(self, sequence: Sequence) -> bool:
        if self.pool.used >= self.pool.capacity:
            return False
        sequence.reserved = 1
        self.pool.reserve(1)
        return True

    def own_last_block(self, sequence: Sequence, *, spare: bool, held: int = 0) -> bool:
        """Make the block that its next token goes into its own. True if that took a copy.

        The caller has `held` references to that block.
        """
        pool, last = self.pool, sequence.last_block
        if last is None or not sequence.computed % self.block_size:
            return False
        indexed = last in pool.index.keys
        if pool.refs[last] - held > 1 or (indexed and spare):
            self._copy_on_write(sequence, last)
            return True
        if indexed:  # The prefix cache never makes a request wait.
            pool.uncache_block(last)
        return False

    def set_aside(self, sequence: Sequence) -> None:
        missing = self.missing(sequence)
        sequence.reserved += missing
        self.pool.reserve(missing)

    def unreserve(self, sequence: Sequence) -> None:
        self.pool.reserve(-sequence.reserved)
        sequence.reserved = 0

    def choose_cuts(
        self, sequence: Sequence, candidates: Some[Groups], shortfall: int, *, last_resort: bool
    ) -> dict[Table, Checkpoint] | None:
        contested = sequence.last_block if self.must_copy(sequence) else None
        losses = choose_losses(self.pool, candidates, -(-shortfall // self.sizes.block), contested)
        if losses is None:
            return None
        return {
            table: self.aim(Checkpoint(), table, (table.num_blocks - lost) * self.block_size)
            for table, lost in losses.items()
        }

    def aim(self, checkpoint: Checkpoint, table: Table, tokens: int) -> Checkpoint:
        """Have `checkpoint` say where the table would end with only that many tokens."""
        checkpoint.computed, checkpoint.num_blocks = tokens, blocks_for(tokens, self.block_size)
        checkpoint.last_block = self._end(table, checkpoint.num_blocks)
        return checkpoint

    def cut(self, table: Table, checkpoint: Checkpoint) -> None:
        self._point(table, checkpoint.last_block, checkpoint.num_blocks, checkpoint.computed)

    def reach(self, sequence: Sequence) -> int:
        return sequence.length

    def grow(self, sequence: Sequence, stop: int) -> None:
        """Lengthen the table to `stop` tokens, and cache the blocks that those fill.

        They are indexed before they are written, for hits in the very same step.
        """
        while sequence.num_blocks * self.block_size < stop:
            sequence.last_block = self.pool.allocate(sequence.last_block)
            sequence.num_blocks += 1
            sequence.reserved -= 1
        known = sequence.length - sequence.in_flight
        self._cache_blocks(sequence, sequence.computed, stop if stop < known else known)

    def add_drafts(self, wanted: Counted) -> None:
        pool, size = self.pool, self.block_size
        for sequence, most in wanted:
            room = (sequence.num_blocks + pool.capacity - pool.used) * size - sequence.length
            sequence.drafts = most if most < room else room
            while sequence.num_blocks * size < sequence.length + sequence.drafts:
                pool.reserve(1)
                sequence.last_block = pool.allocate(sequence.last_block)
                sequence.num_blocks += 1

    def trim(self, accepted: Counted) -> None:
        self.count_drafts(accepted)
        self.drop_drafts(accepted)

    def count_drafts(self, accepted: Counted) -> None:
        """As in decoding, a block is cached once a token lies past it."""
        for sequence, count in accepted:
            start, sequence.computed = sequence.computed, sequence.computed + count
            if -start % self.block_size < count:
                self._cache_blocks(sequence, start, sequence.computed - 1)

    def drop_drafts(self, accepted: Counted) -> None:
        pool = self.pool
        for sequence, _ in accepted:
            while (sequence.num_blocks - 1) * self.block_size >= sequence.computed:
                block: int = sequence.last_block  # type: ignore[assignment]
                sequence.last_block, sequence.num_blocks = (
                    pool.parents[block],
                    sequence.num_blocks - 1,
                )
                pool.refs[sequence.last_block] += 1
                pool.release(block)

    def cache_last_block(self, sequence: Sequence) -> None:
        self._cache_blocks(sequence, sequence.computed, sequence.computed)

    def make_schedule(self, chunks: list[Chunk]) -> Schedule:
        copies, self.pool.copies = self.pool.copies, []
        return Schedule(copies, chunks)

    def commit(self) -> None:
        """Tables were changed as the step was made."""

    def slide(self) -> None:
        """Full attention leaves nothing behind."""

    def restore(
        self, sequence: Sequence, last: int | None, shared: int, tokens: int, known: int
    ) -> bool:
        if (missing := blocks_for(tokens, self.block_size) - shared) > self.pool.available:
            return False
        self._point(sequence, last, shared, shared * self.block_size)
        sequence.reserved = missing
        self.pool.reserve(missing)
        self.grow(sequence, tokens)
        sequence.computed = tokens
        return True

    def held_only_by(self, groups: Groups) -> tuple[int, int]:
        dropped = Counter[int]()
        ends = ((next(iter(tables)).last_block, len(tables)) for tables in groups.values())
        return sum(len(freed_by(self.pool, dropped, *end)) for end in ends), 0

    def parts(self, table: Table) -> dict[int, int]:
        return {}

    def address(self, kind: Kind, owner: int) -> int:
        return owner

    def addresses(self, blocks: np.ndarray) -> dict[Kind, np.ndarray]:
        return {Kind.FULL: blocks}

    def check(self, tables: list[Table], running: list[Sequence]) -> None:
        drafts: dict[Table, int] = {sequence: sequence.drafts for sequence in running}
        for table in tables:
            assert len(self.pool.blocks(table.last_block)) == table.num_blocks
            assert table.num_blocks == blocks_for(
                table.computed + drafts.get(table, 0), self.block_size
            )
        last_blocks = (table.last_block for table in tables if table.last_block is not None)
        self.pool.check(last_blocks, sum(sequence.reserved for sequence in running))

    def take_hits(self, sequence: Sequence) -> bool:
        self.follow_index(sequence, sequence)
        return True

    def return_hits(self, sequence: Sequence, tokens: int) -> None:
        self.truncate(sequence, tokens - tokens % self.block_size)

    def follow_index(self, table: Table, sequence: Sequence) -> None:
        """Go on from a table's full blocks with those of the sequence that the index has."""
        pool, size, found = self.pool, self.block_size, []
        count = table.computed // size
        block = last = self._end(table, count)
        for start in range(count * size, sequence.reusable - size + 1, size):
            content = sequence.content(start, start + size)
            block = None if content is None else pool.index.find(block, content)
            if block is None:
                break
            found.append(block)
        if not found:
            return
        # A used block brings the chain before it, which may be of duplicates of those found.
        used = next((at for at in range(len(found), 0, -1) if pool.refs[found[at - 1]]), 0)
        last = found[used - 1] if used else last
        pool.hold(last)
        for block in found[used:]:
            pool.revive(block, last)
            last = block
        count += len(found)
        self._point(table, last, count, count * size)
        pool.release(last)

    def _cache_blocks(self, sequence: Sequence, start: int, stop: int) -> None:
        """The blocks that end from `start` to `stop`."""
        pool, size = self.pool, self.block_size
        first, end = (start - 1) // size if start else 0, stop // size
        if first >= end or not self.prefix_cache:
            return
        blocks = pool.last_blocks(sequence.last_block, sequence.num_blocks - first)
        for at, block in zip(range(first, end), blocks, strict=False):
            if block not in pool.index.keys:
                if (content := sequence.content(at * size, (at + 1) * size)) is None:
                    return
                pool.cache_block(block, pool.parents[block] if at else None, content)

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
        pool.copy(block, copy)
        self._point(sequence, copy, sequence.num_blocks, sequence.computed)
        pool.release(copy)
        pool.cow_copies += 1
        sequence.cow_copies += 1
