"""Calls that have begun: their parts in the workers, and what comes back from those."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import torch

from kvfork.client.jobs import KeptJob, SampleJob
from kvfork.client.workers.link import Life
from kvfork.client.workers.messages import Invocation, Progress, WorkerLostError
from kvfork.client.workers.packing import Packer, pack
from kvfork.client.workers.placement import Place, Placement
from kvfork.client.workers.trees import Trees
from kvfork.client.workers.worker import Worker
from kvfork.engine.call import Call
from kvfork.engine.callbacks import Callbacks
from kvfork.engine.job import Action, Defer, Job, Start
from kvfork.sampling.sample import Sent

MAX_DEATHS = 5  # Of workers that ran one job. By then it may well be what kills them.


@dataclass(eq=False, slots=True)
class _Part:
    job: Job
    place: Place
    sent: defaultdict[int, Sent] = field(default_factory=lambda: defaultdict(Sent))
    deaths: int = 0


@dataclass(eq=False)
class _Task:
    """The parts of one call in one worker, where they take turns with other calls as one."""

    number: int
    call: Call
    life: Life
    parts: dict[int, _Part]  # By position, until each ends.
    functions: list[Callable[..., Any]]


@dataclass
class _Running:
    parts: Counter[Job] = field(default_factory=Counter)  # That have not ended.
    tasks: set[_Task] = field(default_factory=set)
    callbacks: Callbacks | None = None


class Tasks:
    def __init__(
        self,
        placement: Placement,
        trees: Trees,
        callbacks: Callable[[Call], Callbacks],
        changed: Callable[[Call], None],
    ) -> None:
        """`changed` hears of each call that has something new for its listener."""
        self.calls: dict[Call, _Running] = {}
        self.orphans: dict[Call, list[_Part]] = {}  # Their workers have died.
        self._placement, self._trees = placement, trees
        self._new_callbacks, self._changed = callbacks, changed
        self._tasks: dict[int, _Task] = {}
        self._numbers = count()

    @property
    def interruptible(self) -> bool:
        return all(job.interruptible for one in self.calls.values() for job in one.parts)

    @property
    def deferring(self) -> bool:
        return any(one.callbacks and one.callbacks.busy for one in self.calls.values())

    def start(self, call: Call) -> None:
        running = self.calls[call] = _Running()
        parts = [_Part(job, place) for job in call.jobs for place in self._placement.place(job)]
        running.parts.update(part.job for part in parts)
        self._send(call, parts)

    def adopt_orphans(self) -> None:
        while self.orphans:
            orphans = self.orphans.pop(call := next(iter(self.orphans)))
            parts = [
                _Part(one.job, place, one.sent, one.deaths)
                for one in orphans
                for place in self._placement.place(one.job, one.place.members)
            ]
            self.calls[call].parts.update(part.job for part in parts)
            self.calls[call].parts.subtract(part.job for part in orphans)
            self._send(call, parts)

    def end(self, call: Call, error: BaseException | None) -> None:
        """Whatever is left of it is cancelled."""
        running = self.calls.pop(call)
        self.orphans.pop(call, None)
        for task in running.tasks:
            self._retire(task)
            task.life.send(partial(Worker.cancel, number=task.number))
        if running.callbacks:
            running.callbacks.stop()
        call.error = error
        self._changed(call)

    def abort(self, calls: Iterable[Call]) -> int:
        """Returns how many had samples."""
        numbers, count = defaultdict[Life, list[int]](list), 0
        for call in calls:
            if (running := self.calls.get(call)) and any(j.interruptible for j in running.parts):
                call.aborted, count = True, count + 1
                for task in running.tasks:
                    numbers[task.life].append(task.number)
        for life, some in numbers.items():
            life.send(partial(Worker.abort, numbers=some))
        return count

    def orphan(self, life: Life) -> None:
        for task in [task for task in self._tasks.values() if task.life is life]:
            if not (running := self.calls.get(task.call)):
                continue
            running.tasks.remove(task)
            self._retire(task)
            self.orphans.setdefault(task.call, []).extend(task.parts.values())
            for part in task.parts.values():
                part.deaths += 1
            if any(part.deaths >= MAX_DEATHS for part in task.parts.values()):
                self.end(task.call, WorkerLostError(f"{MAX_DEATHS} workers died as they ran this"))

    def progressed(self, message: Progress) -> None:
        if not (task := self._tasks.get(message.task)):
            return
        call, running = task.call, self.calls[task.call]
        for position, counts in message.answered:
            self._placement.router.started((part := task.parts[position]).place.route)
            if not part.job.answered:
                part.job.answered, part.job.cached_tokens = True, counts.cached_tokens
        for position, delta, measures in message.deltas:
            job: Any = (part := task.parts[position]).job
            part.sent[delta.index].add(delta, measures)
            call.deltas.append((job, delta))
            if delta.index in job.stopped and not delta.finish_reason:
                stop = partial(Worker.stop, number=task.number, position=position)
                task.life.send(partial(stop, index=delta.index))
        for position, counts, report in message.ended:
            job, place = (part := task.parts.pop(position)).job, part.place
            job.adopt(place.members, report)
            job.tokens_drafted += counts.tokens_drafted
            job.tokens_accepted += counts.tokens_accepted
            for grown in job.grown(place.members):
                self._trees.grow(grown)
            self._placement.finish(job, place, ended=True)
            running.parts[job] -= 1
            if not running.parts[job]:
                del running.parts[job]
                job.done = True
                call.ended.append(job)
        if message.error:
            self.end(call, message.error)
            return
        if not task.parts:
            running.tasks.remove(self._tasks.pop(task.number))
        self._note(call)

    def invoked(self, message: Invocation) -> None:
        """A call's functions run one at a time, as in one engine."""
        if not (task := self._tasks.get(message.task)):
            return

        @torch.no_grad()
        def run() -> bytes:
            return pack(task.functions[message.function](*message.arguments))

        def reply(value: bytes) -> list[Action]:
            returned = partial(Worker.returned, number=task.number, invocation=message.number)
            task.life.send(partial(returned, value=value))
            return []

        running = self.calls[task.call]
        callbacks = running.callbacks = running.callbacks or self._new_callbacks(task.call)
        callbacks.backlog.append((task.call.jobs[0], Defer(run, reply)))
        callbacks.dispatch()

    def _note(self, call: Call) -> None:
        if self.calls[call].parts:
            self._changed(call)
        else:
            call.done = True
            self.end(call, None)

    def _retire(self, task: _Task) -> None:
        del self._tasks[task.number]
        for part in task.parts.values():
            self._placement.finish(part.job, part.place)

    def _send(self, call: Call, parts: list[_Part]) -> None:
        by_life = defaultdict[Life, list[_Part]](list)
        for part in parts:
            by_life[part.place.life].append(part)
        tasks = [
            _Task(next(self._numbers), call, life, dict(enumerate(some)), [])
            for life, some in by_life.items()
        ]
        self._tasks.update((task.number, task) for task in tasks)
        self.calls[call].tasks.update(tasks)
        try:
            for task in tasks:
                self._submit(task)
                task.life.flush()  # So that it begins while the next is pickled.
        except Exception as error:
            self.end(call, error)
        if not parts:
            self._note(call)

    def _submit(self, task: _Task) -> None:
        wanted = (start for part in task.parts.values() for start in self._starts(part))
        found = {start: key for start in wanted if (key := self._trees.refer(start, task.life))}
        packer = Packer(list(found))
        jobs = [part.job.part(part.place.members, packer.lend) for part in task.parts.values()]
        for job, part in zip(jobs, task.parts.values(), strict=True):
            if isinstance(job, SampleJob):
                job.sent = dict(part.sent)
        data, task.functions = packer.bytes_of(jobs), packer.functions
        submit = partial(Worker.submit, number=task.number, jobs=data, starts=list(found.values()))
        task.life.send(partial(submit, slow=packer.has_grammars, aborted=task.call.aborted))

    def _starts(self, part: _Part) -> list[Start]:
        """Those that may be of branches."""
        job, starts = part.job, part.job.starts()
        if not isinstance(job, KeptJob):
            return starts if len(starts) == 1 else [starts[at] for at in part.place.members]
        [(tokens, parent)] = starts
        before = [self._trees.held(parent)] if parent and self._trees.home(parent) else []
        return [*before, Start(tokens, job.sequence)]
