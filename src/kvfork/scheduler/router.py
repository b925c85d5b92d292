"""Which worker serves a request: the one with its cache, unless computing again is quicker.

Every cost is in tokens to compute. docs/workers.md gives the rule in words.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

from kvfork.scheduler.prompt_tree import Node, PromptTree

MAX_WORKERS = 1024
UNLIMITED_PIECES = 2**16  # What is remembered of a worker whose pool has no limit.

_SAMPLE = 256  # What a sample is taken to cost, since its length is not known.
_QUEUED = 3 * _SAMPLE  # And this much more if it has no seat: a newcomer waits for it to end.
_MISS = 2  # A token computed again delays its own request, and then those behind it.
_GROUP = 16  # So many samples of one prompt stay together.
_LOYALTY = 16  # A later turn bears up to this much more load for each token that it finds.
_COMMON = 8  # A prefix with this many branches for each holder is a system prompt.
_PAYBACK = 16  # Work that its holder must be ahead by, for each token of it, to have it copied.
_PART = 4  # The fewest samples that are split off.


@dataclass(frozen=True, eq=False)
class Route:
    worker: int
    samples: range


@dataclass(slots=True)
class _Group:
    """Running requests with one prompt, on one worker."""

    prompt: Hashable
    worker: int
    samples: int = 0  # That have ever joined.
    routes: int = 0  # That have not finished.


@dataclass(slots=True)
class _Booking:
    prefill: int
    end: Node | None
    group: _Group


@dataclass(slots=True)
class _Worker:
    bookings: dict[Route, _Booking] = field(default_factory=dict)
    prefill: int = 0  # Prompt tokens that it has yet to compute.
    samples: int = 0
    past_tokens: int = 0  # All that it has been given, which settles ties.
    past_samples: int = 0


class _Rank(NamedTuple):
    load: int
    served: int
    worker: int


class Router:
    """It learns what workers have only from what it sends them. It is not thread-safe.

    A key stands for `piece` tokens, a worker's pool holds `capacity` (None: any number), and a
    worker runs `seats` sequences at once. All workers begin as up.
    """

    def __init__(self, workers: int, piece: int, capacity: int | None, seats: int) -> None:
        self._piece, self._seats = piece, seats
        self._group_size = min(_GROUP, seats)
        self._tree = PromptTree(
            workers, UNLIMITED_PIECES if capacity is None else capacity // piece
        )
        self._workers = [_Worker() for _ in range(workers)]
        self._ranks = {worker: _Rank(0, 0, worker) for worker in range(workers)}  # Of those up.
        self._groups: dict[Hashable, _Group] = {}
        self._tokens = self._samples = 0  # Of all routes so far.

    def route(
        self,
        keys: Sequence[Hashable],
        length: int,
        n: int = 1,
        *,
        split: bool = True,
        worker: int | None = None,
    ) -> list[Route]:
        """Book `n` samples of a prompt of `length` tokens. The routes partition them, in order.

        There is a key for each whole piece, which stands for all the tokens up to its end. One
        more may stand for the whole prompt: without it, prompts of one length that differ only
        after their last whole piece look like one. `worker` leaves no choice.

        Raises LookupError if no worker is up, or `worker` is not.
        """
        if not self._ranks or not (worker is None or worker in self._ranks):
            raise LookupError("no worker is up" if worker is None else f"worker {worker} is down")
        prompt = (keys[-1], length) if keys else None
        keys = keys[: length // self._piece]
        path = [(node, pieces * self._piece) for node, pieces in self._tree.find(keys)]
        shares = {}
        if worker is not None:
            shares = {worker: n}
        elif split and n > self._group_size:
            shares = self._share_out(path, length, n)
        shares = shares or {self._choose(path, prompt, length, n): n}
        bounds = pairwise(accumulate(shares.values(), initial=0))
        routes = [Route(one, range(*span)) for one, span in zip(shares, bounds, strict=True)]
        misses = [length - _hit(path, one) for one in shares]  # Before the tree changes.
        for route, miss in zip(routes, misses, strict=True):
            self._book(route, keys, prompt, miss)
        return routes

    def started(self, route: Route) -> None:
        """Its prompt has been computed."""
        state = self._workers[route.worker]
        if (booking := state.bookings.get(route)) and booking.prefill:
            state.prefill -= booking.prefill
            booking.prefill = 0
            self._rank(route.worker)

    def finished(self, route: Route) -> None:
        """It has ended, in whatever way."""
        state = self._workers[route.worker]
        if not (booking := state.bookings.pop(route, None)):
            return
        state.prefill -= booking.prefill
        state.samples -= len(route.samples)
        self._rank(route.worker)
        if booking.end:
            booking.end.answered = True
        group = booking.group
        group.routes -= 1
        if not group.routes and self._groups.get(group.prompt) is group:
            del self._groups[group.prompt]

    def learn(self, keys: Sequence[Hashable], worker: int) -> None:
        """It has these pieces, of a prompt and its answer, which a later turn may begin with."""
        if end := self._tree.add(keys, worker):
            end.answered = True

    def down(self, worker: int) -> None:
        """It gets nothing more, and its cache and load are forgotten."""
        for route in list(self._workers[worker].bookings):
            self.finished(route)
        self._tree.clear(worker)
        self._ranks.pop(worker, None)

    def up(self, worker: int) -> None:
        if worker not in self._ranks:
            # It does not have to make up for the time that it was away.
            state = self._workers[worker]
            others = [self._workers[one] for one in self._ranks] or [state]
            state.past_tokens = min(other.past_tokens for other in others)
            state.past_samples = min(other.past_samples for other in others)
            self._rank(worker)

    def forget(self) -> None:
        """Every cache has been emptied."""
        self._groups.clear()
        for worker in self._ranks:
            self._tree.clear(worker)

    def load(self, worker: int) -> int:
        """The tokens that it is taken to have left to compute."""
        state = self._workers[worker]
        queued = max(0, state.samples + 1 - self._seats)
        return state.prefill + _SAMPLE * state.samples + _QUEUED * queued

    def check(self) -> None:
        """Assert that loads and groups are those of the open routes, and the tree is bounded."""
        self._tree.check()
        for worker, state in enumerate(self._workers):
            assert state.prefill == sum(booking.prefill for booking in state.bookings.values())
            assert state.samples == sum(len(route.samples) for route in state.bookings)
            assert self._ranks.get(worker, (0,))[0] == self.load(worker)
        assert all(group.routes for group in self._groups.values())

    def _choose(self, path: list[tuple[Node, int]], prompt: Hashable, length: int, n: int) -> int:
        ranks = self._ranks
        freest = min(ranks.values())
        patience = _GROUP * _SAMPLE + freest.load // 2
        group = self._groups.get(prompt)
        if group and group.samples + n <= self._group_size:
            own = length + _SAMPLE * group.samples  # The load that it has itself put there.
            if ranks[group.worker].load - own <= freest.load + patience:
                return group.worker

        # A prompt that goes on from an answered one is a later turn, or a fork.
        start = turn = 0
        for node, hit in path:
            whole = hit - start == len(node.keys) * self._piece
            if whole and node.answered and node.branches <= _GROUP:
                turn = hit
            start = hit
        loyalty = min(_LOYALTY * turn, patience)

        # Who has a node has all above it, so each larger set of holders offers one candidate.
        cost, best, deepest, found, seen = freest.load, freest, None, 0, 0
        for node, hit in reversed(path):
            if len(node.holders) > seen:
                seen = len(node.holders)
                rank = freest if seen == len(ranks) else min(map(ranks.__getitem__, node.holders))
                offer = rank.load - _MISS * hit - (loyalty if hit >= turn else 0)
                if offer < cost:
                    cost, best, deepest, found = offer, rank, node, hit

        # A system prompt would otherwise keep all the work, and all the cache, on a few workers.
        if deepest and found > 2 * turn and deepest.branches >= _COMMON * len(deepest.holders):
            extra = found - _hit(path, freest.worker)
            sooner = not freest.load and best.load > extra
            if sooner or best.served - freest.served > _PAYBACK * extra:
                return freest.worker
        return best.worker

    def _share_out(self, path: list[tuple[Node, int]], length: int, n: int) -> dict[int, int]:
        """Samples for each worker, so that all end together. Empty if one should have them all."""
        hits: dict[int, int] = {}
        for node, hit in path:
            hits |= dict.fromkeys(node.holders, hit)
        offers = []
        for _, served, worker in self._ranks.values():
            state, miss = self._workers[worker], length - hits.get(worker, 0)
            load = state.prefill + _SAMPLE * state.samples
            offers.append((load + miss, served, worker, miss, load))
        starts: dict[int, int] = {}  # When each can begin to sample.
        total = n * _SAMPLE
        for start, _, worker, miss, load in sorted(offers):
            part = (total + start) / (len(starts) + 1) - start
            # Among busy workers, whole requests even the load out with no prompt computed twice.
            pays = part >= max(_PART * _SAMPLE, _MISS * miss + load // 8)
            if starts and not (pays or (not load and part >= self._seats * _SAMPLE)):
                break
            starts[worker] = start
            total += start
        if len(starts) == 1:
            return {}
        parts = (total - len(starts) * start for start in starts.values())
        ends = [end // (len(starts) * _SAMPLE) for end in accumulate(parts, initial=0)]
        return {one: stop - at for one, (at, stop) in zip(starts, pairwise(ends), strict=True)}

    def _book(self, route: Route, keys: Sequence[Hashable], prompt: Hashable, miss: int) -> None:
        worker, samples = route.worker, len(route.samples)
        group = self._groups.get(prompt)
        if not group or group.worker != worker or group.samples >= self._group_size:
            group = _Group(prompt, worker)
            if prompt:
                self._groups[prompt] = group
        group.samples += samples
        group.routes += 1
        self._tokens += miss
        self._samples += samples
        state = self._workers[worker]
        state.bookings[route] = _Booking(miss, self._tree.add(keys, worker), group)
        state.prefill += miss
        state.samples += samples
        state.past_tokens += miss
        state.past_samples += samples
        self._rank(worker)

    def _rank(self, worker: int) -> None:
        # By whichever it has had the larger share of, so that both come out even over time.
        state, rate = self._workers[worker], self._tokens // max(1, self._samples)
        served = max(state.past_tokens, state.past_samples * max(_SAMPLE, rate))
        self._ranks[worker] = _Rank(self.load(worker), served, worker)


def _hit(path: list[tuple[Node, int]], worker: int) -> int:
    return next((hit for node, hit in reversed(path) if worker in node.holders), 0)
