"""The engine's figures, for Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvfork.client.client import Client, stats_of
from kvfork.engine.engine import Engine


def first_token_histogram(registry: CollectorRegistry) -> Histogram:
    return Histogram(
        "kvfork_time_to_first_token_seconds",
        "From a request's entry in the queue to its first token.",
        buckets=(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600),
        registry=registry,
    )


class EngineCollector(Collector):
    def __init__(self, client: Client) -> None:
        self._client = client

    def collect(self) -> Iterator[Metric]:
        return self._client.ask(lambda engine: iter(list(self._families(engine))))

    def _families(self, engine: Engine) -> Iterator[Metric]:
        stats, running = stats_of(engine), sum(map(engine.running, engine.calls))
        saved = engine.scheduler.logical_blocks() - stats.blocks_used
        for name, meaning, value in (
            ("blocks_capacity", "Blocks in the pool.", stats.blocks_total),
            ("blocks_used", "Blocks that live samples hold.", stats.blocks_used),
            ("blocks_cached", "Blocks that only the prefix cache keeps.", stats.blocks_cached),
            ("blocks_saved", "Further blocks that no sharing would take.", saved),
            ("bytes_capacity", "Bytes in the pool, for every kind of cache.", stats.bytes_total),
            ("bytes_used", "Bytes that live samples hold.", stats.bytes_used),
            ("states_used", "Recurrent states that live samples hold.", stats.states_used),
            ("requests_running", "Requests with a sample that runs.", running),
            ("queue_length", "Requests that wait for their turn.", len(engine.calls) - running),
        ):
            yield GaugeMetricFamily(f"kvfork_{name}", meaning, value)
        for name, meaning, value in (
            ("cow_copies", "Shared blocks copied for a write.", stats.cow_copies),
            ("preemptions", "Samples that gave way for lack of blocks.", stats.preemptions),
            ("prefix_hit_tokens", "Tokens found in the prefix cache.", stats.prefix_hit_tokens),
            ("tokens_merged", "Tokens that merging spared the model.", stats.tokens_merged),
            ("tokens_drafted", "Tokens of drafts that the model checked.", stats.tokens_drafted),
            ("tokens_accepted", "Tokens of drafts that were right.", stats.tokens_accepted),
            ("steps", "Forward passes of the model.", stats.steps),
            ("tokens_computed", "Tokens run through the model.", stats.tokens_computed),
        ):
            yield CounterMetricFamily(f"kvfork_{name}", meaning, value)
