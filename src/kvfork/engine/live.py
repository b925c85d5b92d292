"""The sequences that an engine knows, and which of them share cache.

An idle sequence has no cache but that of the present weights, and no tie to a sequence that runs on
an older one. So whatever forks from it, or borrows it, starts on the present weights.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence

from kvfork.engine.adapters import Adapters
from kvfork.engine.job import Job
from kvfork.engine.sequence import TokenSequence
from kvfork.scheduler.scheduler import Scheduler
from kvfork.text.tokens import Tokens

_ALWAYS_KEPT = 2  # The latest reply, and the one that it went on from.


class LiveSequences:
    def __init__(self, scheduler: Scheduler, adapters: Adapters) -> None:
        self._scheduler = scheduler
        self._adapters = adapters
        self._all: dict[TokenSequence, None] = {}
        self._kept = OrderedDict[TokenSequence, None]()  # The least recently used first.

    def __iter__(self) -> Iterator[TokenSequence]:
        return iter(self._all)

    def enrol(self, sequences: Iterable[TokenSequence], job: Job | None = None) -> None:
        """Know of idle sequences, which may be about to run for a job."""
        for sequence in sequences:
            self._all[sequence], sequence.stamp = None, self._adapters.stamp(sequence.base.lora)
            if job:
                self._adapters.check(sequence.base.lora)
                job.adapter_slot = sequence.stamp.slot

    def run(self, sequence: TokenSequence, job: Job) -> None:
        """It is idle, or paused."""
        if not sequence.request:
            self.enrol([sequence], job)
            sequence.record_routes(job.routes_from)
            if sequence.routed:
                self._scheduler.rewind(sequence, sequence.reusable)
        self._scheduler.add(sequence, job)

    def fork(
        self, parent: TokenSequence, children: Sequence[TokenSequence], job: Job | None = None
    ) -> None:
        """The children have one `base`. An idle parent that lacks those tokens gets them first."""
        if not children:
            return
        base, own = children[0].base, job and parent.request is job
        if not parent.request and parent.base.common(base) < base.length:
            self.rebase(parent, base)
        if not (parent.request or parent.released):
            self.enrol([parent])
        if own:
            for child in children:
                self._all[child], child.stamp = None, parent.stamp
        else:
            self.enrol(children, job)
        if not parent.released and parent.stamp == children[0].stamp:
            self._share(parent, children, job)
        elif job:
            for child in children:
                self.run(child, job)
        else:
            self.relate(list(children))

    def follow(
        self, leader: TokenSequence, sequence: TokenSequence, tokens: Tokens, job: Job | None
    ) -> None:
        """Give an idle sequence `tokens`, with the cache of all but one of them from `leader`."""
        self._all[sequence], shared = None, tokens.length - 1
        self._scheduler.rewind(sequence, 0)
        sequence.rebase(tokens)
        sequence.stamp, sequence.routes = leader.stamp, leader.routes[:shared]
        sequence.old_routes = leader.old_routes
        sequence.routed = leader.routed and job is not None
        self._scheduler.fork(leader, [sequence], shared, job)
        if not job:
            self.lay_aside(sequence)

    def relate(self, sequences: list[TokenSequence]) -> None:
        """Have new ones with no cache fork from others, so that each shared token runs once."""
        by_run: dict[int, TokenSequence] = {}
        for sequence in sorted(sequences, key=lambda one: (not one.computed, -one.length)):
            run: Tokens | None = sequence.base
            while run and by_run.setdefault(id(run.own()[0]), sequence) is sequence:
                run = run.parent
            if run and not sequence.computed:
                relative = by_run[id(run.own()[0])]
                shared = min(relative.base.common(sequence.base), sequence.reusable)
                self._scheduler.fork(relative, [sequence], shared)

    def rebase(self, sequence: TokenSequence, tokens: Tokens) -> None:
        """Give an idle sequence other tokens. It keeps the cache of those in common."""
        if not (sequence.released or sequence.request):
            kept = min(sequence.base.common(tokens), tokens.length - 1)
            self.enrol([sequence])
            self._scheduler.rewind(sequence, kept)
            sequence.routes = sequence.routes[: min(kept, sequence.base.length - 1)]
            sequence.rebase(tokens)

    def lay_aside(self, sequence: TokenSequence) -> None:
        """It has just become idle."""
        if sequence.old_routes:
            sequence.routes, sequence.old_routes = [], False
        if sequence.stamp != self._adapters.stamp(sequence.base.lora):
            self.renew([sequence])

    def keep(self, sequences: Iterable[TokenSequence]) -> None:
        """Idle ones are evicted only after all of the prefix cache, and so would crowd that out.

        Once half of the pool is in use, the oldest of these leave their blocks to it instead.
        """
        cache, kept = self._scheduler.cache, self._kept
        for sequence in sequences:
            if not sequence.released:
                kept[sequence] = None
                kept.move_to_end(sequence)
        while cache.prefix_cache and len(kept) > _ALWAYS_KEPT and 2 * cache.used > cache.capacity:
            self._scheduler.rewind(kept.popitem(last=False)[0], 0)

    def renew(self, sequences: list[TokenSequence]) -> None:
        """Idle ones lose their cache, and all ties but those among themselves."""
        for sequence in sequences:
            self._scheduler.rewind(sequence, 0)
            sequence.routes = []
        self.enrol(sequences)
        self.relate(sequences)

    def release(self, sequence: TokenSequence) -> None:
        sequence.released = True
        self._scheduler.release(sequence)
        self._all.pop(sequence, None)
        if sequence.rewinds:
            self._kept.pop(sequence, None)

    def _share(
        self, parent: TokenSequence, children: Sequence[TokenSequence], job: Job | None
    ) -> None:
        shared = parent.base.common(children[0].base)
        own = job and parent.request is job
        if parent.routes and (own or not parent.old_routes):
            # Only its own job knows that its last token has run, and no draft.
            routes = parent.routes[: shared if own else min(shared, parent.base.length - 1)]
            for child in children:
                child.routes = routes
        if job and job.routes_from is not None:
            for child in children:
                child.record_routes(job.routes_from)  # That makes the list its own.
        if job or parent.computed < shared:  # An idle child may yet get more tokens.
            shared = min(shared, children[0].reusable)
        self._scheduler.fork(parent, list(children), shared, job)
