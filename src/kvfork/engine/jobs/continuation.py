"""What the jobs that sample have in common: merging, and users' logits processors."""

from functools import partial

from torch import Tensor

from kvfork.backends.batch import Reading
from kvfork.engine.job import Action, Defer, Emit, Job, Merged, SampleFrom
from kvfork.engine.sequence import TokenSequence
from kvfork.sampling.metadata import SampledToken, SamplingMetadata
from kvfork.sampling.processors import process
from kvfork.sampling.sample import Sample


class ContinuationJob(Job):
    """A sequence runs for all the samples that have its tokens, and forks where they differ."""

    def __init__(self, width: int, *, merge: bool) -> None:
        super().__init__(width)
        self._merge = merge  # Or else samples part ways after their first token.
        self._samples_on: dict[TokenSequence, list[Sample]] = {}

    def advance(self, sequence: TokenSequence) -> list[Action]:
        [sample] = self._samples_on[sequence]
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
        return [sample.metadata() for sample in self._samples_on[sequence]]

    def sampled(self, sequence: TokenSequence) -> list[int]:
        return self._samples_on[sequence][0].tokens

    def accept_row(self, sequence: TokenSequence, row: Tensor) -> list[Action]:
        samples, tokens = self._samples_on[sequence], list[SampledToken]()
        sequence.in_flight += 1  # Until the processors have run, and the token is sampled.

        def sample_from(sample: Sample, processed: Tensor) -> list[Action]:
            if sequence.request is not self:  # Its branch has been freed.
                return []
            metadata = sample.metadata()
            return [SampleFrom(metadata, sequence.length, sample.tokens, row, processed, note)]

        def note(token: SampledToken) -> list[Action]:
            tokens.append(token)
            if len(tokens) < len(samples):
                return []
            sequence.in_flight -= 1
            return self.accept(sequence, tokens)

        return [Defer(partial(process, one, row), partial(sample_from, one)) for one in samples]

    def accept(self, sequence: TokenSequence, tokens: list[SampledToken]) -> list[Action]:
        samples = self._samples_on.pop(sequence)
        for sample, token in zip(samples, tokens, strict=True):
            sample.accept(token)
        actions: list[Action] = [Emit(one.delta()) for one in samples if one.group.streamed]
        return actions + self._split(sequence, samples) + self._after_event()

    def _split(self, sequence: TokenSequence, samples: list[Sample]) -> list[Action]:
        """They have each sampled a token after the sequence's."""
        return [
            Merged(len(samples) - 1),
            *self._assign_sequences(sequence, *self._grouped(samples)),
        ]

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
        self._samples_on[sequence] = samples
        alone = len(samples) == 1 and not samples[0].resolved.params.logits_processors
        sequence.sample = samples[0] if alone else None

    def _after_event(self) -> list[Action]:
        self.done = not self._samples_on
        return []

    def _assign_sequences(
        self, sequence: TokenSequence, ended: list[Sample], groups: list[list[Sample]]
    ) -> list[Action]:
        """Assign each group a sequence that has its last token after this one's tokens."""
        raise NotImplementedError

    def _end(self, sequence: TokenSequence, sample: Sample) -> list[Action]:
        """The sequence has the sample's last token, and runs for no other."""
        raise NotImplementedError
