"""From `LLM`'s arguments to a client of workers that are all up."""

import atexit
import logging
import os
import pickle
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import ray
from torch import nn

from kvfork.client.workers.actor import Recipe
from kvfork.client.workers.client import Shelve, WorkersClient
from kvfork.client.workers.cluster import Connection, lay_out, nodes_of
from kvfork.client.workers.link import ClusterGoneError, Link, Remote
from kvfork.client.workers.messages import Opened, WorkerLostError
from kvfork.client.workers.on_ray import RayRemote, has_cuda, shelve, shelve_model
from kvfork.files.paths import absolute
from kvfork.loading.loader import LoadOptions

_log = logging.getLogger("kvfork")


def start_on_ray(
    model: Any, options: LoadOptions, workers: int | None, address: str | None
) -> WorkersClient:
    if options.device.startswith("cuda:"):
        raise ValueError(
            f'Ray gives each worker a GPU, so device must be "cuda", not {options.device!r}: '
            "choose the GPUs with CUDA_VISIBLE_DEVICES"
        )
    if isinstance(options.tokenizer, str | os.PathLike):
        options = replace(options, tokenizer=absolute(options.tokenizer))
    if folder := options.hub.cache_dir:
        options = replace(options, hub=replace(options.hub, cache_dir=str(Path(folder).absolute())))
    connection = Connection.acquire(address)
    try:
        on_gpus = options.device != "cpu" and "native" not in options.backend
        on_gpus = on_gpus and "GPU" in ray.cluster_resources()
        nodes = nodes_of(connection, (workers or 1) * (options.threads or 1))
        # With no GPU free, the question would wait for one.
        on_gpus = on_gpus and (not ray.available_resources().get("GPU") or has_cuda())
        workers, cpus, neighbours = lay_out(nodes, workers, options.threads, on_gpus=on_gpus)
        source = (
            shelve_model(model) if isinstance(model, nn.Module) else partial(str, absolute(model))
        )
        recipe = Recipe(source, options, cpus, neighbours)
        remotes = [RayRemote(connection, recipe, on_gpu=on_gpus) for _ in range(workers)]
        client = start(remotes, shelve)
    finally:
        connection.release()
    atexit.register(client.closer)  # After Ray's own, so that it runs before that.
    return client


def start(remotes: Sequence[Remote], shelve: Shelve) -> WorkersClient:
    with ExitStack() as stack:
        threads = ThreadPoolExecutor(len(remotes))
        stack.callback(threads.shutdown, wait=False)
        undo = stack.enter_context(ExitStack())
        for remote in remotes:
            undo.callback(remote.kill, for_good=True)
        loading = [threads.submit(_open, *pair) for pair in enumerate(remotes)]
        for one in as_completed(loading):  # The first error, and not after all have loaded.
            one.result()
        _compare(opened := [one.result() for one in loading])
        smallest = min(opened, key=lambda one: one.num_blocks)
        links = [Link(*pair) for pair in enumerate(remotes)]
        client = WorkersClient(pickle.loads(smallest.facts), links, smallest.status, shelve)
        undo.pop_all()
    return client


def _open(worker: int, remote: Remote) -> Opened:
    with suppress(WorkerLostError):  # Once may be chance.
        return remote.open(0)
    try:
        return remote.open(0)
    except ClusterGoneError:
        raise
    except WorkerLostError as error:
        raise WorkerLostError(f"worker {worker} died as it loaded the model: {error}") from None


def _compare(opened: list[Opened]) -> None:
    if not all(one.status.same_weights(opened[0].status) for one in opened):
        raise ValueError("the workers' machines have different weights under the model's name")
    for warning in dict.fromkeys(warning for one in opened for warning in one.warnings):
        _log.warning("%s", warning)
    if len({one.arithmetic for one in opened}) > 1:
        _log.warning(
            "the workers compute in different ways (%s), so a seed's samples depend on which one "
            "draws them: name one backend, on one kind of device",
            ", ".join(sorted({one.backend for one in opened})),
        )
