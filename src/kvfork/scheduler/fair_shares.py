"""Who goes first, and how a large request is kept from starving the others.

Between callers, requests take turns. Between requests, the first in rank is served first, but
one that wants much of a step or holds much of the pool leaves some to the others.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from itertools import chain
from operator import attrgetter
from typing import Any

from kvfork.scheduler.sequence import Caller, Request, Sequence

# No request is held to less than this part of a step: small pieces read shared blocks more often.
STEP_SHARES = 8
# A *giant* holds more than this part of the pool. It gives up blocks only to a request that then
# holds `SIZE_RATIO` times fewer. Equals do better in order of arrival, where few prompts hold
# blocks at a time and little is computed twice.
POOL_SHARES, SIZE_RATIO = 4, 4

_RANK, _HELD, _RUNNING = attrgetter("rank"), attrgetter("held"), attrgetter("running")


class _Sorted(list[Request]):
    def __init__(self, key: Callable[[Request], Any]) -> None:
        self._key = key

    def add(self, request: Request) -> None:
        insort(self, request, key=self._key)

    def discard(self, request: Request) -> None:
        del self[bisect_left(self, self._key(request), key=self._key)]


class FairShares:
    """The requests that run and those that wait, each by rank. One request may do both."""

    def __init__(self, capacity: int, max_num_seqs: int) -> None:
        self.requests = 0
        self._least_held = capacity // POOL_SHARES
        self._seats = max_num_seqs
        self._least_share = max(1, max_num_seqs // STEP_SHARES)
        self._callers = self._opened = 0
        self._turn = 0.0  # Requests that each caller would have finished, had all taken turns.
        self.clear()

    def clear(self) -> None:
        self.running = _Sorted(_RANK)
        self.waiting = _Sorted(_RANK)
        self.rows = self.width = 0  # Sequences that run, and all that their requests will have.
        self._by_demand = _Sorted(attrgetter("demand", "rank"))
        self._wide = 0  # Requests with more running sequences than the least share of a step.
        self._order: list[Sequence] | None = None

    def open(self, request: Request, caller: Caller) -> None:
        """A caller's k-th pending request ranks with the k-th of every other caller."""
        turn = max(self._turn, caller.next_turn)
        self._callers += not caller.requests
        caller.requests, caller.next_turn = caller.requests + 1, turn + 1
        self.requests, self._opened = self.requests + 1, self._opened + 1
        request.caller, request.rank = caller, (turn, self._opened)

    def close(self, request: Request) -> None:
        self._turn += request.begun / self._callers
        self.requests -= 1
        request.caller.requests -= 1
        self._callers -= not request.caller.requests

    def start(self, sequence: Sequence, request: Request) -> None:
        if not request.running:
            self.running.add(request)
            self.width += request.width
        self.rows += 1
        self._wide += len(request.running) == self._least_share
        request.running[sequence] = None
        request.begun = sequence.running = True
        self._order = None

    def stop(self, sequence: Sequence, request: Request) -> None:
        del request.running[sequence]
        self._wide -= len(request.running) == self._least_share
        if not request.running:
            self.running.discard(request)
            self.width -= request.width
        self.rows -= 1
        sequence.running = False
        self._order = None

    def enqueue(self, sequence: Sequence, request: Request, need: int, *, first: bool) -> None:
        if not request.waiting:
            request.demand = request.held + need
            self.waiting.add(request)
            self._by_demand.add(request)
        request.waiting[sequence] = None
        request.waiting.move_to_end(sequence, last=not first)

    def dequeue(self, sequence: Sequence, request: Request) -> None:
        del request.waiting[sequence]
        if not request.waiting:
            self.waiting.discard(request)
            self._by_demand.discard(request)

    def order(self) -> list[Sequence]:
        """Every running sequence, in the order in which they are served."""
        if self._order is None:
            self._order = list(chain.from_iterable(map(_RUNNING, self.running)))
        return self._order

    def step_share(self) -> int | None:
        """The most sequences of one request that go before those of the others, if any limit."""
        if not self._wide or self.requests == 1:
            return None
        share = max(self._seats // self.requests, self._least_share)
        others_wait = any(not request.running for request in self.waiting[:STEP_SHARES])
        return share if self.rows + share * others_wait > self._seats else None

    def victim(self) -> Sequence:
        """Who gives way when running sequences have no room to grow."""
        request = self.running[-1]
        request = self.giant(request.held) or request
        return next(reversed(request.running))

    def behind(self, request: Request) -> Iterator[Sequence]:
        """The running sequences that rank after a request, the last first."""
        for other in reversed(self.running):
            if other.rank < request.rank:
                return
            yield from reversed(other.running)

    def giant(self, held: int) -> Request | None:
        """The largest request with a sequence to spare, if it dwarfs one that has `held` bytes."""
        least = max(self._least_held, SIZE_RATIO * held)
        giants = [one for one in self.running if one.held > least and len(one.running) > 1]
        return max(giants, key=_HELD, default=None)

    def smallest_waiting(self) -> list[Request]:
        """Those that may have a claim on a giant's blocks."""
        return [self._by_demand[0], *(request for request in self.running if request.waiting)]
