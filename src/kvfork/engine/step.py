"""One step on its way: from a schedule to a backend's arrays, and from its tokens to the jobs.

The loops here make no call for a row that only goes on decoding.
"""

import math
from array import array
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kvfork.backends.batch import Batch, Reading, Step
from kvfork.backends.runner import Launched, Runner, SamplerOutput
from kvfork.engine.job import Action, Job
from kvfork.engine.sequence import TokenSequence
from kvfork.engine.slots import Slots
from kvfork.sampling.metadata import SampledToken
from kvfork.sampling.sample import Sample
from kvfork.scheduler.schedule import Schedule
from kvfork.scheduler.sequence import Caller
from kvfork.scheduler.shared_runs import SharedRuns

Event = tuple[Job, Callable[[], list[Action]]]  # The function calls the job, and may raise.


class _LogitsRequest(NamedTuple):
    """What a job wants of a sequence that has no `sample`: some tokens, or else a whole row."""

    job: Job
    sequence: TokenSequence
    tokens: slice
    row: tuple[Reading, int] | None
    last: bool  # The sequence has no more to compute.


class InFlight:
    """A step that has been launched, and whose tokens nobody has had yet."""

    def __init__(self, schedule: Schedule) -> None:
        self._chunks: list[tuple[TokenSequence, int, int]] = schedule.chunks  # type: ignore[assignment]
        self._schedule = schedule
        # Four items for each: its sequence, itself, the number of its token among the step's, and
        # that token's position. A tuple for each would set the garbage collector off at every step.
        self._samples: list[Any] = []
        self._requests: list[_LogitsRequest] = []
        self._failures: list[tuple[Job, Exception]] = []
        self._tokens = self._constrained = 0
        self._launched: Launched

    @property
    def calls(self) -> list[Caller]:
        """Those that still have a part in it."""
        return [one.request.caller for one, _, _ in self._chunks if one.request]

    @property
    def needs_sync(self) -> bool:
        """So many rows need their token first that a step without them is not worth running."""
        return 2 * (len(self._requests) + self._constrained) > self._tokens

    def launch(self, runner: Runner, runs: SharedRuns, slots: Slots) -> None:
        self._start_samples(slots)
        tokens, chunks, wanted = list[int](), list[int](), list[int]()
        reads: dict[Reading, list[int]] = {}
        vocab, row, count = runner.model.vocab, 0, 0
        for sequence, start, stop in self._chunks:
            sample, last = sequence.sample, stop == sequence.length
            if sample and sequence.in_flight:
                tokens += [vocab + sample.slot]
            elif last and stop - start == 1 and sequence.tail:
                tokens += sequence.tail[-1:]
            else:
                tokens += sequence.ids(start, stop)
            if not sample:
                outputs = max(0, stop - max(start, sequence.reusable))
                if outputs:
                    wanted += self._ask(sequence, stop, outputs, row, count, slots, reads)
                    count = len(wanted) // 3
            elif outputs := last and sample.slot > 0:
                self._samples += sequence, sample, count, stop
                wanted += sample.slot, row, stop
                count += 1
            sequence.in_flight += last
            chunks += start, stop - start, outputs
            row += outputs
        self._tokens, segments = len(tokens), self._schedule.segments
        batch = Batch(
            np.frombuffer(array("i", tokens), np.int32),
            np.frombuffer(array("i", chunks), np.int32).reshape(-1, 3),
            runs,
            np.array(segments, np.int32) if segments else None,
        )
        self._launched = runner.launch(Step(self._schedule.copies, batch, slots.end(wanted), reads))

    def add_placeholders(self) -> None:
        """Samples go on as if their tokens were known. One that turns out to end wastes a row."""
        for sequence, sample, _, position in self._each_sample():
            if sequence.sample is sample and position < sample.last_position and not sample.matcher:
                sequence.length = position + 1

    def collect(self, runner: Runner) -> list[Event]:
        """Waits for the device and gives samples their tokens. Only events are left for later."""
        tokens, logprobs, tops = sampled = runner.collect(self._launched)
        events: list[Event] = [(job, partial(fail, error)) for job, error in self._failures]
        for sequence, sample, at, position in self._each_sample():
            if sequence.sample is sample:  # Or else it has ended or been cancelled meanwhile.
                token, logprob = tokens[at], logprobs[at]
                sequence.tail += [token]
                sequence.length, sequence.in_flight = position + 1, sequence.in_flight - 1
                sample.tokens += [token]
                sample.logprobs += [logprob]
                if sample.lists_top:
                    sample.top_logprobs += [tops[at]]
                ends = position == sample.last_position or token in sample.stop_tokens
                if ends or sample.checks_every_token or logprob != logprob:
                    job: Job = sequence.request  # type: ignore[assignment]
                    events += [(job, partial(_settle, job, sequence, sample))]
        for request in self._requests:
            if request.sequence.request is request.job:
                events += [(request.job, partial(self._answer, request, sampled))]
        return events

    def _each_sample(self) -> Iterator[tuple[TokenSequence, Sample, int, int]]:
        items = iter(self._samples)
        return zip(items, items, items, items, strict=True)

    def _start_samples(self, slots: Slots) -> None:
        """Those that have no slot get one, and those under a grammar their next mask."""
        running = [one.sample for one, _, _ in self._chunks]
        slots.begin(running)
        for at in [at for at, one in enumerate(running) if one and (one.matcher or not one.slot)]:
            sequence, _, stop = self._chunks[at]
            try:
                if sequence.sample and stop == sequence.length:
                    slots.start(sequence.sample)
                    self._constrained += bool(sequence.sample.matcher)
            except Exception as error:  # It fails that call alone.
                self._failures.append((sequence.request, error))  # type: ignore[arg-type]

    def _ask(
        self,
        sequence: TokenSequence,
        stop: int,
        outputs: int,
        row: int,
        count: int,
        slots: Slots,
        reads: dict[Reading, list[int]],
    ) -> list[int]:
        job: Job = sequence.request  # type: ignore[assignment]
        wanted, reading = list[int](), job.reads(sequence)
        if reading:
            reads.setdefault(reading, []).append(row)
        else:
            try:
                metadata = job.metadata(sequence, outputs)
            except Exception as error:
                self._failures.append((job, error))
                return []
            for slot, one in zip(
                slots.transient(metadata, job.sampled(sequence)), metadata, strict=True
            ):
                wanted += slot, row + one.row, stop - outputs + one.row + 1
        tokens, last = slice(count, count + len(wanted) // 3), stop == sequence.length
        self._requests.append(
            _LogitsRequest(job, sequence, tokens, reading and (reading, row), last)
        )
        return wanted

    def _answer(self, request: _LogitsRequest, sampled: SamplerOutput) -> list[Action]:
        job, sequence, tokens, row, last = request
        sequence.in_flight -= last
        if row:
            return job.accept_row(sequence, self._launched.rows[row])
        return job.accept(sequence, checked(sampled, tokens))


def checked(sampled: SamplerOutput, some: slice) -> list[SampledToken]:
    _check_finite(logprobs := sampled.logprobs[some])
    return list(zip(sampled.tokens[some], logprobs, sampled.tops[some], strict=True))


def _settle(job: Job, sequence: TokenSequence, sample: Sample) -> list[Action]:
    _check_finite(sample.logprobs[-1:])
    sample.settle()
    return job.advance(sequence)


def _check_finite(logprobs: list[float]) -> None:
    if any(map(math.isnan, logprobs)):
        raise FloatingPointError(
            "the model's logits are not finite: its weights are damaged, or overflow"
        )


def fail(error: BaseException) -> list[Action]:
    """An event that fails its job's call."""
    if isinstance(error, Exception):
        raise error
    # Such as SystemExit, which would end an event loop that other calls share.
    raise RuntimeError(f"a function that was given to the call raised {error!r}") from error
