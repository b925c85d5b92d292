"""Submit, cancel and step. Everything here runs on the engine's thread."""

import logging
import math
from array import array
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvfork.backends.batch import Batch
from kvfork.backends.devices import finish_queued
from kvfork.backends.runner import Runner
from kvfork.backends.tables import flatten, slots_of
from kvfork.core.scheduler import Scheduler
from kvfork.core.sequence import Request
from kvfork.core.step import Step
from kvfork.engine.call import Call, Listener
from kvfork.engine.job import (
    Action,
    Borrow,
    Count,
    Emit,
    Follow,
    Fork,
    Job,
    Merged,
    Pause,
    Release,
    Return,
    Run,
)
from kvfork.engine.sequence import TokenSequence
from kvfork.sampling.draw import Draw, Pick
from kvfork.text.tokens import Tokens
from kvfork.weights.fingerprint import Fingerprint
from kvfork.weights.update import WeightUpdate

CLOSED = "this LLM is closed"


@dataclass(eq=False, slots=True)
class _Task:
    """A job in progress."""

    job: Job
    call: Call
    request: Request
    begun: bool = False


class _Claim(NamedTuple):
    """What a sequence wants of a step: some of its draws, or else a row as it is."""

    task: _Task
    sequence: TokenSequence
    draws: slice
    row: int


class Engine:
    def __init__(self, runner: Runner, scheduler: Scheduler, fingerprint: Fingerprint) -> None:
        self.fingerprint = fingerprint  # Of its weights.
        self.scheduler = scheduler
        self.calls: dict[Call, dict[_Task, None]] = {}
        self.tokens_merged = 0
        self._runner: Runner | None = runner
        self._held = deque[Call]()  # One that runs alone, and those that came after it.
        self._concluding = deque[Call]()
        self._tasks: dict[Request | None, _Task] = {}
        self._live: dict[TokenSequence, None] = {}
        self._news: dict[Call, None] = {}
        self._half_loaded: set[object] = set()  # What an update that was cut short was to write.

    @property
    def closed(self) -> bool:
        return self._runner is None

    @property
    def runner(self) -> Runner:
        if self._runner is None:
            raise ValueError(CLOSED)
        return self._runner

    @property
    def wanted(self) -> bool:
        """Somebody is waiting for a step. Held calls wait even for streams that nobody reads."""
        return bool(self._held or self._concluding) or any(call.hungry for call in self.calls)

    def submit(self, call: Call) -> None:
        if (call.alone or self._held) and not self.closed:
            self._held.append(call)
        else:
            self._start(call)

    def cancel(self, call: Call, error: BaseException | None = None) -> None:
        """Undo a call, ended or not: what it made is released, what it borrowed is as before."""
        if call in self.calls:
            for task in self.calls.pop(call):
                self._close(task)
            call.error = error
            self._news[call] = None
        for queue in (self._held, self._concluding):
            if call in queue:
                queue.remove(call)
                call.error, self._news[call] = error, None
        for sequence, tokens in call.loans.items():
            self.rebase(sequence, tokens)

    def step(self) -> None:
        """Run the model once, and then whatever has waited for the calls that ended."""
        if self.calls:
            self._run_model()
        while self._concluding or (self._held and not (self._held[0].alone and self.calls)):
            if self._concluding:
                self._conclude(self._concluding.popleft())
            else:
                self._start(self._held.popleft())

    def _start(self, call: Call) -> None:
        self.calls[call] = {}
        try:
            self.runner  # noqa: B018 (a closed engine raises)
            for job in call.jobs:
                task = _Task(job, call, self.scheduler.open(call.caller, job.width))
                self._tasks[task.request], self.calls[call][task] = task, None
                self._apply(task, [] if job.done else job.start())
            if not call.jobs:
                self._end(call)
        except Exception as error:
            self.cancel(call, error)

    def _end(self, call: Call) -> None:
        """All its jobs are done."""
        del self.calls[call]
        if call.conclude:
            self._concluding.append(call)
        else:
            call.done, self._news[call] = True, None

    def _conclude(self, call: Call) -> None:
        assert call.conclude
        try:
            call.conclude(self)
            call.done = True
        except BaseException as error:
            call.error = error
        self._news[call] = None

    def _run_model(self) -> None:
        """If the step fails, so do the calls that had a part in it."""
        suspects: Iterable[Call] = ()
        try:
            if self._half_loaded:
                raise ValueError("load_weights was cut short, so the weights are mixed: repeat it")
            step = self.scheduler.schedule()
            suspects = (self._tasks[sequence.request].call for sequence, _, _ in step.chunks)
            assert step.chunks, "the scheduler has work, and runs none"
            batch, draws, claims = self._describe(step)
            picks = self.runner.run(step.copies, batch, draws)
            suspects = ()
            self.scheduler.commit(step)
            self._deliver(claims, picks)
        except BaseException as error:
            self.recover(error, suspects)

    def recover(self, error: BaseException, suspects: Iterable[Call] = ()) -> None:
        """Blocks may be sealed and not written, so all cache goes. With no suspect, all fail."""
        failed = dict.fromkeys(suspects) or list(self.calls)
        self.drop_cache()
        for call in failed:
            self.cancel(call, error)

    def announce(self) -> None:
        """Tell the listeners of the calls that have news."""
        news, self._news = self._news, {}
        heard = defaultdict[Listener | None, list[Call]](list)
        for call in news:
            heard[call.listener].append(call)
        for listener, calls in heard.items():
            try:
                assert listener
                listener(calls)
            except RuntimeError as error:  # Their event loop is closed.
                logging.getLogger("kvfork").debug("nobody waits for a call: %s", error)
                for call in calls:
                    self.cancel(call)

    def running(self, call: Call) -> bool:
        return any(task.request.running for task in self.calls[call])

    def fork(
        self,
        parent: TokenSequence,
        children: Sequence[TokenSequence],
        request: Request | None = None,
    ) -> None:
        """The children have one `base`. An idle parent that lacks those tokens gets them first."""
        if not children:
            return
        base = children[0].base
        self._live.update(dict.fromkeys(children))
        if not parent.request and parent.base.common(base) < base.length:
            self.rebase(parent, base)
        if not parent.released:
            self._live[parent] = None
            shared = parent.base.common(base)
            if request or parent.computed < shared:  # An idle child may yet get more tokens.
                shared = min(shared, children[0].reusable)
            self.scheduler.fork(parent, list(children), shared, request)
        elif request:
            for child in children:
                self.scheduler.add(child, request)

    def enrol(self, sequences: list[TokenSequence]) -> None:
        """Know of new idle sequences that are no forks."""
        self._live.update(dict.fromkeys(sequences))

    def relate(self, sequences: list[TokenSequence]) -> None:
        """Have new ones with no cache fork from others, so that each shared token runs once."""
        by_run: dict[int, TokenSequence] = {}
        for sequence in sorted(sequences, key=lambda one: (not one.computed, -one.length)):
            run: Tokens | None = sequence.base
            while run and by_run.setdefault(id(run.own()[0]), sequence) is sequence:
                run = run.parent
            if run and not sequence.computed:
                relative = by_run[id(run.own()[0])]
                shared = min(relative.base.common(sequence.base), sequence.reusable)
                self.scheduler.fork(relative, [sequence], shared)

    def rebase(self, sequence: TokenSequence, tokens: Tokens) -> None:
        """Give an idle sequence other tokens. It keeps the cache of those in common."""
        if not (sequence.released or sequence.request):
            common = sequence.base.common(tokens)
            self._live[sequence] = None
            self.scheduler.rewind(sequence, min(common, tokens.length - 1))
            sequence.rebase(tokens)

    def free(self, sequence: TokenSequence) -> None:
        """Release a branch's sequence, and end the job that has borrowed it."""
        if task := self._tasks.get(sequence.request):
            self._apply(task, task.job.abort(sequence))
        self._release(sequence)

    def drop_cache(self) -> None:
        self.scheduler.drop_cache(list(self._live))

    def load_weights(self, update: WeightUpdate) -> None:
        model = self.runner.model
        self.drop_cache()
        self._half_loaded.update(places := update.places())
        model.load(self.fingerprint.taking(update.pieces()))
        finish_queued(self.runner.backend.device)
        self._half_loaded.difference_update(places)

    def release_cache(self) -> None:
        backend = self.runner.backend
        self.drop_cache()
        backend.release()

    def close(self) -> None:
        backend, self._runner = self._runner and self._runner.backend, None
        self.recover(ValueError(CLOSED), [*self.calls, *self._held, *self._concluding])
        if backend:  # After the weights are gone, since a GPU's allocator keeps what is freed.
            backend.release()

    def _describe(self, step: Step) -> tuple[Batch, list[Draw], list[_Claim]]:
        tokens, fields = array("i"), array("i")
        draws: list[Draw] = []
        claims, row = [], 0
        sequence: TokenSequence
        for sequence, start, stop in step.chunks:  # type: ignore[assignment]
            outputs = max(0, stop - max(start, sequence.reusable))
            tokens += sequence.ids(start, stop)
            last = sequence.last_block or 0
            fields.extend((start, stop - start, outputs, last, sequence.num_blocks))
            if outputs:
                task, first = self._tasks[sequence.request], len(draws)
                if not task.job.reads:
                    draws += task.job.draws(sequence, range(row, row + outputs))
                claims.append(_Claim(task, sequence, slice(first, len(draws)), row))
                row += outputs
        table = np.asarray(fields, np.int32).reshape(-1, 5)
        tables = flatten(self.scheduler.pool.parents, *table[:, 3:].T.copy())
        slots = {kind: slots_of(lane, tables) for kind, lane in step.lanes.items()}
        segments = np.asarray(step.segments, np.int32) if step.segments else None
        batch = Batch(np.asarray(tokens, np.int32), table[:, :3].copy(), tables, slots, segments)
        return batch, draws, claims

    def _deliver(self, claims: list[_Claim], picks: list[Pick]) -> None:
        rows = self._read([claim for claim in claims if claim.task.job.reads])
        for task, sequence, draws, number in claims:
            job = task.job
            if not sequence.request:  # Its job has just ended, or its call has failed.
                continue
            try:
                if any(math.isnan(logprob) for _, logprob, _ in picks[draws]):
                    raise FloatingPointError(
                        "the model's logits are not finite: its weights are damaged, or overflow"
                    )
                if job.reads:
                    actions = job.accept_row(sequence, rows[number])
                else:
                    actions = job.accept(sequence, picks[draws])
            except Exception as error:
                self.cancel(task.call, error)
                continue
            if not task.begun:
                task.begun, self._news[task.call] = True, None
            if actions or job.done:
                self._apply(task, actions)

    def _read(self, claims: list[_Claim]) -> dict[int, Tensor]:
        found: dict[int, Tensor] = {}
        for reading in dict.fromkeys(claim.task.job.reads for claim in claims):
            rows = [claim.row for claim in claims if claim.task.job.reads == reading]
            read = self.runner.logits if reading == "logits" else self.runner.hidden
            found.update(zip(rows, read(rows), strict=True))
            finish_queued(self.runner.backend.device)
        return found

    def _apply(self, task: _Task, actions: list[Action]) -> None:
        scheduler, call = self.scheduler, task.call
        for action in actions:
            match action:
                case Emit(delta):
                    call.hungry = not call.paced
                    call.deltas.append((task.job, delta))
                    self._news[call] = None
                case Run(sequence):
                    self._live[sequence] = None
                    scheduler.add(sequence, task.request)
                case Borrow(sequence, _) if sequence.released:
                    task.job.abort(sequence)
                case Borrow(sequence, tokens):
                    call.loans[sequence], sequence.rewinds = tokens, True
                    self.rebase(sequence, tokens)
                    scheduler.add(sequence, task.request)
                case Follow(leader, sequence, before, tokens, run):
                    call.loans[sequence], sequence.rewinds = before, True
                    self._live[sequence] = None
                    scheduler.rewind(sequence, 0)
                    sequence.rebase(tokens)
                    request = task.request if run else None
                    scheduler.fork(leader, [sequence], tokens.length - 1, request)
                case Return(sequence):
                    scheduler.remove(sequence)
                case Merged(count):
                    self.tokens_merged += count
                case Fork(parent, children):
                    self.fork(parent, children, task.request)
                case Pause(sequence):
                    scheduler.pause(sequence)
                case Release(sequence):
                    self._release(sequence)
                case Count(sequence, footprint):
                    footprint.take(scheduler.cache, sequence)
        if task.job.done:
            self._close(task)
            call.ended += 1
            self._news[call] = None
            if call.ended == len(call.jobs):
                self._end(call)

    def _close(self, task: _Task) -> None:
        if self._tasks.pop(task.request, None):
            owned = [one for one in task.request.sequences if one not in task.call.loans]
            self.scheduler.close(task.request)
            for sequence in owned:
                self._release(sequence)  # type: ignore[arg-type]

    def _release(self, sequence: TokenSequence) -> None:
        sequence.released = True
        self.scheduler.release(sequence)
        self._live.pop(sequence, None)
