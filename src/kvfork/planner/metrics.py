"""What a replay is given, and what it counts."""

from dataclasses import dataclass

POLICIES = ("unshared", "cow", "cow+prefix")


@dataclass(frozen=True)
class ReplaySettings:
    n: int
    block_size: int
    num_blocks: int | None  # None is an unlimited pool.
    step_ms: float
    max_batch_tokens: int
    max_num_seqs: int | None
    workers: int  # The settings above are of each.


@dataclass(frozen=True)
class Percentiles:
    p50: float
    p99: float


@dataclass(frozen=True)
class WorkerMetrics:
    peak_bytes: int
    requests: int  # One that is split counts for each of its workers.
    tokens_computed: int
    prefix_hit_tokens: int
    preemptions: int


@dataclass(frozen=True)
class Imbalance:
    """The busiest worker's figure over the mean."""

    tokens_computed: float
    requests: float


@dataclass(frozen=True)
class ReplayMetrics:
    """A peak is the highest of any one worker, and a count is of all together."""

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
    total_peak_bytes: int  # The most that all workers held at once.
    imbalance: Imbalance
    workers: list[WorkerMetrics]
    timeline: tuple[int, ...]  # The most live bytes of a worker in each interval.
    interval_ms: float
