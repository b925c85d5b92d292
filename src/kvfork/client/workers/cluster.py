"""Being connected to Ray, and how many workers its machines have room for."""

import logging
import math
import os
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple
from unittest.mock import patch
from urllib.parse import urlsplit

import psutil
import ray

from kvfork.backends.machine import usable_cpus
from kvfork.client.workers.reaper import watch

LOCAL = "local"
_CONNECT_SECONDS = 10.0
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
_OWN_CLUSTER = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this keeps a cluster on loopback on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # At Ray's default of 15, workers all but stop on a busy machine.
    "RAY_worker_niceness": "0",
}


class Connection:
    """Ray allows a process one, so all of its LLMs share it. One that the user made is theirs."""

    _lock: ClassVar = threading.RLock()
    _shared: "ClassVar[Connection | None]" = None

    def __init__(self, address: str | None) -> None:
        self.own = address == LOCAL  # The cluster was started for it, and ends with it.
        self._users, self._process = 0, os.getpid()
        self._released = threading.Event()
        self._started = Future[None]()
        # Ray's processes die with the thread that started them. Off the main thread, it also
        # leaves the program's handler of SIGTERM alone.
        self._thread = threading.Thread(target=self._hold, args=[address], daemon=True)

    @classmethod
    def acquire(cls, address: str | None) -> "Connection":
        with cls._lock:
            if not ((shared := cls._shared) and shared.alive):
                if shared:  # After Ctrl-C it may still be starting, or ending.
                    shared._end()
                wanted = address or os.environ.get("RAY_ADDRESS", LOCAL)
                shared = cls._shared = cls(None if ray.is_initialized() else wanted)
                try:
                    shared._thread.start()
                    shared._started.result()
                except BaseException:
                    shared._released.set()
                    raise
            shared._users += 1
            return shared

    @property
    def alive(self) -> bool:
        """Or else any use of Ray would start a cluster."""
        ours = self._process == os.getpid() and not self._released.is_set()
        return ours and ray.is_initialized()

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._end()

    def _end(self) -> None:
        self._released.set()
        if self._process == os.getpid() and self._thread.is_alive():
            self._thread.join()

    def _hold(self, address: str | None) -> None:
        if not address:
            self._started.set_result(None)
            return
        reaper = None
        try:
            if address == LOCAL:
                reaper = watch(_start())
            else:
                _check_listening(address)
                ray.init(address, **_QUIET)
        except Exception as error:
            doing = "start Ray" if address == LOCAL else f"connect to Ray at {address}"
            self._started.set_exception(OSError(f"cannot {doing}: {error}"))
        else:
            self._started.set_result(None)
            self._released.wait()
        ray.shutdown()
        if reaper:
            reaper.communicate(b"\n")


def _check_listening(address: str) -> None:
    """Ray itself would go on trying for a quarter of an hour."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    if parts.port:
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()


@contextmanager
def private_cluster() -> Iterator[None]:
    """A cluster that is started meanwhile listens on loopback, and calls nobody."""
    with (
        patch.dict(os.environ, _OWN_CLUSTER),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # Read at Ray's import.
        # With the dashboard off, Ray's API server only gathers usage statistics. Even when those
        # are off too it calls cloud metadata addresses, and no setting prevents that.
        patch("ray._private.node.Node.start_api_server"),
    ):
        yield


def _start() -> list[psutil.Process]:
    """Returns its agents."""
    before = psutil.Process().children()
    with private_cluster():
        # Workers reserve no CPUs in it, so Ray starts no idle processes, and several LLMs fit.
        ray.init(LOCAL, num_cpus=0, include_dashboard=False, **_QUIET)
    started = (one for one in psutil.Process().children() if one not in before)
    return [agent for one in started if one.name() == "raylet" for agent in one.children()]


class Layout(NamedTuple):
    workers: int
    cpus: int  # Of each.
    neighbours: int  # Workers that share a memory.


def nodes_of(connection: Connection, least_cpus: int) -> list[dict[str, float]]:
    if connection.own:
        gpus = ray.available_resources().get("GPU", 0)
        return [{"CPU": max(least_cpus, usable_cpus()), "GPU": gpus}]
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]


def lay_out(
    nodes: list[dict[str, float]], workers: int | None, threads: int | None, *, on_gpus: bool
) -> Layout:
    """By default one worker for each GPU, or for each machine."""
    usable = [node for node in nodes if node.get("CPU") and (not on_gpus or node.get("GPU"))]
    if not usable:
        raise ValueError(
            f"the Ray cluster has no machine with a {'free GPU' if on_gpus else 'CPU'}"
        )
    seats = [int(node["GPU"]) if on_gpus else None for node in usable]
    workers = workers or sum(count or 1 for count in seats)
    per_node = math.ceil(workers / len(usable))
    cpus = [int(node["CPU"]) for node in usable]
    threads = threads or max(1, min(c // (s or per_node) for c, s in zip(cpus, seats, strict=True)))
    room = sum(min(c // threads, s or workers) for c, s in zip(cpus, seats, strict=True))
    if room < workers:
        needs = f"{threads} CPUs{' and a GPU' if on_gpus else ''}"
        raise ValueError(f"the Ray cluster has room for {room} workers of {needs}, not {workers}")
    return Layout(workers, threads, 1 if on_gpus else per_node)
