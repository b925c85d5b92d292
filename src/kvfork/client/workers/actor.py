"""What Ray runs: it loads a model, and then is a `Worker`."""

import logging
import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from logging.handlers import BufferingHandler

from kvfork.backends.machine import cores_among, free_memory
from kvfork.backends.sizing import DEFAULT_MEMORY_SHARE
from kvfork.client.client import LocalClient
from kvfork.client.workers.messages import Opened, WorkerLostError
from kvfork.client.workers.worker import Command, Worker
from kvfork.loading.loader import LoadOptions, load


@dataclass(frozen=True)
class Recipe:
    model: Callable[[], object]  # Gives a path, a hub id or a loaded model.
    options: LoadOptions
    cpus: int
    neighbours: int  # Workers that draw on the same memory, this one included.


class Actor:
    """Each `open` begins a life. What was meant for an earlier one is refused."""

    def __init__(self) -> None:
        self._lives: dict[int, Worker] = {}

    def open(self, life: int, recipe: Recipe) -> Opened:
        """Not in the constructor, whose error would reach the client only as a death."""
        self.close()
        options = replace(
            recipe.options, threads=recipe.options.threads or cores_among(recipe.cpus)
        )
        if recipe.neighbours > 1 and not (options.kv_memory or options.num_blocks):
            share = int(free_memory() * DEFAULT_MEMORY_SHARE / recipe.neighbours)
            options = replace(options, kv_memory=share)
        logger, log = logging.getLogger("kvfork"), BufferingHandler(1000)
        logger.addHandler(log)
        try:
            client = LocalClient(load(recipe.model(), options))
        finally:
            logger.removeHandler(log)
        worker = self._lives[life] = Worker(client)
        facts = replace(client.facts, limits=replace(client.limits, least_memory=None))
        return Opened(
            pickle.dumps(facts), facts.num_blocks, facts.backend, facts.arithmetic,
            client.ask(worker.status), [record.getMessage() for record in log.buffer],
        )  # fmt: skip

    def send(self, life: int, commands: list[Command]) -> None:
        self._worker(life).run(commands)

    def receive(self, life: int) -> bytes:
        return self._worker(life).receive()

    def close(self) -> None:
        while self._lives:
            self._lives.popitem()[1].close()

    def _worker(self, life: int) -> Worker:
        if not (worker := self._lives.get(life)):
            raise WorkerLostError("it has started again")
        return worker
