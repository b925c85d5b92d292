"""Workers as Ray's actors, and weights in its object store."""

import io
import logging
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import ray
import torch
from ray import cloudpickle
from torch import Tensor, nn

from kvfork.client.workers.actor import Actor, Recipe
from kvfork.client.workers.cluster import Connection
from kvfork.client.workers.link import ClusterGoneError
from kvfork.client.workers.messages import Opened, WorkerLostError
from kvfork.client.workers.worker import Command
from kvfork.loading.weights.checks import is_sharded

_GONE = "Ray has been shut down"
_LAST_SECONDS = 5.0
_PLACEMENT_SECONDS = 60.0  # After these, say that a worker still has no place.


class RayRemote:
    """Ray places the actor, and starts it again when it dies, on any machine that has room."""

    def __init__(self, connection: Connection, recipe: Recipe, *, on_gpu: bool) -> None:
        self._connection, self._recipe = Connection.acquire(None), recipe
        self._gone = False
        self._waits: set[Future[None]] = set()  # One for each thread that is in a call.
        self._actor: Any = (
            ray.remote(Actor)
            .options(
                num_cpus=0 if connection.own else recipe.cpus,
                num_gpus=int(on_gpu),
                max_restarts=-1,
                max_concurrency=4,  # One sends and one receives, perhaps for an earlier life too.
                scheduling_strategy="SPREAD",
            )
            .remote()
        )

    def open(self, life: int) -> Opened:
        self._call(lambda actor: _when_placed(actor.close.remote()))
        opened: Opened = self._call(lambda actor: actor.open.remote(life, self._recipe))
        # Requests are checked against the first pool, so a later one must be as large.
        options = replace(self._recipe.options, kv_memory=None, num_blocks=opened.num_blocks)
        self._recipe = replace(self._recipe, options=options)
        return opened

    def send(self, life: int, commands: list[Command]) -> None:
        self._call(lambda actor: actor.send.remote(life, commands))

    def receive(self, life: int) -> bytes:
        try:
            data: bytes = self._call(lambda actor: actor.receive.remote(life))
        except WorkerLostError as error:
            if isinstance(error.__context__, ray.exceptions.RayTaskError):  # It says so itself.
                self.kill(for_good=False)
            raise
        return data

    def kill(self, *, for_good: bool) -> None:
        if (actor := self._actor) is not None:
            if for_good:
                self._actor = None
            if self._connection.alive and not self._gone:
                with suppress(Exception):
                    ray.kill(actor, no_restart=for_good)
                # Ray may end the process if it is shut down under a thread that waits for it.
                wait(list(self._waits) if for_good else [], _LAST_SECONDS)
            if for_good:
                self._connection.release()

    def _call(self, method: Callable[[Any], Any]) -> Any:
        self._waits.add(over := Future[None]())
        try:
            if (actor := self._actor) is None or self._gone or not self._connection.alive:
                raise ClusterGoneError(_GONE)
            return ray.get(method(actor))
        except SystemExit:  # So Ray ends a wait when the user shuts it down.
            self._gone = True
            raise ClusterGoneError(_GONE) from None
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayError as error:
            lines = [line.strip() for line in str(error).splitlines() if line.strip()]
            raise WorkerLostError(lines[-1][:500] if lines else type(error).__name__) from None
        finally:
            self._waits.remove(over)
            over.set_result(None)


def _when_placed(first: Any) -> Any:
    if not ray.wait([first], timeout=_PLACEMENT_SECONDS)[0]:
        logging.getLogger("kvfork").warning("a worker waits for room in the Ray cluster")
    return first


def has_cuda() -> bool:
    """Ray reports a Mac's GPU too."""
    return bool(ray.get(ray.remote(num_cpus=0, num_gpus=1)(_finds_cuda).remote()))


def _finds_cuda() -> bool:
    return torch.cuda.is_available()


def shelve(tensor: Tensor) -> Callable[[], Tensor]:
    data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return partial(_read_tensor, ray.put(data), tensor.dtype, tuple(tensor.shape))


def _read_tensor(stored: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.from_numpy(ray.get(stored).copy()).view(dtype).reshape(shape)


def shelve_model(model: nn.Module) -> Callable[[], object]:
    file = io.BytesIO()
    try:
        if any(map(is_sharded, model.parameters())):
            raise ValueError("it is sharded")
        torch.save(model, file, pickle_module=cloudpickle)
    except Exception as error:  # Its hooks may hold anything.
        raise ValueError(
            f"the loaded model cannot be sent to workers ({error}): give its folder or hub id, "
            "and then load_weights"
        ) from None
    return partial(_read_model, ray.put(file.getvalue()))


def _read_model(stored: Any) -> object:
    return torch.load(io.BytesIO(ray.get(stored)), map_location="cpu", weights_only=False)
