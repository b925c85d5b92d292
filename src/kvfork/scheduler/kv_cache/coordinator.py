"""The cache of a model with windows or states: where can a sequence resume?

Forks, rewinds, prefix hits and evictions get one answer, which is the last position that both
kinds of cache can serve. Blocks past that are let go, and their tokens are computed again.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence as Some
from typing import Any

import numpy as np

from kvfork.scheduler.closed_form import blocks_for
from kvfork.scheduler.kinds import CacheBytes, Kind
from kvfork.scheduler.kv_cache.arena import Arena
from kvfork.scheduler.kv_cache.arena_pool import ArenaPool
from kvfork.scheduler.kv_cache.eviction import Groups
from kvfork.scheduler.kv_cache.full import FullCache
from kvfork.scheduler.kv_cache.hybrid import Found, Hybrid
from kvfork.scheduler.kv_cache.pool import BlockPool
from kvfork.scheduler.kv_cache.recurrent import RecurrentCache
from kvfork.scheduler.kv_cache.retreat import Trial, in_order
from kvfork.scheduler.kv_cache.window import WindowCache
from kvfork.scheduler.schedule import Chunk, Schedule
from kvfork.scheduler.sequence import Checkpoint, Counted, Sequence, Table

# Each draft may take a whole state, so drafts evict no more than leaves them this part of the pool.
_DRAFTS_SHARE = 8


class Coordinator:
    """Every table with a block has a checkpoint, which pins what it needs of the hybrid kind."""

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        sizes: CacheBytes,
        *,
        max_batch_tokens: int,
        share: bool,
        prefix_cache: bool,
    ) -> None:
        assert sizes.hybrid
        self.sizes = sizes
        self.block_size = block_size
        self.share = share
        self.prefix_cache = prefix_cache = prefix_cache and share
        self.capacity = sizes.pool(num_blocks)
        self.peak_used = self.peak_states_used = 0
        self._arena = arena = Arena(sizes, self.capacity)
        self._part = sizes.of(sizes.hybrid)
        pool = ArenaPool(arena, num_blocks)
        self.pool: BlockPool = pool
        self._full = FullCache(pool, block_size, sizes, share=share, prefix_cache=prefix_cache)
        self._hybrid: Hybrid[Any]
        if sizes.hybrid is Kind.STATE:
            self._hybrid = RecurrentCache(pool, arena, sizes, block_size, prefix_cache=prefix_cache)
        else:
            self._hybrid = WindowCache(
                pool, arena, sizes, block_size,
                max_batch_tokens=max_batch_tokens, prefix_cache=prefix_cache,
            )  # fmt: skip
        pool.dependent = self._hybrid
        self.max_length = self._hybrid.max_length(self.capacity)
        self._grown: list[Checkpoint] = []

    @property
    def used(self) -> int:
        return self.pool.used * self.sizes.block + self._hybrid.used * self._part

    @property
    def moves(self) -> int:
        return self._arena.moves

    @property
    def cached(self) -> int:
        return sum(len(group.cached) * group.size for group in self._arena.groups.values())

    @property
    def states_used(self) -> int:
        return self._hybrid.used if self.sizes.state else 0

    def least_blocks(self, tokens: int) -> int:
        def length(num_blocks: int) -> int:
            return self._hybrid.max_length(self.sizes.pool(num_blocks))

        return bisect_left(range(tokens + 1), tokens, 1, key=length)

    def clear(self) -> None:
        self.pool.clear()
        self._arena.clear()
        self._hybrid.clear()
        self._grown = []

    def fork(self, source: Table, target: Table, tokens: int) -> None:
        if not (source.checkpoint and tokens > target.computed):
            return
        if self.share and tokens == source.computed:
            source.checkpoint.writable = False
            self._move(target, source.checkpoint.at(source))
        elif found := self._hybrid.find(source, tokens, target.computed, self._room()):
            if self.share:
                self._resume(target, source, found, source.checkpoint.last_within(found.position))
            else:
                self._duplicate(source, target, found)

    def truncate(self, table: Table, tokens: int) -> None:
        if not (table.checkpoint and tokens < table.computed):
            return
        if tokens and (found := self._hybrid.find(table, tokens, 0, self._room())):
            self._resume(table, table, found, table.checkpoint.last_within(found.position))
        else:
            self._move(table, Checkpoint())

    def take_hits(self, sequence: Sequence) -> bool:
        full, hybrid, floor = self._full, self._hybrid, sequence.computed
        hits = Table()
        full.fork(sequence, hits, floor)
        full.follow_index(hits, sequence)
        found = hybrid.find_hit(hits, floor, self._room()) if hits.computed > floor else None
        position = found.position if found else floor
        ready = not hybrid.expected(hits, position)
        if hits.computed > position:
            sequence.junction = hits.computed
        full.truncate(hits, position)
        if found and ready and self.used <= self.capacity:
            self._resume(sequence, hits, found, self._ancestor(sequence))
        full.truncate(hits, 0)
        return ready

    def return_hits(self, sequence: Sequence, tokens: int) -> None:
        if not tokens:  # It may no longer be able to resume anywhere else.
            self.truncate(sequence, 0)

    def need(self, sequence: Sequence) -> int:
        shared = sequence.checkpoint is not None and sequence.checkpoint.refs > 1
        return self._need(sequence, self._full.must_copy(sequence), shared, {})

    def reserve(self, sequence: Sequence) -> bool:
        full, pool, hybrid = self._full, self.pool, self._hybrid
        spare = self.capacity - self.used - self.need(sequence)
        if spare < 0:
            return False
        if (checkpoint := sequence.checkpoint) and (checkpoint.refs > 1 or checkpoint.ancestral):
            own = Checkpoint(hybrid.pin(checkpoint.hold), self._ancestor(sequence))
            self._move(sequence, own.at(sequence))
        # The original's part is still to be copied, so the block must not go before that.
        pool.hold(last := sequence.last_block)
        if full.own_last_block(sequence, spare=spare >= self.sizes.whole_block, held=1):
            assert sequence.checkpoint
            assert sequence.last_block is not None
            hybrid.replace_last(sequence.checkpoint.hold, sequence.last_block)
        pool.release(last)
        full.set_aside(sequence)
        hybrid.reserve(sequence, hybrid.need(sequence, False, {}))
        return True

    def reserve_block(self, sequence: Sequence) -> bool:
        fits = self.used + self.sizes.whole_block <= self.capacity
        if not (fits and self._hybrid.takes_block_simply(sequence)):
            return False
        sequence.reserved = 1
        self.pool.reserve(1)
        if self.sizes.window:
            self._hybrid.reserve(sequence, 1)
        return True

    def unreserve(self, sequence: Sequence) -> None:
        self._full.unreserve(sequence)
        self._hybrid.unreserve(sequence)

    def choose_cuts(
        self, sequence: Sequence, candidates: Some[Groups], shortfall: int, *, last_resort: bool
    ) -> dict[Table, Checkpoint] | None:
        trial, own, last = (
            Trial(self.pool, self._hybrid, sequence),
            sequence.checkpoint,
            sequence.last_block,
        )
        need, contested = self.need(sequence), self._full.must_copy(sequence)
        for checkpoint, tables in in_order(candidates, own, last_resort=last_resort):
            if not trial.add(checkpoint, tables):
                continue
            copies = (
                contested
                and last is not None
                and self.pool.refs[last] > trial.dropped_refs[last] + 1
            )
            shared = own is not None and own.refs > 1 and own not in trial.victims
            saved = need - self._need(sequence, copies, shared, trial.dropped_pins)
            freed = len(trial.blocks) * self.sizes.block + len(trial.parts) * self._part
            if freed + saved >= shortfall:
                return trial.cuts()
        return None

    def cut(self, table: Table, checkpoint: Checkpoint) -> None:
        self._move(table, checkpoint)

    def reach(self, sequence: Sequence) -> int:
        return self._hybrid.reach(sequence)

    def grow(self, sequence: Sequence, stop: int) -> None:
        blocks = sequence.num_blocks
        self._full.grow(sequence, stop)
        if not sequence.checkpoint:
            sequence.checkpoint = Checkpoint()
            sequence.checkpoint.refs = 1
        self._hybrid.grow(sequence, sequence.num_blocks - blocks, stop)
        self._grown += [sequence.checkpoint]

    def add_drafts(self, wanted: Counted) -> None:
        block, state, size = self.sizes.whole_block, self.sizes.state, self.block_size
        free, granted = self.capacity - self.used, Counted()
        free = min(free, max(free - self.cached, self.capacity // _DRAFTS_SHARE))
        for sequence, most in wanted:
            spare = sequence.num_blocks * size - sequence.length
            for count in range(most, 0, -1):
                if (cost := -((spare - count) // size) * block + count * state) <= free:
                    free -= cost
                    granted += [(sequence, count)]
                    break
        self._full.add_drafts(granted)
        self._hybrid.add_drafts([sequence for sequence, _ in granted])

    def trim(self, accepted: Counted) -> None:
        self._full.count_drafts(accepted)
        self._hybrid.trim(accepted)
        self._full.drop_drafts(accepted)

    def cache_last_block(self, sequence: Sequence) -> None:
        if self.prefix_cache and sequence.checkpoint:
            self._full.cache_last_block(sequence)
            self._hybrid.cache_last_block(sequence)

    def make_schedule(self, chunks: list[Chunk]) -> Schedule:
        segments = self._hybrid.segments(chunks, self._room())
        self._note_peak()
        copies, self._arena.copies = self._arena.copies, []
        return Schedule(copies, chunks, segments)

    def commit(self) -> None:
        for checkpoint in self._grown:
            checkpoint.writable = True
        self._grown = []
        self._hybrid.commit()

    def slide(self) -> None:
        self._hybrid.slide()

    def restore(
        self, sequence: Sequence, last: int | None, shared: int, tokens: int, known: int
    ) -> bool:
        parts = self._hybrid.parts_at(tokens, known)
        size = (blocks_for(tokens, self.block_size) - shared) * self.sizes.block
        if not parts or self.used + size + parts * self._part > self.capacity:
            return False
        self._full.restore(sequence, last, shared, tokens, known)
        sequence.checkpoint = Checkpoint(self._hybrid.restore(sequence, known))
        sequence.checkpoint.refs = 1
        self._note_peak()
        return True

    def held_only_by(self, groups: Groups) -> tuple[int, int]:
        trial = Trial(self.pool, self._hybrid, Sequence(0))
        for checkpoint, tables in in_order([groups], None, last_resort=False):
            trial.add(checkpoint, tables)
        return self._full.held_only_by(groups)[0], len(trial.parts)

    def parts(self, table: Table) -> dict[int, int]:
        return self._hybrid.offsets(table.checkpoint.hold) if table.checkpoint else {}

    def address(self, kind: Kind, owner: int) -> int:
        return self._arena.groups[kind].address(owner)

    def addresses(self, blocks: np.ndarray) -> dict[Kind, np.ndarray]:
        found: dict[Kind, np.ndarray] = {}
        for kind, group in self._arena.groups.items():
            if kind is not Kind.STATE:
                group.list_owners(len(self.pool.refs))
                found[kind] = (
                    group.first + group.direction * np.frombuffer(group.places, "i")[blocks]
                )
        return found

    def check(self, tables: list[Table], running: list[Sequence]) -> None:
        self._full.check(tables, running)
        checkpoints = {table.checkpoint: table for table in tables if table.checkpoint}
        assert Counter(table.checkpoint for table in tables) == {
            checkpoint: checkpoint.refs for checkpoint in checkpoints
        }
        for table in tables:
            assert table.checkpoint
            first = (
                table.checkpoint if table.checkpoint.ancestral else checkpoints[table.checkpoint]
            )
            assert (table.last_block, table.computed) == (first.last_block, first.computed)
            assert not (
                table.checkpoint.writable
                and (table.checkpoint.refs > 1 or table.checkpoint.ancestral)
            )
        self._hybrid.check(checkpoints, sum(sequence.reserved_parts for sequence in running))
        assert self.used <= self.capacity

    def _room(self) -> int:
        return (self.capacity - self.used) // self._part

    def _need(self, sequence: Sequence, copies: bool, shared: bool, dropped: Any) -> int:
        blocks = self._full.missing(sequence) * self.sizes.block + copies * self.sizes.whole_block
        return blocks + self._hybrid.need(sequence, shared, dropped) * self._part

    def _ancestor(self, table: Table) -> Checkpoint | None:
        """For a table that is about to go on from its checkpoint."""
        if table.checkpoint and table.checkpoint.refs > 1:
            table.checkpoint.at(table).ancestral = True
            return table.checkpoint
        return table.checkpoint and next(table.checkpoint.ancestors(), None)

    def _resume(
        self, table: Table, source: Table, found: Found[Any], before: Checkpoint | None
    ) -> None:
        """On the blocks of `source`."""
        checkpoint = Checkpoint(self._hybrid.pin(found.hold), before)
        self._move(table, self._full.aim(checkpoint, source, found.position))

    def _duplicate(self, source: Table, target: Table, found: Found[Any]) -> None:
        hybrid, copy = self._hybrid, Table()
        original = hybrid.pin(found.hold)
        size = blocks_for(found.position, self.block_size) * self.sizes.block
        if self.used + size + sum(self._part for _ in hybrid.parts(original)) <= self.capacity:
            self._full.fork(source, copy, found.position)
            self._move(target, Checkpoint(hybrid.duplicate(original, copy)).at(copy))
            self._full.truncate(copy, 0)
        hybrid.unpin(original)
        self._note_peak()

    def _move(self, table: Table, checkpoint: Checkpoint) -> None:
        """Have a table end at a checkpoint. One with no tokens leaves it with none."""
        old, listed = table.checkpoint, table.evictable
        table.checkpoint, table.evictable = checkpoint if checkpoint.computed else None, None
        checkpoint.refs += 1
        if old:
            old.refs -= 1
            if not old.refs:  # Before its blocks go.
                self._hybrid.unpin(old.hold)
                old.hold = None
        self._full.cut(table, checkpoint)
        table.evictable = listed
        if listed:
            listed.moved(table, old)

    def _note_peak(self) -> None:
        self.peak_used = max(self.peak_used, self.used)
        if self.sizes.state:
            self.peak_states_used = max(self.peak_states_used, self._hybrid.used)
