"""One replay: the engine's loop around the engine's scheduler, with no model in it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from kvfork.planner.cache_size import CacheSize
from kvfork.planner.traffic import TraceRequest, Traffic
from kvfork.scheduler.closed_form import blocks_for
from kvfork.scheduler.schedule import Schedule
from kvfork.scheduler.scheduler import Scheduler
from kvfork.scheduler.sequence import Caller, Request, Sequence

POLICIES = ("unshared", "cow", "cow+prefix")
MAX_BLOCKS = 2**26  # Each costs the planner's own process about 100 bytes, and 400 when cached.
_UNLIMITED = 2**62
_BACKLOG = 4096  # Requests in the queue, beyond which arrivals wait outside. A server has 1,024.
_TIMELINE_POINTS = 1024


@dataclass(frozen=True)
class ReplaySettings:
    n: int
    block_size: int
    num_blocks: int | None  # None is an unlimited pool.
    step_ms: float
    max_batch_tokens: int
    max_num_seqs: int | None


@dataclass(frozen=True)
class Percentiles:
    p50: float
    p99: float


@dataclass(frozen=True)
class ReplayMetrics:
    peak_blocks: int
    peak_bytes: int
    peak_states: int
    state_bytes: int  # In the fullest step.
    peak_cached_blocks: int
    peak_cached_bytes: int
    waste_slots: int
    wait_ms: Percentiles
    latency_ms: Percentiles
    blocks_allocated: int
    cow_copies: int
    preemptions: int
    prefix_hit_tokens: int
    tokens_computed: int
    rejected: int
    steps: int
    timeline: tuple[int, ...]  # The most live bytes in each interval.
    interval_ms: float


def replay(
    traffic: Traffic,
    cache: CacheSize,
    settings: ReplaySettings,
    policy: str,
    progress: Callable[[int], object],
) -> ReplayMetrics:
    """Serve `traffic`. `progress` hears of sampled tokens, some at a time."""
    return _Replay(traffic, cache, settings, policy, progress).run()


class _ReplayedRequest:
    """A request in the scheduler."""

    __slots__ = ("arrival", "lengths", "request", "scheduled", "started")

    def __init__(
        self, request: TraceRequest, lengths: tuple[int, ...], arrival: int, scheduled: Request
    ) -> None:
        self.request, self.lengths, self.arrival = request, lengths, arrival
        self.scheduled = scheduled
        self.started = False


class _ReplayedSample(Sequence):
    """A sequence with no tokens. Marks stand in for those that the trace says nothing about."""

    __slots__ = ("goal", "hash_block_size", "job", "output_mark", "prompt_mark", "wake")

    def __init__(
        self, job: _ReplayedRequest, index: int, hash_block_size: int, mark: object | None
    ) -> None:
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


class _Timeline:
    """Maxima over intervals of steps. The intervals double in length as time goes on."""

    def __init__(self) -> None:
        self.width = 1
        self.points = [0] * _TIMELINE_POINTS

    def record(self, now: int, size: int) -> None:
        while now >= self.width * _TIMELINE_POINTS:
            merged = map(max, self.points[::2], self.points[1::2])
            self.points = [*merged, *[0] * (_TIMELINE_POINTS // 2)]
            self.width *= 2
        if size > self.points[now // self.width]:
            self.points[now // self.width] = size


class _Replay:
    def __init__(
        self,
        traffic: Traffic,
        cache: CacheSize,
        settings: ReplaySettings,
        policy: str,
        progress: Callable[[int], object],
    ) -> None:
        self.traffic, self.settings, self.progress = traffic, settings, progress
        self.scheduler = Scheduler(
            settings.num_blocks or _UNLIMITED,
            settings.block_size,
            settings.max_batch_tokens,
            sizes=cache.of_blocks(settings.block_size),
            share=policy != "unshared",
            prefix_cache=policy == "cow+prefix",
            max_num_seqs=settings.max_num_seqs,
        )
        self.now = 0  # In steps, idle ones too.
        self.unstarted = self.rejected = 0
        self.waits: list[int] = []
        self.latencies: list[int] = []

    def run(self) -> ReplayMetrics:
        scheduler, cache, pool = self.scheduler, self.scheduler.cache, self.scheduler.pool
        requests, size = self.traffic.requests, self.settings.block_size
        step_us = round(self.settings.step_ms * 1000)
        arrivals = [-(-request.arrival_us // step_us) for request in requests]
        timeline, backlog = _Timeline(), max(_BACKLOG, scheduler.max_num_seqs)
        submitted = steps = peak = peak_cached = cached_bytes = fullest = waste = states = 0
        while True:
            while (
                submitted < len(requests)
                and arrivals[submitted] <= self.now
                and self.unstarted < backlog
            ):
                self._submit(requests[submitted], arrivals[submitted])
                submitted += 1
            if not scheduler.busy:
                if submitted == len(requests):
                    break
                self.now = arrivals[submitted]
                continue
            step = scheduler.schedule()
            used = cache.used
            if used > fullest:
                fullest, waste = used, sum(-chunk[0].length % size for chunk in step.chunks)
                states = cache.states_used
            scheduler.commit(step)
            self._draw(step)
            if cache.peak_used > peak:  # A fork without sharing sets its peak between steps.
                used = peak = cache.peak_used
                states = states if peak == fullest else cache.states_used
            timeline.record(self.now, used)
            peak_cached = max(peak_cached, pool.cached)
            cached_bytes = max(cached_bytes, cache.cached)
            _check_size(len(pool.refs))
            self.now += 1
            steps += 1
        return ReplayMetrics(
            peak_blocks=pool.peak_used,
            peak_bytes=cache.peak_used,
            peak_states=cache.peak_states_used,
            state_bytes=states * cache.sizes.state,
            peak_cached_blocks=peak_cached,
            peak_cached_bytes=cached_bytes,
            waste_slots=waste,
            wait_ms=_percentiles(self.waits, step_us),
            latency_ms=_percentiles(self.latencies, step_us),
            blocks_allocated=pool.allocated,
            cow_copies=pool.cow_copies,
            preemptions=scheduler.preemptions,
            prefix_hit_tokens=scheduler.prefix_hit_tokens,
            tokens_computed=scheduler.tokens_computed,
            rejected=self.rejected,
            steps=steps,
            timeline=tuple(timeline.points[: self.now // timeline.width + 1]),
            interval_ms=timeline.width * step_us / 1000,
        )

    def _submit(self, request: TraceRequest, arrival: int) -> None:
        lengths = request.samples(self.settings.n)
        longest = request.prompt_length + max(lengths)
        if longest > self.scheduler.cache.max_length:
            self.rejected += 1
            self.progress(sum(lengths))
            return
        _check_size(blocks_for(longest, self.settings.block_size) * len(lengths))
        # Only a preempted request can hit tokens that no other has. An unlimited pool preempts
        # nothing, and would keep them for ever, so there they stay out of the cache.
        mark = None if self.settings.num_blocks is None else object()
        scheduled = self.scheduler.open(Request(len(lengths)), Caller())
        job = _ReplayedRequest(request, lengths, arrival, scheduled)
        self.scheduler.add(_ReplayedSample(job, 0, self.traffic.hash_block_size, mark), scheduled)
        self.unstarted += 1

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
        self.progress(drawn)

    def _start(self, job: _ReplayedRequest) -> None:
        if not job.started:
            job.started = True
            self.unstarted -= 1
            self.waits.append(self.now - job.arrival)

    def _fork_or_finish(self, sample: _ReplayedSample) -> int:
        """Returns the number of new samples."""
        job, children = sample.job, []
        if sample.length == job.request.prompt_length + 1:
            self._start(job)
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
            self.latencies.append(self.now + 1 - job.arrival)
        return len(children)


def _check_size(blocks: int) -> None:
    if blocks > MAX_BLOCKS:
        raise ValueError(
            f"this replay tracks {blocks:,} blocks at once, and the limit is {MAX_BLOCKS:,}: "
            "use larger blocks, less memory or fewer samples"
        )


def _percentiles(steps: list[int], step_us: int) -> Percentiles:
    """By nearest rank."""
    ordered = sorted(steps) or [0]
    p50, p99 = (ordered[-(-len(ordered) * p // 100) - 1] * step_us / 1000 for p in (50, 99))
    return Percentiles(p50, p99)
