"""What the jobs that sample have in common: merging, and users' logits processors."""

from collections.abc import Iterable, Sequence
from functools import partial

from torch import Tensor

from kvfork.backends.batch import Reading
from kvfork.engine.job import Accept, Action, Defer, Emit, Fail, Job, Merged, SampleFrom
from kvfork.engine.sequence import TokenSequence
from kvfork.sampling.metadata import SampledToken, SamplingMetadata
from kvfork.sampling.processors import process
from kvfork.sampling.sample import Sample


class ContinuationJob(Job):
    """A sequence runs for all the samples that have its tokens, and forks where they differ."""

    interruptible = True

    def __init__(self, width: int, *, merge: bool) -> None:
        super().__init__(width)
        self._merge = merge  # Or else samples part ways after their first token.
        self._samples_on: dict[TokenSequence, list[Sample]] = {}

    @property
    def has_drawn(self) -> bool:
        """It hears nothing of the tokens of a sample that only goes on."""
        return self.answered or any(sample.tokens for sample in self._all_samples())

    def note_version(self, version: int) -> None:
        self.version = version
        for sample in self._all_samples():
            sample.note_version(version)

    def interrupt(self) -> list[Action]:
        actions = list[Action]()
        for sequence in list(self._samples_on):
            samples = self._routed(sequence)
            del self._samples_on[sequence]
            for sample in samples:
                sample.abort()
            actions += [Emit(one.delta()) for one in samples if one.group.streamed]
            actions += self._assign_sequences(sequence, samples, [])
        return actions + self._after_event()

    def advance(self, sequence: TokenSequence) -> list[Action]:
        [sample] = self._samples_on[sequence]
        sample.routes = sequence.routes
        actions: list[Action] = [Emit(sample.delta())] if sample.group.streamed else []
        if sample.finish_reason:
            del self._samples_on[sequence]
            actions += self._end(sequence, sample)
            actions += self._after_event()
        return actions

    def reads(self, sequence: TokenSequence) -> Reading | None:
        processors = (one.resolved.params.logits_processors for one in self._samples_on[sequence])
        return "logits" if any(processors) else None

    def metadata(self, sequence: TokenSequence, rows: int) -> list[SamplingMetadata]:
        samples = self._samples_on[sequence]
        return [sample.metadata(row) for row in range(rows) for sample in samples]

    def sampled(self, sequence: TokenSequence) -> list[int]:
        return self._samples_on[sequence][0].tokens

    def accept_rows(self, sequence: TokenSequence, rows: list[Tensor]) -> list[Action]:
        """A row is processed only once the draft before it has been drawn."""
        samples, tokens = self._routed(sequence), list[SampledToken]()
        sequence.in_flight += 1  # Until the processors have run, and the token is sampled.

        def process_row(kept: int) -> list[Action]:
            return [
                Defer(partial(process, one, rows[kept]), partial(sample_from, one, kept))
                for one in samples
            ]

        def sample_from(sample: Sample, kept: int, processed: Tensor) -> list[Action]:
            if sequence.request is not self:  # Its branch has been freed.
                return []
            position, then = sequence.length + kept, partial(note, kept)
            return [
                SampleFrom(sample.metadata(), position, sample.tokens, rows[kept], processed, then)
            ]

        def note(kept: int, token: SampledToken) -> list[Action]:
            tokens.append(token)
            if len(tokens) < len(samples):
                return []
            actions = _give(samples, tokens)
            tokens.clear()
            if _drew(samples, sequence.draft[kept:]):
                return actions + process_row(kept + 1)
            sequence.in_flight -= 1
            return actions + self._go_on(sequence, kept)

        return process_row(0)

    def accept(self, sequence: TokenSequence, tokens: list[SampledToken]) -> list[Action]:
        samples, kept = self._routed(sequence), 0
        actions = _give(samples, tokens[: (count := len(samples))])
        while sequence.draft and _drew(samples, sequence.draft[kept:]):
            kept += 1
            try:
                actions += _give(samples, tokens[kept * count : (kept + 1) * count])
            except Exception as error:
                return [*actions, Fail(error)]
        return actions + self._go_on(sequence, kept)

    def _routed(self, sequence: TokenSequence) -> list[Sample]:
        """Its samples, any of which may be about to end."""
        for sample in self._samples_on[sequence] if sequence.routed else ():
            sample.routes = sequence.routes
        return self._samples_on[sequence]

    def _go_on(self, sequence: TokenSequence, kept: int) -> list[Action]:
        """Its samples have all drawn `kept` tokens of its draft, and then one more each."""
        samples, actions = self._samples_on.pop(sequence), list[Action]()
        if sequence.draft:
            for token in sequence.draft[:kept]:
                sequence.push(token)
            sequence.draft = ()
            actions += Accept(sequence, kept), Merged(kept * self._spared(samples))
        return actions + self._split(sequence, samples) + self._after_event()

    def _split(self, sequence: TokenSequence, samples: list[Sample]) -> list[Action]:
        """They have each sampled a token after the sequence's."""
        return [
            Merged(self._spared(samples)),
            *self._assign_sequences(sequence, *self._grouped(samples)),
        ]

    def _spared(self, samples: list[Sample]) -> int:
        """The rows that they would take apart, but for the one that they share."""
        return len(samples) - 1

    def _grouped(self, samples: list[Sample]) -> tuple[list[Sample], list[list[Sample]]]:
        """Those that need no sequence, and a group for each sequence."""
        if not self._merge:
            return [], [[sample] for sample in samples]
        groups: dict[int, list[Sample]] = {}
        for sample in samples:
            if not sample.finish_reason:
                groups.setdefault(sample.tokens[-1], []).append(sample)
        return [sample for sample in samples if sample.finish_reason], list(groups.values())

    def _assign(self, sequence: TokenSequence, samples: list[Sample]) -> None:
        if sequence.proposer and sequence.samples[0] is not samples[0]:
            sequence.proposer = None
        self._samples_on[sequence] = sequence.samples = samples
        alone = len(samples) == 1 and not samples[0].resolved.params.logits_processors
        sequence.sample = samples[0] if alone else None

    def _after_event(self) -> list[Action]:
        self.done = not self._samples_on
        return []

    def _all_samples(self) -> Iterable[Sample]:
        raise NotImplementedError

    def _assign_sequences(
        self, sequence: TokenSequence, ended: list[Sample], groups: list[list[Sample]]
    ) -> list[Action]:
        """Assign each group a sequence that has its last token after this one's tokens."""
        raise NotImplementedError

    def _end(self, sequence: TokenSequence, sample: Sample) -> list[Action]:
        """The sequence has the sample's last token, and runs for no other."""
        raise NotImplementedError


def _give(samples: list[Sample], tokens: list[SampledToken]) -> list[Action]:
    for sample, token in zip(samples, tokens, strict=True):
        sample.accept(token)
    return [Emit(one.delta()) for one in samples if one.group.streamed]


def _drew(samples: list[Sample], draft: Sequence[int]) -> bool:
    """They have all just drawn its first token, and go on."""
    return bool(draft) and all(
        sample.tokens[-1] == draft[0] and not sample.finish_reason for sample in samples
    )
