"""One worker of a replay: the engine's loop around the engine's scheduler, with no model in it."""

from collections.abc import Callable, Hashable
from typing import Protocol

from kvfork.planner.cache_size import CacheSize
from kvfork.planner.metrics import ReplaySettings, WorkerMetrics
from kvfork.planner.traffic import TraceRequest
from kvfork.scheduler.router import Route
from kvfork.scheduler.schedule import Schedule
from kvfork.scheduler.scheduler import Scheduler
from kvfork.scheduler.sequence import Caller, Request, Sequence

_UNLIMITED = 2**62


class Job:
    """The samples of a request that one worker runs."""

    __slots__ = ("index", "lengths", "request", "route", "scheduled", "started")

    def __init__(
        self, index: int, request: TraceRequest, lengths: tuple[int, ...], route: Route
    ) -> None:
        self.index, self.request, self.route = index, request, route
        self.lengths = lengths[route.samples.start : route.samples.stop]
        self.scheduled = Request(len(self.lengths))
        self.started = False


class Observer(Protocol):
    progress: Callable[[int], object]  # Hears of sampled tokens.

    def started(self, job: Job) -> None: ...
    def prefilled(self, job: Job) -> None: ...
    def finished(self, job: Job) -> None: ...


class _ReplayedSample(Sequence):
    """A sequence with no tokens. Marks stand in for those that the trace says nothing about."""

    __slots__ = ("goal", "hash_block_size", "job", "output_mark", "prompt_mark", "wake")

    def __init__(self, job: Job, index: int, hash_block_size: int, mark: object | None) -> None:
        prompt_length = job.request.prompt_length
        super().__init__(prompt_length + 1 if index else prompt_length)
        self.job, self.hash_block_size = job, hash_block_size
        self.goal = prompt_length + job.lengths[index]
        self.wake = self.goal if index else prompt_length + 1  # When it next forks or ends.
        self.prompt_mark = mark
        self.output_mark = None if mark is None else object()

    def content(self, start: int, stop: int) -> Hashable | None:
        # The index keys a block by its parent too, so one object can serve many positions.
        request = self.job.request
        if stop > request.prompt_length:
            return self.output_mark
        first, last = start // self.hash_block_size, (stop - 1) // self.hash_block_size
        if last >= len(request.hash_ids):
            return self.prompt_mark
        return request.hash_ids[last] if first == last else request.hash_ids[first : last + 1]


class Worker:
    def __init__(
        self,
        cache: CacheSize,
        settings: ReplaySettings,
        policy: str,
        hash_block_size: int,
        observer: Observer,
    ) -> None:
        self.scheduler = Scheduler(
            settings.num_blocks or _UNLIMITED,
            settings.block_size,
            settings.max_batch_tokens,
            sizes=cache.of_blocks(settings.block_size),
            share=policy != "unshared",
            prefix_cache=policy == "cow+prefix",
            max_num_seqs=settings.max_num_seqs,
        )
        self._limited = settings.num_blocks is not None
        self._hash_block_size, self._observer = hash_block_size, observer
        self.requests = self.steps = self.peak_cached_blocks = self.peak_cached_bytes = 0
        self.waste_slots = self.states = 0  # In the fullest step.
        self._peak = self._fullest = 0

    def submit(self, job: Job) -> None:
        # Only a preempted request can hit tokens that no other has. An unlimited pool preempts
        # nothing, and would keep them for ever, so there they stay out of the cache.
        mark = object() if self._limited else None
        self.scheduler.open(job.scheduled, Caller())
        self.scheduler.add(_ReplayedSample(job, 0, self._hash_block_size, mark), job.scheduled)
        self.requests += 1

    def step(self) -> int:
        """Returns the live bytes."""
        scheduler, cache = self.scheduler, self.scheduler.cache
        step = scheduler.schedule()
        used = cache.used
        if used > self._fullest:
            self._fullest, self.states = used, cache.states_used
            self.waste_slots = sum(-chunk[0].length % cache.block_size for chunk in step.chunks)
        scheduler.commit(step)
        self._draw(step)
        if cache.peak_used > self._peak:  # A fork without sharing sets its peak between steps.
            used = self._peak = cache.peak_used
            self.states = self.states if used == self._fullest else cache.states_used
        self.peak_cached_blocks = max(self.peak_cached_blocks, scheduler.pool.cached)
        self.peak_cached_bytes = max(self.peak_cached_bytes, cache.cached)
        self.steps += 1
        return used

    def metrics(self) -> WorkerMetrics:
        return WorkerMetrics(
            peak_bytes=self.scheduler.cache.peak_used,
            requests=self.requests,
            tokens_computed=self.scheduler.tokens_computed,
            prefix_hit_tokens=self.scheduler.prefix_hit_tokens,
            preemptions=self.scheduler.preemptions,
        )

    def _draw(self, step: Schedule) -> None:
        drawn = len(step.chunks)
        sample: _ReplayedSample
        for sample, _, stop in step.chunks:  # type: ignore[assignment]
            length = sample.length
            if stop == length:
                sample.length = length = length + 1
                if length == sample.wake:
                    drawn += self._fork_or_finish(sample)
            else:
                drawn -= 1
                self._start(sample.job)
        self._observer.progress(drawn)

    def _start(self, job: Job) -> None:
        if not job.started:
            job.started = True
            self._observer.started(job)

    def _fork_or_finish(self, sample: _ReplayedSample) -> int:
        """Returns the number of new samples."""
        job, children = sample.job, []
        if sample.length == job.request.prompt_length + 1:
            self._start(job)
            self._observer.prefilled(job)
            sample.wake = sample.goal
            children = [
                _ReplayedSample(job, index, sample.hash_block_size, sample.prompt_mark)
                for index in range(1, len(job.lengths))
            ]
            if children:
                self.scheduler.fork(sample, [*children], sample.computed, job.scheduled)
        for member in (sample, *children):
            if member.length == member.goal:
                self.scheduler.release(member)
        if not job.scheduled.sequences:
            self.scheduler.close(job.scheduled)
            self._observer.finished(job)
        return len(children)
