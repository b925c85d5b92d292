"""The threads that talk to one worker, and that bring it back when it has died."""

import logging
import pickle
import threading
from collections.abc import Callable
from itertools import count
from queue import SimpleQueue
from typing import Any, Protocol

from kvfork.client.workers.messages import Message, Opened, WorkerLostError
from kvfork.client.workers.worker import Command

_FIRST_WAIT, _LONGEST_WAIT = 0.25, 30.0  # Seconds between two attempts to load the model.
_NOTICE_SECONDS = 2.0  # In which the thread that receives finds a death that the other has found.


class ClusterGoneError(WorkerLostError):
    """No worker will ever come back."""


class Remote(Protocol):
    """An `Actor` in another process. Each method waits, and may raise `WorkerLostError`."""

    def open(self, life: int) -> Opened: ...
    def send(self, life: int, commands: list[Command]) -> None: ...
    def receive(self, life: int) -> bytes: ...

    def kill(self, *, for_good: bool) -> None:
        """It never raises."""


class Life:
    """Of a worker, from when it has loaded its model until it dies. Its cache lasts as long."""

    def __init__(self, worker: int, number: int, remote: Remote) -> None:
        self.worker, self.number, self._remote = worker, number, remote
        self.lost = False  # As far as the dispatcher's thread knows.
        self.served = False
        self._unsent: list[Command] = []
        self._batches = SimpleQueue[list[Command] | None]()
        self._ended = threading.Event()

    def send(self, command: Command) -> None:
        """It goes with the next `flush`."""
        self._unsent.append(command)

    def flush(self) -> None:
        if self._unsent:
            self._batches.put(self._unsent)
            self._unsent = []

    def abandon(self) -> None:
        """Have the worker start again."""
        self._remote.kill(for_good=False)

    def listen(self, hear: Callable[[list[Message]], object]) -> Exception:
        """Until it dies. Returns why."""
        threading.Thread(target=self._talk, name="kvfork-send", daemon=True).start()
        try:
            while True:
                hear(pickle.loads(self._remote.receive(self.number)))
        except Exception as error:
            return error
        finally:
            self._ended.set()
            self._batches.put(None)

    def _talk(self) -> None:
        """One batch at a time, so that commands keep their order."""
        try:
            while batch := self._batches.get():
                while not self._batches.empty() and (more := self._batches.get()):
                    batch += more
                if self._ended.is_set():
                    return
                self._remote.send(self.number, batch)
                batch.clear()  # It may hold weights.
        except Exception as error:
            if not self._ended.wait(_NOTICE_SECONDS):
                logging.getLogger("kvfork").warning("worker %d failed: %s", self.worker, error)
                self.abandon()


class Events(Protocol):
    def opened(self, life: Life) -> None: ...
    def heard(self, life: Life, messages: list[Message]) -> None: ...
    def lost(self, life: Life, error: Exception) -> None: ...
    def gone(self, error: Exception) -> None: ...


class Link:
    def __init__(self, worker: int, remote: Remote) -> None:
        """The worker is open, in its life 0."""
        self.first, self._remote = Life(worker, 0, remote), remote
        self._closed = threading.Event()

    def start(self, post: Callable[[Callable[[Any], object]], None], events: Events) -> None:
        """`post` has a function run on the thread that `events` belong to."""

        def tell(event: Callable[..., None], *arguments: object) -> None:
            if not self._closed.is_set():
                post(lambda _: event(*arguments))

        threading.Thread(
            target=self._run, args=(tell, events), name="kvfork-receive", daemon=True
        ).start()

    def close(self) -> None:
        self._closed.set()
        self._remote.kill(for_good=True)

    def _run(self, tell: Callable[..., None], events: Events) -> None:
        life, wait = self.first, 0.0
        self._serve(life, tell, events)
        for number in count(1):
            wait = _FIRST_WAIT if life.served else min(2 * wait + _FIRST_WAIT, _LONGEST_WAIT)
            if self._closed.wait(wait):
                return
            try:
                self._remote.open(number)
            except ClusterGoneError as error:
                tell(events.gone, error)
                return
            except WorkerLostError:  # Ray has yet to start it again.
                continue
            except Exception as error:
                message = "worker %d cannot load the model again: %s"
                logging.getLogger("kvfork").warning(message, life.worker, error)
                life.served = False
            else:
                tell(events.opened, life := Life(life.worker, number, self._remote))
                self._serve(life, tell, events)

    def _serve(self, life: Life, tell: Callable[..., None], events: Events) -> None:
        error = life.listen(lambda messages: tell(events.heard, life, messages))
        tell(events.lost, life, error)
