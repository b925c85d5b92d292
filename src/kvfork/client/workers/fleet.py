"""Which workers serve, and keeping them all at one version."""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any, Protocol

from kvfork.client.changes import Change, LoadWeights
from kvfork.client.figures import WorkerState
from kvfork.client.workers.history import History
from kvfork.client.workers.link import ClusterGoneError, Life, Link
from kvfork.client.workers.messages import Answer, Invocation, Message, Progress, Status
from kvfork.client.workers.worker import Worker
from kvfork.engine.engine import Engine

_log = logging.getLogger("kvfork")
Answers = dict[Life, Any]


class Watcher(Protocol):
    def joined(self, life: Life) -> None: ...
    def left(self, life: Life) -> None: ...
    def progressed(self, message: Progress) -> None: ...
    def invoked(self, message: Invocation) -> None: ...


@dataclass
class _Question:
    awaited: set[Life]
    then: Callable[[Answers], object]
    answers: Answers = field(default_factory=dict)


class Fleet:
    """All of it runs on the dispatcher's thread. Other threads read `status` and `states`."""

    def __init__(self, links: list[Link], status: Status, watcher: Watcher) -> None:
        self.up = {link.first.worker: link.first for link in links}
        self.status = status
        self.states = [WorkerState(True) for _ in links]
        self.changing = False
        self.down_since = time.monotonic()  # If none is up.
        self.hopeless: Exception | None = None
        self._links, self._watcher = links, watcher
        self._informed = set(self.up.values())  # They have been sent every change so far.
        self._fresh: list[Life] = []  # They wait for a change to end.
        self._history = History()
        self._updated_in_pause = False
        self._questions: dict[int, _Question] = {}
        self._numbers = count()
        for life in self._informed:
            life.served = True

    def start(self, post: Callable[[Callable[[Any], object]], None]) -> None:
        for link in self._links:
            link.start(post, self)

    def ask(self, question: Callable[[Engine], object], then: Callable[[Answers], object]) -> None:
        """`then` gets the answers of those that are up, and that do not die first."""
        self._put(self.up.values(), partial(Worker.ask, question=question), then)

    def change(self, change: Change[Any], then: Callable[[Exception | bool], object]) -> None:
        """`then` gets True, an error, or False if every worker died and it is to be repeated."""
        if isinstance(change, LoadWeights) and change.version is None:
            again = self.status.paused and self._updated_in_pause
            change = replace(change, version=self.status.version + (not again))
        self.changing = True
        conclude = partial(self._conclude, change, then)
        self._put(self._informed, partial(Worker.change, change=change), conclude)

    def flush(self) -> None:
        for life in self._informed:
            life.flush()

    def close(self) -> None:
        links, self._links, self._fresh, self._history = self._links, [], [], History()
        for life in list(self._informed):
            self._drop(life)
        for link in links:
            link.close()

    def opened(self, life: Life) -> None:
        if self.changing:
            self._fresh.append(life)
        elif self._links:
            self._informed.add(life)
            catch_up = partial(Worker.catch_up, changes=self._history.replay(self.status))
            self._put([life], catch_up, partial(self._admit, self.status))

    def heard(self, life: Life, messages: list[Message]) -> None:
        for message in messages:
            if life.lost:
                return
            if isinstance(message, Progress):
                self._watcher.progressed(message)
            elif isinstance(message, Answer):
                self._questions[message.question].answers[life] = message.value
                self._excuse(life, message.question)
            else:
                self._watcher.invoked(message)

    def lost(self, life: Life, error: Exception) -> None:
        if isinstance(error, ClusterGoneError):
            self.gone(error)
        elif self.up.get(life.worker) is life:
            _log.warning("worker %d has died, and starts again: %s", life.worker, error)
        self._drop(life)

    def gone(self, error: Exception) -> None:
        self.hopeless = error

    def _put(
        self, lives: Iterable[Life], command: Callable[..., None], then: Callable[[Answers], object]
    ) -> None:
        if not (awaited := set(lives)):
            then({})
            return
        self._questions[number := next(self._numbers)] = _Question(awaited, then)
        for life in awaited:
            life.send(partial(command, number=number))

    def _excuse(self, life: Life, number: int) -> None:
        if question := self._questions.get(number):
            question.awaited.discard(life)
            if not question.awaited:
                self._questions.pop(number).then(question.answers)

    def _admit(self, expected: Status, answers: Answers) -> None:
        for life, answer in answers.items():
            if isinstance(answer, Exception):
                self._refuse(life, f"it cannot take the present weights: {answer}")
            elif not answer.same_weights(expected):
                self._refuse(life, "the model's files are no longer those that the others read")
            else:
                self.up[life.worker], life.served = life, True
                self.states[life.worker] = replace(self.states[life.worker], up=True)
                self._watcher.joined(life)

    def _conclude(
        self, change: Change[Any], then: Callable[[Exception | bool], object], answers: Answers
    ) -> None:
        """It holds if any worker has taken it. One that could not starts again, and then does."""
        failures = {life: one for life, one in answers.items() if isinstance(one, Exception)}
        if status := next((one for life, one in answers.items() if life not in failures), None):
            loaded = isinstance(change, LoadWeights)
            self._updated_in_pause = status.paused and (loaded or self._updated_in_pause)
            self.status = status
            self._history.add(change)
            for life, error in failures.items():
                self._refuse(life, f"it could not take an update that others did: {error}")
        self.changing = False
        then(bool(status) or next(iter(failures.values()), False))
        fresh, self._fresh = self._fresh, []
        for life in fresh:
            if not life.lost:
                self.opened(life)

    def _refuse(self, life: Life, why: str) -> None:
        if not life.lost:
            _log.warning("worker %d starts again, since %s", life.worker, why)
            life.abandon()
            self._drop(life)

    def _drop(self, life: Life) -> None:
        life.lost = True
        self._informed.discard(life)
        if self.up.get(life.worker) is life:
            del self.up[life.worker]
            self.states[life.worker] = WorkerState(False, self.states[life.worker].restarts + 1)
            self.down_since = time.monotonic()
            self._watcher.left(life)
        for number in list(self._questions):
            self._excuse(life, number)
