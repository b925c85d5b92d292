"""Holds the engine's thread at the start of a step, so that no test need race a clock."""

import math
import threading
import time

PATIENCE = 60  # Seconds, after which a wait counts as a hang.


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it hangs"
        time.sleep(0.001)


class Steps:
    def __init__(self):
        self.batches, self.failures = [], []
        self._limit, self.held, self._changed = math.inf, False, threading.Condition()

    def __len__(self):
        return len(self.batches)

    def hold(self, after=0):
        """Let this many more steps start, and hold the one after them."""
        with self._changed:
            self._limit = len(self.batches) + after
            self.held &= not after
            self._changed.notify_all()

    def release(self):
        self.hold(math.inf)

    def await_held(self):
        with self._changed:
            assert self._changed.wait_for(lambda: self.held, PATIENCE), "no step came"

    def advance(self, count=1):
        """Run the step that is held and `count` - 1 more, and hold the next."""
        self.hold(count)
        self.await_held()

    def before(self, batch):
        with self._changed:
            while len(self.batches) >= self._limit:
                self.held = True
                self._changed.notify_all()
                assert self._changed.wait(PATIENCE), "the step was never let go"
            self.batches.append(batch)
        if self.failures:
            raise self.failures.pop()
