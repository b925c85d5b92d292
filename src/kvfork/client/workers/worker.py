"""One engine, which runs the jobs that a client in another process sends it."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from itertools import count
from pickle import loads
from queue import SimpleQueue
from typing import Any, cast

from kvfork.backends.devices import finish_queued
from kvfork.client.changes import Change
from kvfork.client.client import LocalClient
from kvfork.client.update import UpdateCall
from kvfork.client.workers.branches import Branches
from kvfork.client.workers.messages import (
    Answer,
    Counts,
    Invocation,
    Message,
    Progress,
    Status,
    WorkerLostError,
    portable,
)
from kvfork.client.workers.packing import Site, pack
from kvfork.engine.call import Call, CallCancelledError
from kvfork.engine.engine import Engine
from kvfork.engine.job import Job
from kvfork.engine.jobs.sample import SampleJob
from kvfork.outputs import Delta
from kvfork.sampling.metadata import Measures

Command = Callable[["Worker"], object]
_Letter = Callable[[], Message]  # Written off the engine's thread, since it may decode text.


class _Task(Call):
    """The part of a client's call that runs here."""

    def __init__(self, number: int, aborted: bool) -> None:
        super().__init__(())
        self.number, self.aborted, self.cancelled = number, aborted, False
        self.positions: dict[Job, int] = {}
        self.reported = 0  # Of the jobs that have ended.
        self.streamed = Counter[tuple[Job, int]]()  # Tokens, by job and index.
        self.invocations: dict[int, Future[Any]] = {}


class Worker:
    """One thread at a time may `run` commands, while another waits in `receive`."""

    def __init__(self, client: LocalClient) -> None:
        self._client = client
        self._tasks: dict[int, _Task] = {}
        self._untold: list[Callable[[Engine], object]] = []
        self.branches = Branches(self._untold.append)
        self._outbox = SimpleQueue[list[_Letter] | WorkerLostError]()
        self._unpacking: set[Future[None]] = set()  # For each task whose grammars are compiling.
        self._invocations = count()

    def run(self, commands: Iterable[Command]) -> None:
        """The engine hears of all at once, so that what came together shares steps."""
        for command in commands:
            command(self)
        self._tell()

    def receive(self) -> bytes:
        """Waits for messages, and pickles all that there are."""
        messages = list[Message]()
        while not (messages and self._outbox.empty()):
            if isinstance(letters := self._outbox.get(), WorkerLostError):
                raise letters
            messages += [write() for write in letters]
        return pack(messages)

    def close(self) -> None:
        self._outbox.put(WorkerLostError("it was closed"))
        for task in list(self._tasks):
            self.cancel(task)
        self._client.close()

    def status(self, engine: Engine) -> Status:
        resident, loras = self._client.resident, engine.adapters.named
        digest = resident.fingerprint.digest()
        return Status(engine.version, engine.paused, digest, loras, resident.altered)

    def ask(self, number: int, question: Callable[[Engine], object]) -> None:
        def answer(engine: Engine) -> None:
            try:
                value = question(engine)
            except Exception as error:
                value = portable(error)
            self._outbox.put([partial(Answer, number, value)])

        self._untold.append(answer)

    def change(self, number: int, change: Change[Any]) -> None:
        """The answer is its status afterwards. Earlier tasks begin first, with what they knew."""
        self._tell()
        wait(list(self._unpacking))
        if not change.waits_for:
            return self.ask(number, partial(self._changed, change))
        call = UpdateCall(change, self._changed)

        def answer(_: list[Call]) -> None:
            value = portable(call.error) if call.error else call.result()
            self._outbox.put([partial(Answer, number, value)])

        call.listener = answer
        return self._untold.append(lambda engine: engine.submit(call))

    def catch_up(self, number: int, changes: list[Change[Any]]) -> None:
        """Likewise, before it has any task."""

        def apply_all(engine: Engine) -> Status:
            for change in changes:
                self._client.apply(change, engine)
            return self.status(engine)

        self.ask(number, apply_all)

    def submit(
        self, number: int, jobs: bytes, starts: list[tuple[int, int]], slow: bool, aborted: bool
    ) -> None:
        """`starts` are branches, each with a number of its tokens. `slow` jobs have grammars."""
        task = self._tasks[number] = _Task(number, aborted)
        task.listener = self._hear
        own = [self.branches.start(*start) for start in starts]
        unpack = partial(self._unpack, task, Site(self._client, own, partial(self._invoke, task)))
        if not slow:
            self._untold.append(unpack(jobs))
            return

        def compile_and_tell() -> None:
            self._client.tell(unpack(jobs))
            self._unpacking.remove(told)
            told.set_result(None)

        self._tell()  # Earlier commands stay earlier.
        self._unpacking.add(told := Future[None]())
        threading.Thread(target=compile_and_tell, daemon=True).start()

    def cancel(self, number: int) -> None:
        if task := self._tasks.pop(number, None):
            task.cancelled = True
            self._untold.append(lambda engine: engine.cancel(task))
            while task.invocations:
                task.invocations.popitem()[1].cancel()

    def abort(self, numbers: list[int]) -> None:
        tasks = [task for task in map(self._tasks.get, numbers) if task]
        for task in tasks:
            task.aborted = True
        self._untold.append(lambda engine: engine.abort(tasks))

    def stop(self, number: int, position: int, index: int) -> None:
        if task := self._tasks.get(number):
            cast(SampleJob, task.jobs[position]).stopped.add(index)

    def returned(self, number: int, invocation: int, value: bytes) -> None:
        if (task := self._tasks.get(number)) and (waiter := task.invocations.pop(invocation, None)):
            waiter.set_result(value)

    def edit(self, edit: Callable[[Branches], object]) -> None:
        edit(self.branches)

    def _tell(self) -> None:
        self._client.tell(*self._untold)
        self._untold.clear()

    def _changed(self, change: Change[Any], engine: Engine) -> Status:
        self._client.apply(change, engine)
        return self.status(engine)

    def _unpack(self, task: _Task, site: Site, jobs: bytes) -> Callable[[Engine], None]:
        """Returns what starts the task."""
        try:
            task.jobs = site.unpack(jobs)
        except Exception as error:
            task.error = error
        for position, job in enumerate(task.jobs):
            task.positions[job], job.answered = position, False  # It may have begun elsewhere.

        def start(engine: Engine) -> None:
            if task.error:
                self._hear([task])
            elif not task.cancelled:
                engine.submit(task)
                if task.aborted:
                    engine.abort([task])

        return start

    def _invoke(self, task: _Task, function: int, *arguments: object) -> Any:
        """On the task's thread for users' functions."""
        number = next(self._invocations)
        waiter = task.invocations[number] = Future()
        if task.cancelled:
            raise CallCancelledError
        self._outbox.put([partial(Invocation, task.number, function, arguments, number)])
        return loads(waiter.result())

    def _hear(self, tasks: list[Any]) -> None:
        """A job's last deltas and its report go together, so a client never has only the first."""
        letters = list[_Letter]()
        for task in tasks:
            if task.cancelled:
                continue
            if task.error and not self._device_works():
                return
            answered, task.answered = task.answered, []
            ended, task.reported = task.ended[task.reported :], len(task.ended)
            deltas = [task.deltas.popleft() for _ in range(len(task.deltas))]
            letters.append(partial(_progress, task, answered, deltas, ended, task.error))
            if task.done:  # After an error the client cancels it.
                self._tasks.pop(task.number, None)
        self._outbox.put(letters)

    def _device_works(self) -> bool:
        """Some faults spoil a GPU for the rest of the process. Then this counts as dead."""
        try:
            finish_queued(self._client.device)
        except RuntimeError as error:
            self._outbox.put(WorkerLostError(f"its device failed: {error}"))
            return False
        return True


def _progress(
    task: _Task,
    answered: list[Job],
    deltas: list[tuple[Any, Delta]],
    ended: list[Job],
    error: BaseException | None,
) -> Progress:
    at = task.positions
    try:
        reports = [(at[job], _counts(job), job.report()) for job in ended]
    except Exception as fault:
        reports, error = [], fault
    return Progress(
        task.number,
        [(at[job], _counts(job)) for job in answered],
        [(at[job], delta, _measures(task, job, delta)) for job, delta in deltas],
        reports,
        portable(error) if error else None,
    )


def _counts(job: Job) -> Counts:
    return Counts(job.cached_tokens, job.tokens_drafted, job.tokens_accepted)


def _measures(task: _Task, job: SampleJob, delta: Delta) -> Sequence[Measures]:
    """A delta lacks some of them, and another worker would need them to go on."""
    if not (measures := job.measures(delta.index)):
        return ()
    before = len(sent.tokens) if (sent := job.sent.get(delta.index)) else 0
    first = before + task.streamed[job, delta.index]
    task.streamed[job, delta.index] += len(delta.token_ids)
    return measures[first : first + len(delta.token_ids)]
