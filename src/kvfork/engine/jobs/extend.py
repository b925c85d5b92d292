"""Branches growing by one continuation each."""

from collections.abc import Iterable
from dataclasses import dataclass

from kvfork.backends.batch import Reading
from kvfork.engine.job import Action, Borrow, Follow, Return
from kvfork.engine.jobs.continuation import ContinuationJob
from kvfork.engine.sequence import TokenSequence
from kvfork.sampling.sample import Sample
from kvfork.text.tokens import Tokens


@dataclass(eq=False, slots=True)
class Growth:
    """Of one branch."""

    sequence: TokenSequence
    before: Tokens
    sample: Sample
    after: Tokens | None = None  # With the tokens that were drawn, once it has ended.


class ExtendJob(ContinuationJob):
    """Its branches have equal tokens. The first of those that still do runs for them all."""

    def __init__(self, growths: list[Growth]) -> None:
        super().__init__(len(growths), merge=True)
        self._growths = {growth.sample: growth for growth in growths}
        starts = (one.sample.resolved.routes_from for one in growths)
        self.routes_from = min((start for start in starts if start is not None), default=None)

    def start(self) -> list[Action]:
        samples = self._not_freed(list(self._growths))
        samples.sort(key=lambda one: -self._growths[one].sequence.computed)
        self.done = not samples
        if self.done:
            return []
        first = self._growths[samples[0]]
        self._assign(first.sequence, samples)
        return [Borrow(first.sequence, first.before)]

    def reads(self, sequence: TokenSequence) -> Reading | None:
        # The engine does not know that the other branches have a part here.
        self._samples_on[sequence] = self._not_freed(self._samples_on[sequence])
        return super().reads(sequence)

    def abort(self, sequence: TokenSequence) -> list[Action]:
        others = self._not_freed(self._samples_on.pop(sequence)[1:])
        return (self._lead(sequence, others) if others else []) + self._after_event()

    def _all_samples(self) -> Iterable[Sample]:
        return self._growths

    def _assign_sequences(
        self, sequence: TokenSequence, ended: list[Sample], groups: list[list[Sample]]
    ) -> list[Action]:
        # Branches may have been freed while the step was in flight.
        followers = [self._end(sequence, one) for one in self._not_freed(ended)[::-1]]
        leaders = [self._lead(sequence, some) for some in map(self._not_freed, groups) if some]
        return [action for actions in (*leaders, *followers) for action in actions]

    def _end(self, sequence: TokenSequence, sample: Sample) -> list[Action]:
        growth = self._growths[sample]
        after = growth.after = growth.before.plus(sample.tokens, sample.logprobs)
        if growth.sequence is not sequence:
            return [Follow(sequence, growth.sequence, after, False)]
        sequence.rebase(after)
        return [Return(sequence)]

    def _lead(self, sequence: TokenSequence, samples: list[Sample]) -> list[Action]:
        """Have the first one's branch run for them all, from the cache of `sequence`."""
        first = self._growths[samples[0]]
        self._assign(first.sequence, samples)
        if first.sequence is sequence:
            sequence.push(samples[0].tokens[-1])
            return []
        return [Follow(sequence, first.sequence, first.before.plus(samples[0].tokens), True)]

    def _not_freed(self, samples: list[Sample]) -> list[Sample]:
        return [sample for sample in samples if not self._growths[sample].sequence.released]
