"""What stands in for the engine when there are several workers. It runs on the engine's thread.

Calls wait here, and not in the workers, for a pause or a change of the weights. So a change begins
only when it may in all of them, and no call starts before all have it.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from kvfork.client.changes import DropCache, Interrupting, LoadWeights, ReleaseCache, ReleaseWeights
from kvfork.client.client import Facts
from kvfork.client.update import UpdateCall
from kvfork.client.workers.fleet import Fleet
from kvfork.client.workers.link import Life, Link
from kvfork.client.workers.messages import Invocation, Progress, Status, WorkerLostError
from kvfork.client.workers.placement import Placement
from kvfork.client.workers.tasks import Tasks
from kvfork.client.workers.trees import Trees
from kvfork.engine.call import Call, tell_listeners
from kvfork.engine.callbacks import Callbacks
from kvfork.engine.engine import CLOSED, PAUSED_WORK
from kvfork.engine.events import Event
from kvfork.engine.sequence import TokenSequence
from kvfork.text.tokens import Tokens

PATIENCE = 15 * 60.0  # Seconds for which calls wait while no worker is up.


class Dispatcher:
    post: Callable[[Callable[[Any], object]], None]

    def __init__(self, facts: Facts, links: list[Link], status: Status) -> None:
        self.fleet, self.closed = Fleet(links, status, self), False
        self._trees = Trees()
        self._placement = Placement(facts, self.fleet.up, self._trees)
        self._changed: dict[Call, None] = {}
        self._tasks = Tasks(self._placement, self._trees, self._callbacks, self._changed.setdefault)
        self._held = deque[Call]()
        self._urgent = deque[Call]()  # They pass those that are held.
        self._update: UpdateCall[Any] | None = None  # The workers are taking it.

    @property
    def version(self) -> int:
        return self.fleet.status.version

    @property
    def paused(self) -> bool:
        return self.fleet.status.paused

    @property
    def wanted(self) -> bool:
        return bool(self._held or self._urgent or self._tasks.orphans)

    @property
    def deferring(self) -> bool:
        """The thread then wakes now and then: for the clock, and for branches that were dropped."""
        return self.wanted or bool(self._tasks.calls)

    @property
    def all_calls(self) -> list[Call]:
        return [*self._tasks.calls, *self._urgent, *self._held]

    @property
    def waiting(self) -> int:
        """Calls with jobs that no worker has."""
        return len(self._tasks.orphans) + sum(bool(call.jobs) for call in self._held)

    def submit(self, call: Call) -> None:
        urgent = isinstance(call, UpdateCall) and not call.waits_for
        (self._urgent if urgent else self._held).append(call)
        if self.closed:
            self.cancel(call, ValueError(CLOSED))

    def cancel(self, call: Call, error: BaseException | None = None) -> None:
        if call in self._tasks.calls:
            return self._tasks.end(call, error)
        for queue in self._held, self._urgent:
            if not (call.done or call.error) and call in queue:
                queue.remove(call)
                call.error, self._changed[call] = error, None
        return None

    def abort(self, calls: Iterable[Call]) -> int:
        calls, held = list(calls), set(self._held)
        early = [one for one in calls if one in held and any(j.interruptible for j in one.jobs)]
        for call in early:
            call.aborted = True
            if all(job.interruptible for job in call.jobs):  # Or its scores wait for their turn.
                self._held.remove(call)
                self._urgent.append(call)
        return len(early) + self._tasks.abort(calls)

    def fork(self, parent: TokenSequence, children: list[TokenSequence]) -> None:
        self._trees.fork(parent, children)

    def rebase(self, sequence: TokenSequence, tokens: Tokens) -> None:
        self._trees.rebase(sequence, tokens)

    def free(self, sequence: TokenSequence) -> None:
        self._trees.free(sequence)

    def step(self) -> bool:
        """Begin all that may. Nothing more can be done until a worker or a caller is heard."""
        try:
            self._begin_all()
        except Exception as error:  # Or the thread would end, and every caller hang.
            self.recover(error)
        return False

    def announce(self) -> None:
        if self._changed:
            changed = list(self._changed)
            self._changed.clear()
            for call in tell_listeners(changed):
                self.cancel(call)
        self.fleet.flush()

    def recover(self, error: BaseException) -> None:
        for call in self.all_calls:
            self.cancel(call, error)

    def close(self) -> None:
        self.closed = True
        self.recover(ValueError(CLOSED))
        if call := self._update:
            call.error, self._changed[call] = ValueError(CLOSED), None
        self.fleet.close()

    def joined(self, life: Life) -> None:
        self._placement.router.up(life.worker)

    def left(self, life: Life) -> None:
        self._tasks.orphan(life)
        self._placement.router.down(life.worker)

    def progressed(self, message: Progress) -> None:
        self._tasks.progressed(message)

    def invoked(self, message: Invocation) -> None:
        self._tasks.invoked(message)

    def _begin_all(self) -> None:
        fleet = self.fleet
        if not fleet.up:
            if fleet.hopeless or time.monotonic() - fleet.down_since > PATIENCE:
                minutes = f"no worker has been up for {PATIENCE / 60:.0f} minutes"
                self.recover(fleet.hopeless or WorkerLostError(minutes))
            return
        if not fleet.changing:
            self._tasks.adopt_orphans()
        while not fleet.changing and (call := self._next()):
            if not self._may_begin(call):
                if not self.paused or self._tasks.deferring:
                    break
                self.cancel(call, ValueError(PAUSED_WORK))
                continue
            (self._urgent or self._held).remove(call)
            if isinstance(call, UpdateCall):
                self._change(call)
            else:
                self._tasks.start(call)

    def _next(self) -> Call | None:
        if self._urgent:
            return self._urgent[0]
        return next((call for call in self._held if call.waits_for or not self.paused), None)

    def _may_begin(self, call: Call) -> bool:
        if call.waits_for == "all":
            return not self._tasks.calls
        return not call.waits_for or self._tasks.interruptible

    def _change(self, call: UpdateCall[Any]) -> None:
        if not (changes := call.changes[:]):  # It has been cancelled.
            return
        [change] = changes
        if isinstance(change, Interrupting) and change.running == "abort":
            self._tasks.abort(list(self._tasks.calls))

        def conclude(outcome: Exception | bool) -> None:
            self._update = None
            if outcome is False and not self.closed:
                (self._held if call.waits_for else self._urgent).appendleft(call)
            elif isinstance(outcome, Exception):
                call.error, self._changed[call] = outcome, None
            elif outcome:
                if isinstance(change, LoadWeights | ReleaseWeights | ReleaseCache | DropCache):
                    self._placement.router.forget()
                call.results.append(self.version if isinstance(change, LoadWeights) else None)
                call.done, self._changed[call] = True, None

        self._update = call
        self.fleet.change(change, conclude)

    def _callbacks(self, call: Call) -> Callbacks:
        def resume(events: list[Event], _: object) -> None:
            callbacks.busy = False
            try:
                for _, event in events:
                    event()
            except Exception as error:
                self.cancel(call, error)
            if call in self._tasks.calls:
                callbacks.dispatch()

        callbacks = Callbacks(self, lambda events: self.post(partial(resume, events)))
        return callbacks
