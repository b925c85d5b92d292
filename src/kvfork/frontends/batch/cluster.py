"""Rows through several engines, one in each Ray actor. Ray places, feeds and restarts them."""

import json
import logging
import math
import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from kvfork.backends.machine import cores_among, free_memory, usable_cpus
from kvfork.frontends.batch.job import BatchJob, RowOutcome
from kvfork.frontends.batch.rows import PromptRow
from kvfork.params import samples_drawn

if TYPE_CHECKING:
    from kvfork.llm import LLM

LOCAL = "local"
# One task's work: enough samples to fill a step, and little to lose with a worker.
CHUNK_SAMPLES, CHUNK_ROWS = 256, 64
CHUNKS_PER_WORKER = 4  # Rows are sorted by prompt within a window of this many chunks a worker.
MAX_RETRIES = 5  # Of a chunk whose worker died.


class Actor:
    def __init__(self, job: BatchJob, cpus: int, neighbours: int) -> None:
        self._job = job
        self._cpus = cpus
        self._neighbours = neighbours  # Engines that draw on the same memory, this one included.
        self._llm: LLM | None = None

    def run(self, rows: list[PromptRow]) -> list[RowOutcome]:
        from kvfork.frontends.batch.local import run_rows

        # Not in the constructor, whose error would reach the driver only as a death.
        self._llm = self._llm or self._load()
        return list(run_rows(self._llm, self._job, rows))

    def _load(self) -> "LLM":
        from kvfork.backends.sizing import DEFAULT_MEMORY_SHARE
        from kvfork.llm import LLM

        arguments = {"threads": cores_among(self._cpus), **self._job.engine}
        if self._neighbours > 1 and not arguments.keys() & {"kv_memory", "num_blocks"}:
            arguments["kv_memory"] = int(free_memory() * DEFAULT_MEMORY_SHARE / self._neighbours)
        return LLM(**arguments)


def run_on_ray(
    job: BatchJob, rows: Iterable[PromptRow], address: str, workers: int | None
) -> Generator[RowOutcome, None, None]:
    """Yield outcomes in the rows' order."""
    threads = job.engine.get("threads")
    with _connect(address, (workers or 1) * (threads or 1)) as ray:
        on_gpus = _may_use_gpus(job) and "GPU" in ray.cluster_resources()
        # Ray reports a Mac's GPU too.
        on_gpus = on_gpus and ray.get(ray.remote(num_cpus=0, num_gpus=1)(has_cuda).remote())
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        workers, threads, neighbours = lay_out(nodes, workers, threads, on_gpus=on_gpus)
        actor = ray.remote(
            num_cpus=threads, num_gpus=int(on_gpus), max_restarts=-1, max_task_retries=MAX_RETRIES
        )(Actor)
        pool = ray.util.ActorPool([actor.remote(job, threads, neighbours) for _ in range(workers)])
        try:
            yield from _feed(pool, iter(rows), workers, samples_drawn(job.params))
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayError as error:
            raise OSError(f"Ray failed, and the same command will resume: {error}") from None


def lay_out(
    nodes: list[dict[str, float]], workers: int | None, threads: int | None, *, on_gpus: bool
) -> tuple[int, int, int]:
    """Workers, CPUs for each, and workers that share a memory. One a GPU, or one a machine."""
    usable = [node for node in nodes if node.get("CPU") and (not on_gpus or node.get("GPU"))]
    if not usable:
        raise ValueError("the Ray cluster has no machine with a CPU")
    seats = [int(node["GPU"]) if on_gpus else None for node in usable]
    workers = workers or sum(count or 1 for count in seats)
    per_node = math.ceil(workers / len(usable))
    cpus = [int(node["CPU"]) for node in usable]
    threads = threads or max(1, min(c // (s or per_node) for c, s in zip(cpus, seats, strict=True)))
    room = sum(min(c // threads, s or workers) for c, s in zip(cpus, seats, strict=True))
    if room < workers:
        needs = f"{threads} CPUs{' and a GPU' if on_gpus else ''}"
        raise ValueError(f"the Ray cluster has room for {room} workers of {needs}, not {workers}")
    return workers, threads, 1 if on_gpus else per_node


def cut(window: list[PromptRow], workers: int, size: int) -> list[list[PromptRow]]:
    """Chunks of at most `size` rows, in which prompts that begin alike are together."""
    ordered = sorted(window, key=lambda row: json.dumps(row.prompt))
    size = math.ceil(len(window) / (workers * math.ceil(len(window) / (workers * size))))
    return [ordered[first : first + size] for first in range(0, len(ordered), size)]


def _feed(pool: Any, rows: Iterator[PromptRow], workers: int, samples: int) -> Iterator[RowOutcome]:
    size = max(1, min(CHUNK_ROWS, CHUNK_SAMPLES // samples))
    limit = size * workers * CHUNKS_PER_WORKER
    unwritten: list[int] = []
    finished: dict[int, RowOutcome] = {}
    wanted = size * workers  # Small at first, so that the first lines come early.
    while True:
        # The next window is queued before this one ends, so no worker waits for the slowest.
        while len(unwritten) <= limit and (window := list(islice(rows, wanted))):
            unwritten += (row.index for row in window)
            for chunk in cut(window, workers, size):
                pool.submit(lambda actor, chunk: actor.run.remote(chunk), chunk)
            wanted = min(2 * wanted, limit)
        if not unwritten:
            return
        finished.update((outcome.row.index, outcome) for outcome in pool.get_next_unordered())
        while unwritten and unwritten[0] in finished:
            yield finished.pop(unwritten.pop(0))


def has_cuda() -> bool:
    import torch

    return torch.cuda.is_available()


def _may_use_gpus(job: BatchJob) -> bool:
    return job.engine.get("device") != "cpu" and "native" not in job.engine.get("backend", "")


@contextmanager
def _connect(address: str, cpus: int) -> Iterator[Any]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address == LOCAL:
        # Despite its name, this keeps a cluster on loopback on Linux too.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        # At Ray's default of 15, workers all but stop on a busy machine.
        os.environ.setdefault("RAY_worker_niceness", "0")
    import ray

    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address == LOCAL:
            # With the dashboard off, Ray's API server only gathers usage statistics. Even when
            # those are off too it calls cloud metadata addresses, and no setting prevents that.
            with patch("ray._private.node.Node.start_api_server"):
                cpus = max(cpus, usable_cpus())
                ray.init(LOCAL, num_cpus=cpus, include_dashboard=False, **quiet)
        else:
            try:
                ray.init(address, **quiet)
            except (OSError, RuntimeError, ValueError) as error:
                raise OSError(f"cannot connect to Ray at {address}: {error}") from None
        yield ray
    finally:
        ray.shutdown()
