"""A caller's jobs, and what the engine has to tell of them."""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from kvfork.engine.job import Job
from kvfork.outputs import Delta
from kvfork.scheduler.sequence import Caller

# After a step it gets, at once, all of its calls that have events. It runs on the engine's thread.
Listener = Callable[[list["Call"]], object]


class CallCancelledError(RuntimeError):
    """The error of a call that was cancelled while somebody else waited for it."""

    def __init__(self) -> None:
        super().__init__("the call was cancelled")


class Call(Caller):
    """One method call or HTTP request. Its jobs take turns with other calls', and fail together."""

    # A call that changes the engine has no jobs. Later calls wait for it, and a pause does not hold
    # it up. It starts once all earlier calls have ended, or only those that cannot be interrupted.
    waits_for: Literal["all", "uninterruptible"] | None = None

    def __init__(self, jobs: Sequence[Job]) -> None:
        super().__init__()
        self.jobs = jobs
        self.listener: Listener | None = None
        self.woken: Any = None  # For the listener's own use.
        # With backpressure, no step is run for it from a delta on until the reader asks for more.
        self.backpressure = False
        self.wants_steps = True
        self.aborted = False  # Before it could start.
        # Its last part. The engine hands itself to this between two steps, once the jobs are done.
        self.conclude: Callable[[Any], None] | None = None

        # The engine's thread writes these, and then tells the listener.
        self.deltas: deque[tuple[Job, Delta]] = deque()
        self.answered: list[Job] = []  # Those that the model has given something.
        self.ended: list[Job] = []
        self.done = False
        self.error: BaseException | None = None

    def begin(self) -> None:
        """On the caller's thread, just before it is submitted."""

    def undo(self) -> None:
        """On the caller's thread, once it is cancelled: take back whatever it did there."""

    def over(self) -> bool:
        """It is done, so `deltas` has all that it will get. With none left, it raises its error."""
        if self.error and not self.deltas:
            raise self.error
        return self.done


def tell_listeners(calls: Iterable[Call]) -> list[Call]:
    """Returns those that nobody waits for any more."""
    heard, abandoned = defaultdict[Listener | None, list[Call]](list), list[Call]()
    for call in calls:
        heard[call.listener].append(call)
    for listener, some in heard.items():
        try:
            assert listener
            listener(some)
        except RuntimeError as error:  # Their event loop is closed.
            logging.getLogger("kvfork").debug("nobody waits for a call: %s", error)
            abandoned += some
    return abandoned
