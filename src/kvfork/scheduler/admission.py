"""Which waiting sequences start to run."""

from collections.abc import Collection, Iterable
from itertools import islice

from kvfork.scheduler.allocator import Allocator
from kvfork.scheduler.fair_shares import SIZE_RATIO, FairShares
from kvfork.scheduler.headroom import Headroom
from kvfork.scheduler.kv_cache.base import Cache
from kvfork.scheduler.kv_cache.eviction import Groups, unlist
from kvfork.scheduler.sequence import Caller, Request, Sequence


class Admission:
    def __init__(self, cache: Cache, shares: FairShares, allocator: Allocator) -> None:
        self.prefix_hit_tokens = 0
        self.headroom = Headroom(cache.block_size, cache.sizes)
        self._cache = cache
        self._shares = shares
        self._allocator = allocator
        # Each try that failed since the last success: the bytes in use, and `_changes`, then.
        self._refused: dict[tuple[Sequence, bool], tuple[int, tuple[int, int]]] = {}

    def admit(
        self, sequence: Sequence, request: Request, victims: Iterable[Sequence] | None = None
    ) -> bool:
        """Reserve today's need: the tokens that it has, not those that it may draw.

        Given `victims`, it may take from them and from other sequences that wait.
        """
        cache, shares, allocator = self._cache, self._shares, self._allocator
        alone, attempt = not shares.running, (sequence, victims is None)
        then = None if alone else self._refused.get(attempt)
        if then and then[0] <= cache.used and then[1] == self._changes():
            return False  # Another try would walk the same blocks in vain.
        if sequence.pending_prefix and not allocator.pending_prefixes.inherit(sequence):
            shares.dequeue(sequence, request)
            allocator.stopped.add(sequence)
            return False
        before, used = sequence.computed, cache.used
        unlist(sequence)
        if cache.prefix_cache and not cache.take_hits(sequence):
            allocator.stopped.add(sequence)
            return False
        revived, headroom = cache.used - used, 0
        candidates: list[Groups] = [allocator.idle.groups]
        if alone or victims is not None:
            candidates += [allocator.stopped.groups]
        elif cache.share:
            spare = cache.capacity - cache.used - cache.need(sequence)
            if spare < self.headroom.most(shares.width + request.width):
                headroom = self.headroom.bytes(sequence, request, shares.running)
        if not allocator.reserve(sequence, *candidates, headroom=headroom, victims=victims):
            if alone:
                raise RuntimeError(f"a sequence of {sequence.length} tokens does not fit the pool")
            if sequence.computed > before:
                cache.return_hits(sequence, before)
            allocator.stopped.add(sequence)
            self._refused[attempt] = cache.used, self._changes()
            return False
        request.held += revived
        if not request.begun:
            request.cached_tokens = sequence.computed
        self.prefix_hit_tokens += sequence.computed - before
        self._refused.clear()
        shares.dequeue(sequence, request)
        shares.start(sequence, request)
        return True

    def admit_by_rank(self, absent: Collection[Caller]) -> None:
        """A request that does not run at all may take from those that rank after it."""
        shares = self._shares
        while first := next((one for one in shares.waiting if one.caller not in absent), None):
            if first.running or first.rank > shares.running[-1].rank:
                return
            sequence = next(iter(first.waiting))
            if not (self.admit(sequence, first, shares.behind(first)) or sequence.awaits):
                return

    def admit_by_size(self, absent: Collection[Caller]) -> None:
        """When the queue is held up, a small request may take from a giant."""
        shares = self._shares
        while self._refused and shares.waiting and (giant := shares.giant(0)):
            for request in shares.smallest_waiting():
                sequence = next(iter(request.waiting))
                need = self._cache.need(sequence)
                dwarfed = giant.held - need > SIZE_RATIO * (request.held + need)
                if dwarfed and request.caller not in absent:
                    surplus = islice(reversed(giant.running), len(giant.running) - 1)
                    if self.admit(sequence, request, surplus) or sequence.awaits:
                        break
            else:
                return

    def _changes(self) -> tuple[int, int]:
        return self._allocator.idle.additions, self._shares.rows
