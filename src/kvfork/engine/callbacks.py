"""A thread for the user's functions in one call, so that no other call waits for them."""

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from kvfork.engine.events import Event, fail
from kvfork.engine.job import Defer, Job

_AT_A_TIME = 512  # Each result may be a row of logits.
STALL_SECONDS = 1.0  # After that, a function's call gives its blocks to others that need them.

Task = tuple[Job, Defer]


class CallbackThread(threading.Thread):
    owner: object  # The engine, which its functions cannot wait for.


class Callbacks:
    """It runs all that a step has left, and then reports, so those rows go on together."""

    def __init__(self, owner: object, report: Callable[[list[Event]], None]) -> None:
        self.backlog = deque[Task]()
        self.busy = False  # The engine clears it, once it has had the report.
        self._owner, self._report = owner, report
        self._inbox = SimpleQueue[list[Task] | None]()
        self._thread: CallbackThread | None = None
        self._stopped, self._since = False, 0.0

    @property
    def stalled(self) -> bool:
        return self.busy and time.monotonic() - self._since > STALL_SECONDS

    def dispatch(self) -> None:
        if self.busy or not self.backlog:
            return
        if not (self._thread and self._thread.is_alive()):  # `os.fork` leaves it behind.
            self._inbox = SimpleQueue()
            self._thread = CallbackThread(target=self._run, name="kvfork-callbacks", daemon=True)
            self._thread.owner = self._owner
            self._thread.start()
        self.busy, self._since, count = True, time.monotonic(), min(len(self.backlog), _AT_A_TIME)
        self._inbox.put([self.backlog.popleft() for _ in range(count)])

    def stop(self) -> None:
        """No further function is begun."""
        self._stopped = True
        self._inbox.put(None)

    def _run(self) -> None:
        for tasks in iter(self._inbox.get, None):
            events: list[Event] = []
            for job, (function, then) in tasks:
                if self._stopped:
                    return
                try:
                    events.append((job, partial(then, function())))
                    self._since = time.monotonic()
                except BaseException as error:
                    events.append((job, partial(fail, error)))
                    break
            self._report(events)
