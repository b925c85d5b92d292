"""One replay: requests arrive on a clock, and the router hands them to workers."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import accumulate

from kvfork.planner.cache_size import CacheSize
from kvfork.planner.metrics import Imbalance, Percentiles, ReplayMetrics, ReplaySettings
from kvfork.planner.traffic import TraceRequest, Traffic
from kvfork.planner.worker import Job, Worker
from kvfork.scheduler.closed_form import blocks_for
from kvfork.scheduler.router import Router

MAX_BLOCKS = 2**26  # Each costs the planner's own process about 100 bytes, and 400 when cached.
_BACKLOG = 4096  # Requests queued for a worker, beyond which arrivals wait. A server has 1,024.
_TIMELINE_POINTS = 1024


def replay(
    traffic: Traffic,
    cache: CacheSize,
    settings: ReplaySettings,
    policy: str,
    progress: Callable[[int], object],
    router: type[Router] = Router,
) -> ReplayMetrics:
    """Serve `traffic`. `progress` hears of sampled tokens, some at a time."""
    return _Replay(traffic, cache, settings, policy, progress, router).run()


@dataclass(slots=True)
class _Unfinished:
    jobs: int
    started: bool = False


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
    """All workers take their steps together, since every step takes the same time."""

    def __init__(
        self,
        traffic: Traffic,
        cache: CacheSize,
        settings: ReplaySettings,
        policy: str,
        progress: Callable[[int], object],
        router: type[Router],
    ) -> None:
        self.traffic, self.settings, self.progress = traffic, settings, progress
        piece, count = traffic.hash_block_size, settings.workers
        self.workers = [Worker(cache, settings, policy, piece, self) for _ in range(count)]
        self.busy: dict[Worker, None] = {}
        seats = self.workers[0].scheduler.max_num_seqs
        capacity = (settings.num_blocks or MAX_BLOCKS) * settings.block_size
        self.router = router(count, piece, capacity, seats)
        self.by_prefix = count > 1 and policy == "cow+prefix" and traffic.hashed
        self.backlog = count * max(_BACKLOG, seats)
        self.step_us = round(settings.step_ms * 1000)
        self.arrivals = [-(-request.arrival_us // self.step_us) for request in traffic.requests]
        self.now = 0  # In steps, idle ones too.
        self.unfinished: dict[int, _Unfinished] = {}  # By their places in the traffic.
        self.unstarted = self.rejected = 0
        self.waits: list[int] = []
        self.latencies: list[int] = []

    def run(self) -> ReplayMetrics:
        arrivals, busy, timeline = self.arrivals, self.busy, _Timeline()
        submitted = total_peak = tracked = 0
        while True:
            while (
                submitted < len(arrivals)
                and arrivals[submitted] <= self.now
                and self.unstarted < self.backlog
            ):
                self._submit(submitted)
                submitted += 1
            if not busy:
                if submitted == len(arrivals):
                    return self._metrics(timeline, total_peak)
                self.now = arrivals[submitted]
                continue
            total = 0
            for worker in [*busy]:
                pool = worker.scheduler.pool
                tracked -= len(pool.refs)
                used = worker.step()
                tracked += len(pool.refs)
                _check_size(tracked)
                timeline.record(self.now, used)
                total += used
                if not worker.scheduler.busy:
                    del busy[worker]
            if total > total_peak:
                total_peak = total
            self.now += 1

    def started(self, job: Job) -> None:
        request = self.unfinished[job.index]
        if not request.started:
            request.started = True
            self.unstarted -= 1
            self.waits.append(self.now - self.arrivals[job.index])

    def prefilled(self, job: Job) -> None:
        self.router.started(job.route)

    def finished(self, job: Job) -> None:
        self.router.finished(job.route)
        request = self.unfinished[job.index]
        request.jobs -= 1
        if not request.jobs:
            del self.unfinished[job.index]
            self.latencies.append(self.now + 1 - self.arrivals[job.index])

    def _submit(self, index: int) -> None:
        request = self.traffic.requests[index]
        lengths = request.samples(self.settings.n)
        longest = request.prompt_length + max(lengths)
        if longest > self.workers[0].scheduler.cache.max_length:
            self.rejected += 1
            self.progress(sum(lengths))
            return
        _check_size(blocks_for(longest, self.settings.block_size) * len(lengths))
        keys = _keys(request, self.traffic.hash_block_size) if self.by_prefix else []
        routes = self.router.route(keys, request.prompt_length, len(lengths))
        self.unfinished[index] = _Unfinished(len(routes))
        self.unstarted += 1
        for route in routes:
            worker = self.workers[route.worker]
            worker.submit(Job(index, request, lengths, route))
            self.busy[worker] = None

    def _metrics(self, timeline: _Timeline, total_peak: int) -> ReplayMetrics:
        workers, each = self.workers, [worker.metrics() for worker in self.workers]
        pools = [worker.scheduler.pool for worker in workers]
        fullest = max(workers, key=lambda worker: worker.scheduler.cache.peak_used)
        return ReplayMetrics(
            peak_blocks=max(pool.peak_used for pool in pools),
            peak_bytes=fullest.scheduler.cache.peak_used,
            peak_states=max(worker.scheduler.cache.peak_states_used for worker in workers),
            state_bytes=fullest.states * fullest.scheduler.cache.sizes.state,
            peak_cached_blocks=max(worker.peak_cached_blocks for worker in workers),
            peak_cached_bytes=max(worker.peak_cached_bytes for worker in workers),
            waste_slots=fullest.waste_slots,
            wait_ms=_percentiles(self.waits, self.step_us),
            latency_ms=_percentiles(self.latencies, self.step_us),
            blocks_allocated=sum(pool.allocated for pool in pools),
            cow_copies=sum(pool.cow_copies for pool in pools),
            preemptions=sum(one.preemptions for one in each),
            prefix_hit_tokens=sum(one.prefix_hit_tokens for one in each),
            tokens_computed=sum(one.tokens_computed for one in each),
            rejected=self.rejected,
            steps=sum(worker.steps for worker in workers),
            total_peak_bytes=total_peak,
            imbalance=Imbalance(
                _over_mean([one.tokens_computed for one in each]),
                _over_mean([one.requests for one in each]),
            ),
            workers=each,
            timeline=tuple(timeline.points[: self.now // timeline.width + 1]),
            interval_ms=timeline.width * self.step_us / 1000,
        )


def _keys(request: TraceRequest, piece: int) -> list[Hashable]:
    """For the router. A piece with no hash id is like no other, but takes room all the same."""
    _, *chained = accumulate(request.hash_ids, lambda key, one: hash((key, one)), initial=0)
    unknown = blocks_for(request.prompt_length, piece) - len(chained)
    return [*chained, *(object() for _ in range(unknown))]


def _over_mean(loads: list[int]) -> float:
    return max(loads) * len(loads) / sum(loads) if any(loads) else 1.0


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
