"""One step on its way: from a schedule to a backend's arrays, and from its tokens to the jobs.

The loops here make no call for a row that only goes on decoding.
"""

from array import array
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kvfork.backends.batch import Batch, Reading, Step
from kvfork.backends.runner import Launched, Runner, SamplerOutput
from kvfork.engine.drafts.checking import Drafted, check_drafts
from kvfork.engine.drafts.drafter import Drafts
from kvfork.engine.events import Event, checked, fail, listed, settle
from kvfork.engine.job import Action, Job
from kvfork.engine.sequence import TokenSequence
from kvfork.engine.slots import Slots
from kvfork.sampling.sample import Sample
from kvfork.scheduler.schedule import Schedule
from kvfork.scheduler.sequence import Caller, Counted
from kvfork.scheduler.shared_runs import SharedRuns


class _LogitsRequest(NamedTuple):
    """What a job wants of a sequence that has no `sample`: some tokens, or else whole rows."""

    job: Job
    sequence: TokenSequence
    tokens: slice
    rows: list[tuple[Reading, int]]
    last: bool  # The sequence has no more to compute.


class InFlight:
    """A step that has been launched, and whose tokens nobody has had yet."""

    def __init__(self, schedule: Schedule, drafts: Drafts) -> None:
        self._chunks: list[tuple[TokenSequence, int, int]] = schedule.chunks  # type: ignore[assignment]
        self._schedule = schedule
        # Four items for each: its sequence, itself, the number of its token among the step's, and
        # that token's position. A tuple for each would set the garbage collector off at every step.
        self._samples: list[Any] = []
        self._drafted: list[Drafted] = []
        self.drafts = drafts
        self.accepted: Counted = []  # Of drafts, once it is collected.
        self.decoded = 0  # Its rows, if each of them gives logits.
        self._requests: list[_LogitsRequest] = []
        self._failures: list[tuple[Job, Exception]] = []
        # By chunk: the job that wants its experts, and the position of its sequence's last token.
        self._routed: dict[int, tuple[object, int | None]] = {}
        self._tokens = self._constrained = 0
        self._launched: Launched

    @property
    def calls(self) -> list[Caller]:
        """Those that still have a part in it."""
        return [one.request.caller for one, _, _ in self._chunks if one.request]

    @property
    def needs_sync(self) -> bool:
        """So many rows need their token first that a step without them is not worth running."""
        waiting = len(self._requests) + self._constrained
        return self.drafts.waited_for or 2 * waiting > self._tokens

    def launch(self, runner: Runner, runs: SharedRuns, slots: Slots, own_adapter: bool) -> None:
        self._start_samples(slots)
        tokens, chunks, wanted = list[int](), list[int](), list[int]()
        reads: dict[Reading, list[int]] = {}
        vocab, row, count, drafted = runner.model.vocab, 0, 0, 0
        for sequence, start, stop in self._chunks:
            sample, drafts = sequence.sample, sequence.drafts
            last = stop >= sequence.length
            if sample and sequence.in_flight:
                tokens += [vocab + sample.slot]
            elif last and stop - start - drafts == 1 and sequence.tail:
                tokens += sequence.tail[-1:]
            else:
                tokens += sequence.ids(start, stop - drafts)
            if drafts:
                tokens += (draft := self.drafts.tokens[sequence][:drafts])
                drafted += drafts
            if not sample:
                sequence.draft = draft if drafts else ()
                outputs = max(0, stop - max(start, sequence.first_output))
                if outputs:
                    wanted += self._ask(sequence, stop, outputs, row, count, slots, reads)
                    count = len(wanted) // 3
            elif not (outputs := last and sample.slot > 0):
                pass
            elif not drafts:
                self._samples += sequence, sample, count, stop
                wanted += sample.slot, row, stop
                count += 1
            else:
                self._drafted += [(sequence, sample, count, draft)]
                varies = sample.matcher or sample.resolved.penalised
                later = slots.after_each(sample, draft) if varies else [sample.slot] * drafts
                for at, slot in enumerate([sample.slot, *later]):
                    wanted += slot, row + at, start + 1 + at
                count += (outputs := 1 + drafts)
            sequence.in_flight += last
            chunks += start, stop - start, outputs
            row += outputs
        rows, segments = len(tokens), self._schedule.segments
        self._tokens, self.decoded = rows - drafted, rows if row == rows else 0
        adapters = [sequence.stamp.slot for sequence, _, _ in self._chunks]
        self._routed = {
            at: (one.request, one.length - 1 if stop >= one.length else None)
            for at, (one, _, stop) in enumerate(self._chunks)
            if one.routed
        }
        batch = Batch(
            np.frombuffer(array("i", tokens), np.int32),
            np.frombuffer(array("i", chunks), np.int32).reshape(-1, 3),
            runs,
            np.array(segments, np.int32) if segments else None,
            np.array(adapters, np.int32) if own_adapter or any(adapters) else None,
            bool(self._routed),
        )
        self._launched = runner.launch(Step(self._schedule.copies, batch, slots.end(wanted), reads))

    def add_placeholders(self) -> None:
        """Samples go on as if their tokens were known. One that turns out to end wastes a row."""
        for sequence, sample, _, position in self._each_sample():
            if sequence.sample is sample and position < sample.last_position and not sample.matcher:
                sequence.length = position + 1

    def collect(self, runner: Runner, slots: Slots) -> list[Event]:
        """Waits for the device and gives samples their tokens. Only events are left for later."""
        tokens, logprobs, tops, measures = sampled = runner.collect(self._launched)
        if self._routed:
            self._note_routes()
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
                if sample.measured:
                    sample.measures += [measures[at]]
                ends = position == sample.last_position or token in sample.stop_tokens
                if ends or sample.checks_every_token or logprob != logprob:
                    job: Job = sequence.request  # type: ignore[assignment]
                    events += [(job, partial(settle, job, sequence, sample))]
        if self._drafted:
            self.accepted, more = check_drafts(self._drafted, sampled, slots)
            events += more
        for request in self._requests:
            if request.sequence.request is request.job:
                events += [(request.job, partial(self._answer, request, sampled))]
        return events

    def _note_routes(self) -> None:
        """A token keeps the experts that it first chose, even if it is computed again."""
        routes, row = np.asarray(self._launched.routes), 0
        for at, (sequence, start, stop) in enumerate(self._chunks):
            job, last = self._routed.get(at, (None, None))
            if job and job is sequence.request:
                known = len(sequence.routes)  # From `last` on, those are of an earlier draft.
                first = known if last is None else min(known, last)
                if start <= first < stop:
                    sequence.routes[first:] = routes[
                        row + first - start : row + stop - start
                    ].tolist()
            row += stop - start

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
                if sequence.sample and stop >= sequence.length:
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
        rows = [(reading, at) for at in range(row, row + outputs)] if reading else []
        if reading:
            reads.setdefault(reading, []).extend(range(row, row + outputs))
        else:
            try:
                metadata = job.metadata(sequence, outputs)
            except Exception as error:
                self._failures.append((job, error))
                return []
            records = slots.transient(metadata, job.sampled(sequence), sequence.draft)
            for slot, one in zip(records, metadata, strict=True):
                wanted += slot, row + one.row, stop - outputs + one.row + 1
        tokens, last = slice(count, count + len(wanted) // 3), stop >= sequence.length
        self._requests.append(_LogitsRequest(job, sequence, tokens, rows, last))
        return wanted

    def _answer(self, request: _LogitsRequest, sampled: SamplerOutput) -> list[Action]:
        job, sequence, tokens, rows, last = request
        sequence.in_flight -= last
        if rows:
            return job.accept_rows(sequence, [self._launched.rows[row] for row in rows])
        # What follows a wrong draft does not count, and samples check the tokens that they keep.
        return job.accept(sequence, (listed if sequence.draft else checked)(sampled, tokens))
