"""The engine's figures, for Prometheus."""

from collections.abc import Iterator
from operator import attrgetter

from prometheus_client import CollectorRegistry, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvfork.client.client import Client
from kvfork.client.figures import Load
from kvfork.frontends.server.store import Store
from kvfork.outputs import Stats


def first_token_histogram(registry: CollectorRegistry) -> Histogram:
    return Histogram(
        "kvfork_time_to_first_token_seconds",
        "From a request's entry in the queue to its first token.",
        buckets=(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600),
        registry=registry,
    )


class EngineCollector(Collector):
    def __init__(self, client: Client, model: str, store: Store) -> None:
        self._client = client
        self._model = model
        self._store = store

    def collect(self) -> Iterator[Metric]:
        total, each = self._client.loads()
        stats, saved, running, waiting = (
            total.stats,
            total.blocks_saved,
            total.running,
            total.waiting,
        )
        for name, meaning, value in (
            ("blocks_capacity", "Blocks in the pool.", stats.blocks_total),
            ("blocks_used", "Blocks that live samples hold.", stats.blocks_used),
            ("blocks_cached", "Blocks that are kept only for later.", stats.blocks_cached),
            ("blocks_saved", "Further blocks that no sharing would take.", saved),
            ("bytes_capacity", "Bytes in the pool, for every kind of cache.", stats.bytes_total),
            ("bytes_used", "Bytes that live samples hold.", stats.bytes_used),
            ("states_used", "Recurrent states that live samples hold.", stats.states_used),
            ("requests_running", "Requests with a sample that runs.", running),
            ("queue_length", "Requests that wait for their turn.", waiting),
            ("stored_responses", "Responses that are stored.", len(self._store)),
            ("stored_bytes", "Their size, as --max-stored-size counts it.", self._store.size),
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
        yield from self._as_vllm(stats, running, waiting)
        yield from self._by_worker(each)

    def _by_worker(self, loads: dict[int, Load]) -> Iterator[Metric]:
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        states = dict(enumerate(self._client.workers))
        for kind, name, meaning, each, path in (
            (gauge, "up", "1 if the worker serves.", states, "up"),
            (counter, "restarts", "Times that it has died.", states, "restarts"),
            (gauge, "requests_running", "Requests that it runs.", loads, "running"),
            (gauge, "queue_length", "Requests that wait in it.", loads, "waiting"),
            (gauge, "blocks_used", "Blocks that its samples hold.", loads, "stats.blocks_used"),
            (counter, "tokens_computed", "Tokens that it has run.", loads, "stats.tokens_computed"),
        ):
            family = kind(f"kvfork_worker_{name}", meaning, labels=["worker"])
            for worker, figures in each.items():
                family.add_metric([str(worker)], attrgetter(path)(figures))
            yield family

    def _as_vllm(self, stats: Stats, running: int, waiting: int) -> Iterator[Metric]:
        """What TRL sizes its number of rollouts by. It finds only series that have labels."""
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        used = stats.blocks_used / (stats.blocks_total or 1)
        for kind, name, meaning, value in (
            (gauge, "kv_cache_usage_perc", "The share of the pool in use, from 0 to 1.", used),
            (gauge, "num_requests_running", "Requests with a sample that runs.", running),
            (gauge, "num_requests_waiting", "Requests that wait for their turn.", waiting),
            (counter, "num_preemptions", "Samples that gave way.", stats.preemptions),
        ):
            family = kind(f"vllm:{name}", meaning, labels=["model_name"])
            family.add_metric([self._model], value)
            yield family
        pool = gauge("vllm:cache_config_info", "The pool.", labels=["kv_cache_size_tokens"])
        pool.add_metric([str(self._client.limits.pool_tokens * len(self._client.workers))], 1)
        yield pool
