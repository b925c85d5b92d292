"""The client of several workers."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from kvfork.backends.classifier import Classifier
from kvfork.client.client import Client, Facts
from kvfork.client.figures import Load, WorkerState, load_of, stats_of
from kvfork.client.workers.dispatcher import Dispatcher
from kvfork.client.workers.fleet import Answers
from kvfork.client.workers.history import Shelved
from kvfork.client.workers.link import Link
from kvfork.client.workers.messages import Status
from kvfork.engine.adapters import LoadedAdapter
from kvfork.engine.call import Call, Listener
from kvfork.engine.engine import Engine
from kvfork.engine.thread import EngineThread
from kvfork.loading.weights.checks import whole
from kvfork.loading.weights.lora import NO_ADAPTER, CheckedAdapter
from kvfork.loading.weights.sent import Sent
from kvfork.outputs import Stats

# Keeps a copy of a tensor where all workers can read it, for as long as its reader lasts.
Shelve = Callable[[Tensor], Callable[[], Tensor]]

# Those of a worker that has died still count.
_COUNTS = (
    "cow_copies", "preemptions", "tokens_computed", "prefix_hit_tokens", "tokens_merged", "steps",
    "tokens_drafted", "tokens_accepted",
)  # fmt: skip


class WorkersClient(Client):
    def __init__(self, facts: Facts, links: list[Link], status: Status, shelve: Shelve) -> None:
        self._dispatcher = dispatcher = Dispatcher(facts, links, status)
        super().__init__(facts, dispatcher, EngineThread(dispatcher))
        # It has no weights, and in a job it stands for a worker's own.
        spec = facts.limits.classifier
        self.classifier = Classifier(spec, torch.device("cpu")) if spec else None
        self._shelve, self._process = shelve, os.getpid()
        self._sent, self._sending = Sent(), threading.Lock()
        self._seen: dict[tuple[int, int], Stats] = {}  # The latest of each life of each worker.
        dispatcher.fleet.start(dispatcher.post)

    @property
    def workers(self) -> list[WorkerState]:
        return list(self._dispatcher.fleet.states)

    @property
    def loras(self) -> Mapping[str, LoadedAdapter]:
        return self._dispatcher.fleet.status.loras

    def digest(self) -> str:
        return self._dispatcher.fleet.status.digest

    def stats(self) -> Stats:
        return self._total(self._ask(stats_of))

    def loads(self) -> tuple[Load, dict[int, Load]]:
        loads = self._ask(load_of)
        total = Load(
            self._total({life: load.stats for life, load in loads.items()}),
            sum(load.blocks_saved for load in loads.values()),
            sum(load.running for load in loads.values()),
            sum(load.waiting for load in loads.values())
            + self._thread.ask(lambda one: one.waiting),
        )
        return total, dict(sorted((life.worker, load) for life, load in loads.items()))

    def submit(self, call: Call, listener: Listener) -> None:
        self._check_process()
        super().submit(call, listener)

    def checked_lora(self, adapter: object) -> CheckedAdapter:
        return super().checked_lora(adapter).copied(NO_ADAPTER)  # A trainer goes on with its own.

    @contextmanager
    def sending(self, update: Any) -> Iterator[Any]:
        """One at a time, since each leaves out what a PEFT model had at the last."""
        with self._sending:
            sent, self._sent = self._sent, Sent()  # In case it is cut short.
            if update and update.live is not None:
                names, sent = sent.changed(update.live)
                update = update.only(names)
            elif not update or update.sources:
                sent = Sent()
            if update:
                given, adapter = update.tensors, update.adapter
                readers = {
                    name: self._shelve(whole(given[name])) for name in update.sources.values()
                }
                adapter = adapter and adapter.copied(NO_ADAPTER)
                update = replace(update, tensors=Shelved(readers), adapter=adapter, live=None)
            yield update
            self._sent = sent

    def _ask(self, question: Callable[[Engine], object]) -> Answers:
        self._check_process()
        replies = SimpleQueue[Answers]()
        self._thread.ask(lambda dispatcher: dispatcher.fleet.ask(question, replies.put))
        return {life: one for life, one in replies.get().items() if not isinstance(one, Exception)}

    def _total(self, stats: Answers) -> Stats:
        self._seen.update({(life.worker, life.number): one for life, one in stats.items()})
        ever, now = list(self._seen.values()), stats.values()

        def total(name: str) -> int:
            return sum(getattr(one, name) for one in (ever if name in _COUNTS else now))

        return Stats(**{field.name: total(field.name) for field in fields(Stats)})

    def _check_process(self) -> None:
        if self._process != os.getpid():
            raise RuntimeError(
                "this process was forked, and cannot reach the LLM's workers: make a new LLM here, "
                "or start processes with multiprocessing's spawn method"
            )
