"""The one thread that touches the engine, or the dispatcher that stands for several."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from operator import methodcaller
from queue import Empty, SimpleQueue
from typing import Any, Generic, Protocol, TypeVar

from kvfork.backends.devices import dismiss_workers
from kvfork.engine.call import Call
from kvfork.engine.callbacks import STALL_SECONDS, CallbackThread
from kvfork.engine.sequence import TokenSequence
from kvfork.text.tokens import Tokens

T = TypeVar("T")

_CLOSE = methodcaller("close")
_MOST_UNREAD = 64  # Commands that may lie in the inbox before the thread is woken for them.


class Core(Protocol):
    """What the thread and a client need of an `Engine`, which says what each does."""

    post: Callable[[Callable[[Any], object]], None]

    @property
    def version(self) -> int: ...
    @property
    def paused(self) -> bool: ...
    @property
    def closed(self) -> bool: ...
    @property
    def wanted(self) -> bool: ...
    @property
    def deferring(self) -> bool: ...
    @property
    def all_calls(self) -> list[Call]: ...
    def submit(self, call: Call) -> None: ...
    def cancel(self, call: Call, error: BaseException | None = None) -> None: ...
    def abort(self, calls: Iterable[Call]) -> int: ...
    def fork(self, parent: TokenSequence, children: list[TokenSequence]) -> None: ...
    def rebase(self, sequence: TokenSequence, tokens: Tokens) -> None: ...
    def free(self, sequence: TokenSequence) -> None: ...
    def step(self) -> bool: ...
    def announce(self) -> None: ...
    def recover(self, error: BaseException) -> None: ...
    def close(self) -> None: ...


C = TypeVar("C", bound=Core)


class EngineThread(Generic[C]):
    """Other threads post commands, which it runs in order between two steps.

    They take no lock, and only call into C to post and to wait. So Ctrl-C, which only ever reaches
    the main thread, cannot leave anything held or half done, and the garbage collector may post.
    """

    def __init__(self, engine: C, *, uses_torch: bool = False) -> None:
        self.inbox: deque[Callable[[C], object]] = deque()
        self._engine = engine
        self._replies: deque[Callable[[], None]] = deque()
        self._thread: threading.Thread
        self._uses_torch, self._first_process = uses_torch, os.getpid()
        engine.post = self._post_and_wake
        self._start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def post(self, command: Callable[[C], object]) -> None:
        """It is run before any later command, but wakes nobody."""
        self.inbox.append(command)

    def _post_and_wake(self, command: Callable[[C], object]) -> None:
        self.post(command)
        self.wake()

    def tidy(self) -> None:
        """Keep the commands of branches, which hold on to their tokens, from piling up."""
        if len(self.inbox) >= _MOST_UNREAD and self._doorbell.empty():
            self._doorbell.put(None)

    def wake(self) -> None:
        self._doorbell.put(None)
        if self._ended:
            self._finish_up()

    def ask(self, question: Callable[[C], T]) -> T:
        """Its answer, once the current step is over."""
        self._check_process()
        replies: SimpleQueue[tuple[T] | BaseException] = SimpleQueue()
        asked = True

        def answer(engine: C) -> None:
            try:
                if asked:
                    self._replies.append(partial(replies.put, (question(engine),)))
            except BaseException as error:
                self._replies.append(partial(replies.put, error))

        try:
            self.inbox.append(answer)
            self.wake()
            reply = replies.get()
        finally:
            asked = False  # After Ctrl-C it is not run, unless it has begun.
        if isinstance(reply, BaseException):
            raise reply
        return reply[0]

    def make_way(self) -> None:
        """A caller is about to wait."""
        self._check_process()
        # In a forked process, OpenMP would wait for the workers that were left behind.
        if self._uses_torch and self._process == self._first_process:
            dismiss_workers()

    def _check_process(self) -> None:
        """`os.fork` leaves the thread behind. One that was at rest can be replaced."""
        current = threading.current_thread()
        serving = isinstance(current, CallbackThread) and current.owner is self._engine
        if (serving or current is self._thread) and self._process == os.getpid():
            raise RuntimeError(
                "this function is called for a call of the LLM, so it cannot wait for that LLM"
            )
        if self._process != os.getpid():
            if not (self._resting or self._ended):
                raise RuntimeError(
                    "this process was forked while the LLM was running, so its copy is unusable: "
                    "make a new LLM here, or start processes with multiprocessing's spawn method"
                )
            self._start()

    def stop(self) -> None:
        """Close the engine, and wait for the thread to end."""
        if self._process == os.getpid():
            self.inbox.append(_CLOSE)
            self.wake()
            if threading.current_thread() is not self._thread:
                self._thread.join()
        elif self._resting:  # A forked process may be exiting, when it cannot start a thread.
            self._ended = True
            self.inbox.append(_CLOSE)
            self._finish_up()

    def _start(self) -> None:
        self._process = os.getpid()
        self._doorbell: SimpleQueue[None] = SimpleQueue()
        self._leftovers = threading.RLock()  # Once it has ended, callers run their own commands.
        self._resting, self._ended = True, False
        self._thread = threading.Thread(target=self._run, name="kvfork-engine", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        engine = self._engine
        while not engine.closed:
            goes_on = engine.wanted and engine.step() and engine.wanted
            if not (goes_on or engine.deferring):
                dismiss_workers()
                self._resting = True  # Before the callers hear, since one may fork at once.
            self._announce()
            if not goes_on:
                with suppress(Empty):  # A user's function may stall meanwhile.
                    self._doorbell.get(timeout=STALL_SECONDS if engine.deferring else None)
            self._resting = False
            while not self._doorbell.empty():
                self._doorbell.get()
            if self.inbox:
                self._drain()
                if engine.wanted:
                    self._announce()
        self._ended = True
        self._finish_up()

    def _finish_up(self) -> None:
        with self._leftovers:
            self._drain()
            self._announce()

    def _announce(self) -> None:
        self._engine.announce()
        while self._replies:
            self._replies.popleft()()

    def _drain(self) -> None:
        # Only what is there now, or a flood of calls would put off the step for ever.
        for _ in range(len(self.inbox)):
            try:
                self.inbox.popleft()(self._engine)
            except Exception as error:
                self._engine.recover(error)
