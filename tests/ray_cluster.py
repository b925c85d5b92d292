"""Two Ray nodes on this machine's loopback, each with room for one worker."""

import contextlib
import os
from unittest.mock import patch

import psutil
from steps import wait_until

from kvfork.client.workers.cluster import private_cluster


class TwoNodes:
    def __init__(self, cluster, head, other):
        self.address, self._cluster, self._head, self._other = cluster.address, cluster, head, other

    def kill_a_worker(self):
        """That of the first node."""
        [worker], [_] = (_workers_of(node) for node in (self._head, self._other))
        worker.kill()

    def kill_a_node(self):
        workers = _workers_of(self._other)
        self._cluster.remove_node(self._other, allow_graceful=False)
        wait_until(lambda: not any(map(is_running, workers)))


@contextlib.contextmanager
def two_nodes():
    from ray.cluster_utils import Cluster

    small = {"num_cpus": 1, "object_store_memory": 80 << 20}
    with private_cluster(), patch.dict(os.environ, RAY_enable_worker_prestart="0"):
        cluster = Cluster(shutdown_at_exit=False)
        try:
            head = cluster.add_node(include_dashboard=False, **small)
            yield TwoNodes(cluster, head, cluster.add_node(**small))
        finally:
            cluster.shutdown()


def is_running(process):
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _workers_of(node):
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    return [child for child in raylet.children() if _title(child).startswith("ray::Actor")]


def _title(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""
