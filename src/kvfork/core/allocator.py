"""Gets a sequence its blocks, and stops or evicts those that must give way."""

from kvfork.core.cache.eviction import Evictable, Groups, choose_cuts
from kvfork.core.cache.full import FullCache
from kvfork.core.cache.stems import Stems
from kvfork.core.fair_shares import FairShares
from kvfork.core.sequence import Sequence, Table


class Allocator:
    """Every table that has blocks and does not run is listed in `idle` or in `stopped`."""

    def __init__(self, cache: FullCache, shares: FairShares) -> None:
        self.preemptions = 0
        self._cache = cache
        self._shares = shares
        self.clear()

    def clear(self) -> None:
        self.idle = Evictable()  # Branches and stems, least recently used first.
        self.stopped = Evictable()  # Sequences that wait or are paused, the last to run first.
        self.stems = Stems(self._cache, self.idle, lambda one: self.enqueue(one, first=True))

    def reserve(self, sequence: Sequence, *candidates: Groups, headroom: int = 0) -> bool:
        """Evict what makes room for the sequence's tokens and take that room, or do nothing."""
        cache, pool, request = self._cache, self._cache.pool, sequence.request
        assert request
        used = pool.used
        if headroom or not cache.reserve(sequence):
            shortfall = cache.need(sequence) + headroom - pool.available
            if shortfall > 0:
                contested = sequence.last_block if cache.must_copy(sequence) else None
                cuts = choose_cuts(pool, candidates, shortfall, contested)
                if cuts is None:
                    return False
                if headroom:  # It is enough that this much could be evicted.
                    return self.reserve(sequence, *candidates)
                for table, lost in cuts.items():
                    self._cut(table, lost)
            used = pool.used
            reserved = cache.reserve(sequence)
            assert reserved
        request.blocks += pool.used - used
        return True

    def make_room(self, sequence: Sequence, preemptions: int | None) -> bool:
        """Reserve a running sequence's blocks. False if it has had to give way, or must stall.

        `preemptions` is their count when the step began, or None if it may preempt nobody.
        """
        while not self.reserve(sequence, self.idle.by_block, self.stopped.by_block):
            if preemptions is None:
                return False
            self._preempt(self._shares.victim())
            if self._cache.share and self.preemptions == preemptions + 1:
                self._thin_out()
            if not sequence.running:
                return False
        return True

    def enqueue(self, sequence: Sequence, *, first: bool = False) -> None:
        assert sequence.request
        self._shares.enqueue(sequence, sequence.request, self._cache.need(sequence), first=first)

    def stop(self, sequence: Sequence) -> None:
        """It no longer runs or waits. The caller lists it, or releases its blocks."""
        request = sequence.request
        assert request
        if sequence.running:
            self._shares.stop(sequence, request)
        elif sequence in request.waiting:
            self._shares.dequeue(sequence, request)
        if sequence.reserved:
            request.blocks -= sequence.reserved
            self._cache.unreserve(sequence)
        if sequence.builds or sequence.awaits:
            self.stems.withdraw(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        """It keeps its blocks until others need them, and then loses only as many."""
        self.preemptions += 1
        self.stop(sequence)
        self.stopped.add(sequence)
        self.enqueue(sequence, first=True)

    def _thin_out(self) -> None:
        """Stop up to half of the samples, of those that only sharing has made room for.

        One at a time, each would grow on blocks taken from others, only to lose them in its turn.
        """
        shares, capacity = self._shares, self._cache.pool.capacity
        unshared = sum(sequence.num_blocks + 1 for sequence in shares.order())
        for _ in range(shares.rows // 2):
            victim = shares.victim()
            if unshared <= capacity or not victim.request or victim.request.width == 1:
                break
            unshared -= victim.num_blocks + 1
            self._preempt(victim)

    def _cut(self, table: Table, lost: int) -> None:
        if isinstance(table, Sequence) and table.running:
            self._preempt(table)
        cache, used = self._cache, self._cache.pool.used
        cache.truncate(table, (table.num_blocks - lost) * cache.block_size)
        if isinstance(table, Sequence):
            self.stems.claim(table, cache.block_size)
            if table.request:
                table.request.blocks += cache.pool.used - used
