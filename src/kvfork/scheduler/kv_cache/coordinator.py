"""The cache of a model with windows or states: where can a sequence resume?

Forks, rewinds, prefix hits and evictions get one answer, which is the last position that both
kinds of cache can serve. Blocks past that are let go, and their tokens are computed again.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence as Some
from typing import Any

import numpy as np

from kvfork.scheduler.kv_cache.arena import Arena
from kvfork.scheduler.kv_cache.arena_pool import ArenaPool
from kvfork.scheduler.kv_cache.hybrid import Bounded, Found
from kvfork.scheduler.kv_cache.eviction import Groups
from kvfork.scheduler.kv_cache.full import FullCache
from kvfork.scheduler.kv_cache.kinds import CacheBytes, Kind
from kvfork.scheduler.kv_cache.pool import BlockPool
from kvfork.scheduler.kv_cache.recurrent import RecurrentCache
from kvfork.scheduler.kv_cache.retreat import Trial, in_order
from kvfork.scheduler.kv_cache.window import WindowCache
from kvfork.scheduler.closed_form import blocks_for
from kvfork.scheduler.sequence import Sequence, Table, Tip
from kvfork.scheduler.schedule import Chunk, Schedule


class Coordinator:
    """Every table with a block has a tip, which pins what it needs of the bounded kind."""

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
        assert sizes.bounded
        self.sizes = sizes
        self.block_size = block_size
        self.share = share
        self.prefix_cache = prefix_cache = prefix_cache and share
        self.capacity = sizes.pool(num_blocks)
        self.peak_used = self.peak_states_used = 0
        self._arena = arena = Arena(sizes, self.capacity)
        self._part = sizes.of(sizes.bounded)
        pool = ArenaPool(arena, num_blocks)
        self.pool: BlockPool = pool
        self._full = FullCache(pool, block_size, sizes, share=share, prefix_cache=prefix_cache)
        self._bounded: Bounded[Any]
        if sizes.bounded is Kind.STATE:
            self._bounded = RecurrentCache(
                pool, arena, sizes, block_size, prefix_cache=prefix_cache
            )
        else:
            self._bounded = WindowCache(
                pool, arena, sizes, block_size,
                max_batch_tokens=max_batch_tokens, prefix_cache=prefix_cache,
            )  # fmt: skip
        pool.dependent = self._bounded
        self.max_length = self._bounded.max_length(self.capacity)
        self._grown: list[Tip] = []

    @property
    def used(self) -> int:
        return self.pool.used * self.sizes.block + self._bounded.used * self._part

    @property
    def moves(self) -> int:
        return self._arena.moves

    @property
    def cached(self) -> int:
        return sum(len(lane.cached) * lane.size for lane in self._arena.lanes.values())

    @property
    def states_used(self) -> int:
        return self._bounded.used if self.sizes.state else 0

    def least_blocks(self, tokens: int) -> int:
        def length(num_blocks: int) -> int:
            return self._bounded.max_length(self.sizes.pool(num_blocks))

        return bisect_left(range(tokens + 1), tokens, 1, key=length)

    def clear(self) -> None:
        self.pool.clear()
        self._arena.clear()
        self._bounded.clear()
        self._grown = []

    def fork(self, source: Table, target: Table, tokens: int) -> None:
        if not (source.tip and tokens > target.computed):
            return
        if self.share and tokens == source.computed:
            source.tip.writable = False
            self._move(target, source.tip.at(source))
        elif found := self._bounded.find(source, tokens, target.computed, self._room()):
            if self.share:
                self._resume(target, source, found, source.tip.last_within(found.position))
            else:
                self._duplicate(source, target, found)

    def truncate(self, table: Table, tokens: int) -> None:
        if not (table.tip and tokens < table.computed):
            return
        if tokens and (found := self._bounded.find(table, tokens, 0, self._room())):
            self._resume(table, table, found, table.tip.last_within(found.position))
        else:
            self._move(table, Tip())

    def take_hits(self, sequence: Sequence) -> bool:
        full, bounded, floor = self._full, self._bounded, sequence.computed
        hits = Table()
        full.fork(sequence, hits, floor)
        full.follow_index(hits, sequence)
        found = bounded.find_hit(hits, floor, self._room()) if hits.computed > floor else None
        position = found.position if found else floor
        ready = not bounded.expected(hits, position)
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
        shared = sequence.tip is not None and sequence.tip.refs > 1
        return self._need(sequence, self._full.must_copy(sequence), shared, {})

    def reserve(self, sequence: Sequence) -> bool:
        full, pool, bounded = self._full, self.pool, self._bounded
        spare = self.capacity - self.used - self.need(sequence)
        if spare < 0:
            return False
        if (tip := sequence.tip) and (tip.refs > 1 or tip.ancestral):
            own = Tip(bounded.pin(tip.hold), self._ancestor(sequence))
            self._move(sequence, own.at(sequence))
        # The original's part is still to be copied, so the block must not go before that.
        pool.hold(last := sequence.last_block)
        if full.own_last_block(sequence, spare=spare >= self.sizes.whole_block, held=1):
            assert sequence.tip
            assert sequence.last_block is not None
            bounded.replace_last(sequence.tip.hold, sequence.last_block)
        pool.release(last)
        full.set_aside(sequence)
        bounded.reserve(sequence, bounded.need(sequence, False, {}))
        return True

    def reserve_block(self, sequence: Sequence) -> bool:
        fits = self.used + self.sizes.whole_block <= self.capacity
        if not (fits and self._bounded.takes_block_simply(sequence)):
            return False
        sequence.reserved = 1
        self.pool.reserve(1)
        if self.sizes.window:
            self._bounded.reserve(sequence, 1)
        return True

    def unreserve(self, sequence: Sequence) -> None:
        self._full.unreserve(sequence)
        self._bounded.unreserve(sequence)

    def choose_cuts(
        self, sequence: Sequence, candidates: Some[Groups], shortfall: int, *, last_resort: bool
    ) -> dict[Table, Tip] | None:
        trial, own, last = (
            Trial(self.pool, self._bounded, sequence),
            sequence.tip,
            sequence.last_block,
        )
        need, contested = self.need(sequence), self._full.must_copy(sequence)
        for tip, tables in in_order(candidates, own, last_resort=last_resort):
            if not trial.add(tip, tables):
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

    def cut(self, table: Table, tip: Tip) -> None:
        self._move(table, tip)

    def reach(self, sequence: Sequence) -> int:
        return self._bounded.reach(sequence)

    def grow(self, sequence: Sequence, stop: int) -> None:
        blocks = sequence.num_blocks
        self._full.grow(sequence, stop)
        if not sequence.tip:
            sequence.tip = Tip()
            sequence.tip.refs = 1
        self._bounded.grow(sequence, sequence.num_blocks - blocks, stop)
        self._grown += [sequence.tip]

    def add_drafts(self, sequence: Sequence, most: int) -> int:
        sizes, size, blocks = self.sizes, self.block_size, sequence.num_blocks

        def cost(count: int) -> int:
            more = blocks_for(sequence.length + count, size) - blocks
            return more * sizes.whole_block + count * sizes.state

        count = bisect_right(range(1, most + 1), self.capacity - self.used, key=cost)
        if count:
            self._full.add_drafts(sequence, count)
            self._bounded.add_drafts(sequence, sequence.num_blocks - blocks, count)
        return count

    def trim(self, sequence: Sequence, tokens: int) -> None:
        self._bounded.trim(sequence, tokens)
        self._full.trim(sequence, tokens)

    def seal_last_block(self, sequence: Sequence) -> None:
        if self.prefix_cache and sequence.tip and sequence.last_block not in self.pool.index.keys:
            self._full.seal_last_block(sequence)
            self._bounded.seal_last_block(sequence)

    def make_schedule(self, chunks: list[Chunk]) -> Schedule:
        segments = self._bounded.segments(chunks, self._room())
        self._note_peak()
        copies, self._arena.copies = self._arena.copies, []
        return Schedule(copies, chunks, segments)

    def commit(self) -> None:
        for tip in self._grown:
            tip.writable = True
        self._grown = []
        self._bounded.commit()

    def slide(self) -> None:
        self._bounded.slide()

    def restore(
        self, sequence: Sequence, last: int | None, shared: int, tokens: int, known: int
    ) -> bool:
        parts = self._bounded.parts_at(tokens, known)
        size = (blocks_for(tokens, self.block_size) - shared) * self.sizes.block
        if not parts or self.used + size + parts * self._part > self.capacity:
            return False
        self._full.restore(sequence, last, shared, tokens, known)
        sequence.tip = Tip(self._bounded.restore(sequence, known))
        sequence.tip.refs = 1
        self._note_peak()
        return True

    def parts(self, table: Table) -> dict[int, int]:
        return self._bounded.offsets(table.tip.hold) if table.tip else {}

    def slot(self, kind: Kind, owner: int) -> int:
        return self._arena.lanes[kind].slot(owner)

    def addresses(self, blocks: np.ndarray) -> dict[Kind, np.ndarray]:
        found: dict[Kind, np.ndarray] = {}
        for kind, lane in self._arena.lanes.items():
            if kind is not Kind.STATE:
                lane.list_owners(len(self.pool.refs))
                found[kind] = lane.origin + lane.direction * np.frombuffer(lane.places, "i")[blocks]
        return found

    def check(self, tables: list[Table], running: list[Sequence]) -> None:
        self._full.check(tables, running)
        tips = {table.tip: table for table in tables if table.tip}
        assert Counter(table.tip for table in tables) == {tip: tip.refs for tip in tips}
        for table in tables:
            assert table.tip
            first = table.tip if table.tip.ancestral else tips[table.tip]
            assert (table.last_block, table.computed) == (first.last_block, first.computed)
            assert not (table.tip.writable and (table.tip.refs > 1 or table.tip.ancestral))
        self._bounded.check(tips, sum(sequence.reserved_parts for sequence in running))
        assert self.used <= self.capacity

    def _room(self) -> int:
        return (self.capacity - self.used) // self._part

    def _need(self, sequence: Sequence, copies: bool, shared: bool, dropped: Any) -> int:
        blocks = self._full.missing(sequence) * self.sizes.block + copies * self.sizes.whole_block
        return blocks + self._bounded.need(sequence, shared, dropped) * self._part

    def _ancestor(self, table: Table) -> Tip | None:
        """For a table that is about to go on from its tip."""
        if table.tip and table.tip.refs > 1:
            table.tip.at(table).ancestral = True
            return table.tip
        return table.tip and next(table.tip.ancestors(), None)

    def _resume(self, table: Table, source: Table, found: Found[Any], before: Tip | None) -> None:
        """On the blocks of `source`."""
        tip = Tip(self._bounded.pin(found.hold), before)
        self._move(table, self._full.aim(tip, source, found.position))

    def _duplicate(self, source: Table, target: Table, found: Found[Any]) -> None:
        bounded, copy = self._bounded, Table()
        original = bounded.pin(found.hold)
        size = blocks_for(found.position, self.block_size) * self.sizes.block
        if self.used + size + sum(self._part for _ in bounded.parts(original)) <= self.capacity:
            self._full.fork(source, copy, found.position)
            self._move(target, Tip(bounded.duplicate(original, copy)).at(copy))
            self._full.truncate(copy, 0)
        bounded.unpin(original)
        self._note_peak()

    def _move(self, table: Table, tip: Tip) -> None:
        """Have a table end at a tip. One with no tokens leaves it with none."""
        old, listed = table.tip, table.evictable
        table.tip, table.evictable = tip if tip.computed else None, None
        tip.refs += 1
        if old:
            old.refs -= 1
            if not old.refs:  # Before its blocks go.
                self._bounded.unpin(old.hold)
                old.hold = None
        self._full.cut(table, tip)
        table.evictable = listed
        if listed:
            listed.moved(table, old)

    def _note_peak(self) -> None:
        self.peak_used = max(self.peak_used, self.used)
        if self.sizes.state:
            self.peak_states_used = max(self.peak_states_used, self._bounded.used)
