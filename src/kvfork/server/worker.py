"""The engine's thread, which batches the calls of all clients together."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

from kvfork.driver import Driver
from kvfork.outputs import Stats
from kvfork.server.call import Call
from kvfork.server.errors import ApiError
from kvfork.server.fairness import Work, balance

logger = logging.getLogger("kvfork.server")


@dataclass(frozen=True)
class Snapshot:
    stats: Stats
    blocks_saved: int
    running: int
    waiting: int


class Worker:
    """Other threads only post to its inbox, which it empties between steps."""

    def __init__(self, driver: Driver, on_first_token: Callable[[float], None]) -> None:
        self._driver = driver
        self._engine = driver.engine
        self._on_first_token = on_first_token
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._calls: dict[Call, list[Work]] = {}
        self._tokenless: set[Call] = set()
        self._news: list[Call] = []
        self._thread = threading.Thread(target=self._run, name="kvfork-engine", daemon=True)

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def submit(self, call: Call) -> None:
        self._post(partial(self._admit, call))

    def cancel(self, call: Call) -> None:
        """Stop a call's samples, unless it is done."""
        self._inbox.put(partial(self._end, call, ApiError(499, "the client hung up")))

    def snapshot(self) -> Snapshot:
        """The state after the current step. It blocks until then."""
        future = Future[Snapshot]()
        self._post(lambda: future.set_result(self._snapshot()))
        return future.result(timeout=60)

    def _post(self, action: Callable[[], None]) -> None:
        if not self.alive:
            raise ApiError(503, "the engine has stopped")
        self._inbox.put(action)

    def _run(self) -> None:
        while True:
            suspects: list[Call] = []
            try:
                # Only what is there now, or a flood of calls would put off the step for ever.
                for _ in range(self._inbox.qsize() or not self._calls):
                    if (action := self._inbox.get()) is None:
                        for call in list(self._calls):
                            self._end(call, ApiError(503, "the server is shutting down"))
                        return
                    action()
                if self._calls:
                    self._step(suspects)
            except Exception as error:
                logger.exception("a step failed")
                for call in suspects or list(self._calls):
                    self._end(call, _failure(error))
            finally:
                for call in list(self._calls):
                    self._collect(call)
                if self._news:
                    self._loop.call_soon_threadsafe(_announce, self._news)
                    self._news = []

    def _step(self, suspects: list[Call]) -> None:
        with self._engine.turn():
            balance(self._engine, list(self._calls.values()))
            try:
                self._engine.step()
            except Exception:  # Leaving the turn drops the cache, and with it who was running.
                suspects += filter(self._is_running, self._calls)
                raise

    def _admit(self, call: Call) -> None:
        work = [(job, len(part.tokens)) for part in call.parts for job in part.jobs]
        self._calls[call] = work
        self._tokenless.add(call)
        with self._engine.turn():
            for job, _ in work:
                job.start()

    def _collect(self, call: Call) -> None:
        if call in self._tokenless and any(p.request and p.request.begun for p in call.parts):
            self._tokenless.remove(call)
            self._on_first_token(time.monotonic() - call.arrived)
        if call.stream:
            for index, part in enumerate(call.parts):
                # A choice's first chunk carries the echo, and so waits for its logprobs.
                if part.request and (not part.scoring or part.scoring.done):
                    call.deltas.extend((index, delta) for delta in part.request.deltas)
                    part.request.deltas.clear()
            if call.deltas:
                self._news.append(call)
        work = self._calls[call] = [one for one in self._calls[call] if not one[0].done]
        error = next((job.error for job, _ in work if job.error), None)
        if error or not work:
            self._end(call, _failure(error) if error else None)

    def _end(self, call: Call, error: ApiError | None) -> None:
        if call in self._calls:
            self._tokenless.discard(call)
            with self._engine.turn():
                for job, _ in self._calls.pop(call):
                    job.cancel()
            call.error = error
            call.done = not error
            self._news.append(call)

    def _is_running(self, call: Call) -> bool:
        return any(sequence.running for job, _ in self._calls[call] for sequence in job.owned)

    def _snapshot(self) -> Snapshot:
        pool, running = self._engine.scheduler.pool, sum(map(self._is_running, self._calls))
        saved = sum(pool.refs) - pool.used
        return Snapshot(self._driver.llm.stats(), saved, running, len(self._calls) - running)


def _failure(error: Exception) -> ApiError:
    return ApiError(500, f"the engine failed: {str(error) or type(error).__name__}")


def _announce(calls: list[Call]) -> None:
    for call in calls:
        call.news.set()
