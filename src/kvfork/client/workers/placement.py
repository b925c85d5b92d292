"""Which workers run a job, and which of its samples or branches each gets."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from kvfork.client.client import Facts
from kvfork.client.jobs import KeptJob, SampleJob
from kvfork.client.workers.link import Life
from kvfork.client.workers.trees import Trees
from kvfork.engine.job import Job, Start
from kvfork.engine.jobs.extend import ExtendJob
from kvfork.scheduler.router import UNLIMITED_PIECES, Route, Router
from kvfork.text.tokens import Tokens

PIECE = 16  # Tokens that the router takes as one.


class Place(NamedTuple):
    life: Life
    members: Sequence[int]
    route: Route  # To be finished.


class Placement:
    def __init__(self, facts: Facts, up: Mapping[int, Life], trees: Trees) -> None:
        capacity = min(facts.limits.pool_tokens, UNLIMITED_PIECES * PIECE)
        self.router = Router(len(up), PIECE, capacity, facts.max_num_seqs)
        self._up, self._trees, self._caches = up, trees, facts.prefix_cache

    def place(self, job: Job, members: Sequence[int] | None = None) -> list[Place]:
        """With `members`, it is only those, whose worker has died."""
        starts = job.starts()
        if isinstance(job, ExtendJob):
            return self._by_tree(starts, members or range(len(starts)))
        [start], samples = starts, members or range(job.width)
        if isinstance(job, KeptJob):  # Unlike a branch, a conversation may move.
            [route] = self.router.route(_keys(start.tokens), start.tokens.length)
            self._trees.keep(job.sequence, start, self._up[route.worker])
            routes = [route]
        elif start.branch:
            routes = [self._book(self._home(start), len(samples))]
        else:
            split = not members and isinstance(job, SampleJob) and job.divisible
            routes = self._route(start.tokens, len(samples), split=split)
        return [
            Place(self._up[one.worker], samples[one.samples.start : one.samples.stop], one)
            for one in routes
        ]

    def finish(self, job: Job, place: Place, *, ended: bool = False) -> None:
        """A lone sample may be a turn of a conversation, whose next prompt begins with it."""
        self.router.finished(place.route)
        if ended and isinstance(job, SampleJob) and job.divisible and job.width == 1:
            [start] = job.starts()
            if isinstance(job, KeptJob) or (self._caches and not start.branch):
                tokens = start.tokens.plus(job.result().outputs[0].token_ids)
                self.router.learn(_keys(tokens)[: tokens.length // PIECE], place.life.worker)

    def _by_tree(self, starts: list[Start], members: Sequence[int]) -> list[Place]:
        """The branches have equal tokens, so those with no home join the others."""
        by_home, home = defaultdict[Life, list[int]](list), None
        for member in members:
            by_home[home := self._home(starts[member], home)].append(member)
        return [Place(life, some, self._book(life, len(some))) for life, some in by_home.items()]

    def _home(self, start: Start, preferred: Life | None = None) -> Life:
        if home := self._trees.home(start.branch):
            return home
        if not preferred:
            [route] = self._route(start.tokens, 1, split=False)
            self.router.finished(route)
            preferred = self._up[route.worker]
        self._trees.settle(start.branch, preferred)
        return preferred

    def _route(self, tokens: Tokens, n: int, *, split: bool) -> list[Route]:
        keys = _keys(tokens) if self._caches else []
        return self.router.route(keys, tokens.length, n, split=split)

    def _book(self, life: Life, n: int) -> Route:
        """A branch has its cache, so its tokens are not even read."""
        return self.router.route([], 0, n, worker=life.worker)[0]


def _keys(tokens: Tokens) -> list[int]:
    """For each piece, of all the tokens up to its end, and of their scope and adapter."""
    data, size = tokens.ids().tobytes(), 4 * PIECE
    key = xxh3_64_intdigest(repr((tokens.salt, tokens.lora)).encode())
    return [key := xxh3_64_intdigest(data[at : at + size], key) for at in range(0, len(data), size)]
