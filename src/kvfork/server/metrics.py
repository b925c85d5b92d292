"""The engine's figures, for Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvfork.server.worker import Worker


def first_token_histogram(registry: CollectorRegistry) -> Histogram:
    return Histogram(
        "kvfork_time_to_first_token_seconds",
        "From a request's entry in the queue to its first token.",
        buckets=(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600),
        registry=registry,
    )


class EngineCollector(Collector):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def collect(self) -> Iterator[Metric]:
        now = self._worker.snapshot()
        stats = now.stats
        for name, meaning, value in (
            ("blocks_capacity", "Blocks in the pool.", stats.blocks_total),
            ("blocks_used", "Blocks that live samples hold.", stats.blocks_used),
            ("blocks_cached", "Blocks that only the prefix cache keeps.", stats.blocks_cached),
            ("blocks_saved", "Further blocks that no sharing would take.", now.blocks_saved),
            ("requests_running", "Requests with a sample that runs.", now.running),
            ("queue_length", "Requests that wait for their turn.", now.waiting),
        ):
            yield GaugeMetricFamily(f"kvfork_{name}", meaning, value)
        for name, meaning, value in (
            ("cow_copies", "Shared blocks copied for a write.", stats.cow_copies),
            ("preemptions", "Samples that gave way for lack of blocks.", stats.preemptions),
            ("prefix_hit_tokens", "Tokens found in the prefix cache.", stats.prefix_hit_tokens),
            ("tokens_computed", "Tokens run through the model.", stats.tokens_computed),
        ):
            yield CounterMetricFamily(f"kvfork_{name}", meaning, value)
