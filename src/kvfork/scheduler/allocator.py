"""Gets a sequence its blocks, and stops or evicts those that must give way."""

from collections.abc import Iterable

from kvfork.scheduler.fair_shares import FairShares
from kvfork.scheduler.kv_cache.base import Cache
from kvfork.scheduler.kv_cache.eviction import Evictable, Groups, group
from kvfork.scheduler.kv_cache.pending_prefixes import PendingPrefixes
from kvfork.scheduler.pinned_prompts import PinnedPrompts
from kvfork.scheduler.sequence import Checkpoint, Counted, Sequence, Table


class Allocator:
    """Every table that has blocks and does not run is listed in `idle` or in `stopped`."""

    def __init__(self, cache: Cache, shares: FairShares) -> None:
        self.preemptions = 0
        self._cache = cache
        self._shares = shares
        self.clear()

    def clear(self) -> None:
        self.idle = Evictable()  # Branches and prefixes, least recently used first.
        self.stopped = Evictable()  # Sequences that wait or are paused, the last to run first.
        self.pending_prefixes = PendingPrefixes(
            self._cache, self.idle, lambda one: self.enqueue(one, first=True)
        )
        self.pinned_prompts = PinnedPrompts(self._cache, self.stopped)
        self.deferred: dict[Sequence, bool] = {}  # They queue once their tokens are known.
        self.drafted: dict[Sequence, int] = {}  # Until they are trimmed: the blocks that they had.

    def reserve(
        self,
        sequence: Sequence,
        *candidates: Groups,
        headroom: int = 0,
        victims: Iterable[Sequence] | None = None,
    ) -> bool:
        """Evict what makes room for the sequence's tokens and take that room, or do nothing.

        With `victims`, it may take from running sequences: from all drafts, and at last from those.
        """
        cache, request = self._cache, sequence.request
        assert request
        used = cache.used
        if headroom or not cache.reserve(sequence):
            shortfall = cache.need(sequence) + headroom + used - cache.capacity
            if shortfall > 0 and victims is not None:
                self.trim([(other, 0) for other in self.drafted])  # Right ones will run again.
                return self.reserve(sequence, *candidates, group(victims))
            if shortfall > 0:
                alone = self._shares.rows == sequence.running
                cuts = cache.choose_cuts(sequence, candidates, shortfall, last_resort=alone)
                if cuts is None:
                    return False
                if headroom:  # It is enough that this much could be evicted.
                    return self.reserve(sequence, *candidates)
                for table, checkpoint in cuts.items():
                    self._cut(table, checkpoint)
            used = cache.used
            reserved = cache.reserve(sequence)
            assert reserved
        request.held += cache.used - used
        return True

    def make_room(self, sequence: Sequence, preemptions: int | None) -> bool:
        """Reserve a running sequence's blocks. False if it has had to give way, or must stall.

        `preemptions` is their count when the step began, or None if it may preempt nobody.
        """
        victims = () if self.drafted and preemptions is not None else None
        while not self.reserve(sequence, self.idle.groups, self.stopped.groups, victims=victims):
            if preemptions is None:
                return False
            self.preempt(self._shares.victim())
            if self._cache.share and self.preemptions == preemptions + 1:
                self._thin_out()
            if not sequence.running:
                return False
        return True

    def add_drafts(self, wanted: Counted) -> None:
        """Drafts get only what is free."""
        before = {sequence: sequence.num_blocks for sequence, _ in wanted}
        self._cache.add_drafts(wanted)
        self.drafted |= {sequence: before[sequence] for sequence in before if sequence.drafts}

    def trim(self, accepted: Counted) -> None:
        self._cache.trim(accepted)
        size = self._cache.sizes.whole_block
        for sequence, _ in accepted:
            sequence.request.held += (sequence.num_blocks - self.drafted[sequence]) * size  # type: ignore[union-attr]
            sequence.drafts = 0
            del self.drafted[sequence]

    def enqueue(self, sequence: Sequence, *, first: bool = False) -> None:
        assert sequence.request
        if sequence.in_flight:
            self.deferred[sequence] = first
            return
        self._shares.enqueue(sequence, sequence.request, self._cache.need(sequence), first=first)

    def enqueue_deferred(self) -> None:
        deferred, self.deferred = self.deferred, {}
        for sequence, first in deferred.items():
            self.enqueue(sequence, first=first)

    def stop(self, sequence: Sequence) -> None:
        """It no longer runs or waits. The caller lists it, or releases its blocks."""
        request = sequence.request
        assert request
        if sequence.drafts:
            self.trim([(sequence, 0)])
        if sequence.running:
            self._shares.stop(sequence, request)
            if not sequence.computed % self._cache.block_size:
                self._cache.cache_last_block(sequence)
        elif sequence in request.waiting:
            self._shares.dequeue(sequence, request)
        elif sequence in self.deferred:
            del self.deferred[sequence]
        if sequence.reserved or self._cache.sizes.hybrid:
            used = self._cache.used
            self._cache.unreserve(sequence)
            request.held += self._cache.used - used
        if sequence.builds or sequence.awaits:
            self.pending_prefixes.withdraw(sequence)

    def preempt(self, sequence: Sequence) -> None:
        """It keeps its blocks until others need them, and then loses only as many."""
        self.preemptions += 1
        self.stop(sequence)
        self.stopped.add(sequence)
        self.enqueue(sequence, first=True)

    def _thin_out(self) -> None:
        """Stop up to half of the samples, of those that only sharing has made room for.

        One at a time, each would grow on blocks taken from others, only to lose them in its turn.
        """
        shares, capacity = self._shares, self._cache.capacity
        unshared = sum(map(self._size_unshared, shares.order()))
        for _ in range(shares.rows // 2):
            victim = shares.victim()
            if unshared <= capacity or not victim.request or victim.request.width == 1:
                break
            unshared -= self._size_unshared(victim)
            self.preempt(victim)

    def _size_unshared(self, sequence: Sequence) -> int:
        return self._cache.sizes.sequence(sequence.num_blocks + 1, self._cache.block_size)

    def _cut(self, table: Table, checkpoint: Checkpoint) -> None:
        if isinstance(table, Sequence) and table.running:
            self.preempt(table)
        cache, used = self._cache, self._cache.used
        cache.cut(table, checkpoint)
        if isinstance(table, Sequence):
            # Only full blocks outlast its relatives' writes, but a state is of no use a bit early.
            self.pending_prefixes.claim(table, 1 if cache.sizes.hybrid else cache.block_size)
            if table.request:
                table.request.held += cache.used - used
