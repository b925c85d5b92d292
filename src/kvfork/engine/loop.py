"""Schedule, run, record."""

import math
import threading
from array import array
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from kvfork.backends.batch import Batch
from kvfork.backends.runner import Runner
from kvfork.core.closed_form import blocks_for
from kvfork.core.scheduler import Scheduler
from kvfork.core.sequence import Sequence
from kvfork.core.step import Step
from kvfork.sampling.draw import Draw, Pick
from kvfork.weights.update import WeightUpdate


class TokenSequence(Sequence):
    __slots__ = ("job", "owner", "score_from", "tokens")

    def __init__(self, tokens: Iterable[int], owner: "Job | None") -> None:
        self.tokens = array("i", tokens)
        super().__init__(len(self.tokens))
        self.owner = owner  # None for a branch, which outlives its jobs.
        self.job: Job | None = None  # Who gets its logits.
        self.score_from: int | None = None  # The first position that needs logits, if not the last.

    @property
    def reusable(self) -> int:
        return self.length - 1 if self.score_from is None else self.score_from

    def content(self, start: int, stop: int) -> bytes:
        return self.tokens[start:stop].tobytes()

    def extend(self, tokens: Iterable[int]) -> None:
        self.tokens.extend(tokens)
        self.length = len(self.tokens)


class Job:
    """Something that wants logits of its sequences. The engine calls it while it has the turn."""

    def __init__(self, engine: "Engine") -> None:
        self.engine = engine
        self.done = False
        self.error: Exception | None = None
        self.owned: dict[TokenSequence, None] = {}

    def start(self) -> None:
        """Queue the first sequences."""
        raise NotImplementedError

    def draws(self, sequence: TokenSequence, rows: range) -> list[Draw]:
        """What to draw from the logits of `sequence`, from `reusable` on, which are in `rows`."""
        raise NotImplementedError

    def accept(self, sequence: TokenSequence, picks: list[Pick]) -> None:
        raise NotImplementedError

    def cancel(self) -> None:
        """Let go of all sequences. It may be called in any state, and more than once."""
        for sequence in list(self.owned):
            self.engine.release(sequence)


class Engine:
    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._runner: Runner | None = runner
        self._live: dict[TokenSequence, None] = {}
        self._lock = threading.RLock()
        self._deferred: deque[Callable[[], None]] = deque()
        self._in_turn = False
        self._half_loaded: set[str] = set()  # The tensors of an update that was cut short.

    @property
    def runner(self) -> Runner:
        if self._runner is None:
            raise ValueError("this LLM is closed")
        return self._runner

    @contextmanager
    def turn(self) -> Iterator[None]:
        """The right to touch the scheduler.

        An exception, Ctrl-C included, can leave it anywhere, so the cache is then dropped whole.
        Arguments are therefore checked before taking the turn.
        """
        with self._lock:
            if self._in_turn:
                yield
                return
            try:
                self._in_turn = True
                while self._deferred:
                    self._deferred[0]()
                    self._deferred.popleft()
                yield
            except BaseException:
                self.drop_cache()
                raise
            finally:
                self._in_turn = False

    def defer(self, action: Callable[[], None]) -> None:
        """Run `action` at the next turn: the garbage collector may call in the middle of one."""
        self._deferred.append(action)

    def create(self, tokens: Iterable[int], owner: Job | None = None) -> TokenSequence:
        sequence = TokenSequence(tokens, owner)
        if owner:
            owner.owned[sequence] = None
        self._live[sequence] = None
        return sequence

    def fork(
        self, parent: TokenSequence, count: int, owner: Job | None = None
    ) -> list[TokenSequence]:
        children = [self.create(parent.tokens, owner) for _ in range(count)]
        if children:
            self.scheduler.fork(parent, list(children))
        return children

    def submit(self, sequence: TokenSequence, job: Job) -> None:
        sequence.job = job
        self.scheduler.add(sequence)

    def pause(self, sequence: TokenSequence) -> None:
        sequence.job = None
        if sequence in self._live:
            self.scheduler.pause(sequence)

    def rewind(self, sequence: TokenSequence, length: int) -> None:
        del sequence.tokens[length:]
        sequence.length = length
        self.scheduler.rewind(sequence, max(0, length - 1))

    def release(self, sequence: TokenSequence) -> None:
        sequence.job = None
        self.scheduler.release(sequence)
        self._live.pop(sequence, None)
        if sequence.owner:
            sequence.owner.owned.pop(sequence, None)

    def drop_cache(self) -> None:
        self.scheduler.drop_cache(list(self._live))

    def load_weights(self, update: WeightUpdate) -> None:
        model = self.runner.model
        with self.turn():
            self.drop_cache()
            self._half_loaded.update(update.sources)
            model.load((name, update.tensors[source]) for name, source in update.sources.items())
            self._half_loaded.difference_update(update.sources)

    def release_cache(self) -> None:
        backend = self.runner.backend
        with self.turn():
            self.drop_cache()
            backend.release()

    def close(self) -> None:
        with self.turn():
            backend, self._runner = self._runner and self._runner.backend, None
            self.drop_cache()
            if backend:  # After the weights are gone, since a GPU's allocator keeps what is freed.
                backend.release()

    def drive(self, jobs: list[Job]) -> Generator[None, None, None]:
        """Step until `jobs` are done, yielding after each step. Leaving early cancels them all."""
        try:
            with self.turn():
                for job in jobs:
                    job.start()
            left = deque(jobs)
            while left:
                if left[0].error:
                    raise left[0].error
                if left[0].done:
                    left.popleft()
                else:
                    self.step()
                    yield
        except BaseException:
            for job in jobs:
                self.defer(job.cancel)
            with self.turn():  # Runs them now, unless this interrupts a turn.
                pass
            raise

    def step(self) -> None:
        with self.turn():
            if self._half_loaded:
                raise ValueError("load_weights was cut short, so the weights are mixed: repeat it")
            runner, step = self.runner, self.scheduler.schedule()
            if not step.chunks:  # Another thread's step finished the work.
                return
            batch, draws, owners = self._describe(step)
            picks = runner.run(step.copies, batch, draws)
            self.scheduler.commit(step)
            for sequence, first, end in owners:
                if job := sequence.job:
                    self._deliver(job, sequence, picks[first:end])

    def _describe(
        self, step: Step
    ) -> tuple[Batch, list[Draw], list[tuple[TokenSequence, int, int]]]:
        tokens, tables, chunks, size = array("i"), array("i"), [], self.scheduler.block_size
        draws: list[Draw] = []
        owners, row = [], 0
        for sequence, start, stop in step.chunks:
            assert isinstance(sequence, TokenSequence)
            assert sequence.job
            outputs = max(0, stop - max(start, sequence.reusable))
            tokens += sequence.tokens[start:stop]
            tables += sequence.blocks[: blocks_for(stop, size)]
            chunks.append((start, stop - start, outputs))
            if outputs:
                first = len(draws)
                draws += sequence.job.draws(sequence, range(row, row + outputs))
                owners.append((sequence, first, len(draws)))
                row += outputs
        batch = Batch(*(np.asarray(part, np.int32) for part in (tokens, chunks, tables)))
        return batch, draws, owners

    def _deliver(self, job: Job, sequence: TokenSequence, picks: list[Pick]) -> None:
        try:
            if any(math.isnan(logprob) for _, logprob, _ in picks):
                raise FloatingPointError(
                    "the model's logits are not finite: its weights are damaged, or overflow"
                )
            job.accept(sequence, picks)
        except FloatingPointError as error:
            job.error = error
            job.cancel()
        except BaseException:  # The job may be another caller's, and is now half updated.
            job.error = RuntimeError("the step was interrupted")
            self.defer(job.cancel)
            raise
