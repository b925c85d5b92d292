"""Branches growing by one continuation each."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from kvfork.backends.batch import Reading
from kvfork.engine.job import Action, Borrow, Follow, Lend, Return, Start
from kvfork.engine.jobs.continuation import ContinuationJob
from kvfork.engine.sequence import TokenSequence
from kvfork.outputs import Output
from kvfork.sampling.sample import Sample
from kvfork.structured.matcher import Matcher
from kvfork.text.tokens import Tokens


@dataclass(eq=False, slots=True)
class Growth:
    """Of one branch."""

    sequence: TokenSequence
    before: Tokens
    sample: Sample
    after: Tokens | None = None  # With the tokens that were drawn, once it has ended.
    adopted: Output | None = None  # If a worker drew them.

    def output(self, *, aborted: bool = False) -> Output:
        if self.adopted:
            ending = {"finish_reason": "abort", "stop_reason": None} if aborted else {}
            return replace(self.adopted, **ending)  # type: ignore[arg-type]
        if aborted:
            self.sample.abort()
        return self.sample.output()

    def matcher(self) -> Matcher | None:
        """Where its tokens have led in its grammar. None if one of them left that."""
        if not (self.adopted and self.sample.matcher):
            return self.sample.matcher
        taken, matcher = self.sample.matcher.follow(tokens := self.adopted.token_ids)
        return matcher if taken == len(tokens) else None


class ExtendJob(ContinuationJob):
    """Its branches have equal tokens. The first of those that still do runs for them all."""

    def __init__(self, growths: list[Growth]) -> None:
        super().__init__(len(growths), merge=True)
        self._members = growths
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

    def starts(self) -> list[Start]:
        return [Start(growth.before, growth.sequence) for growth in self._members]

    def part(self, members: Sequence[int], lend: Lend) -> Self:
        return type(self)([self._members[member] for member in members])

    def report(self) -> list[tuple[Output, bool]]:
        """With each output, whether its branch has grown by it."""
        return [
            (growth.output(aborted=not growth.sample.finish_reason), growth.after is not None)
            for growth in self._members
        ]

    def adopt(self, members: Sequence[int], report: list[tuple[Output, bool]]) -> None:
        for member, (output, grew) in zip(members, report, strict=True):
            growth = self._members[member]
            growth.adopted = output
            if grew:
                growth.after = growth.before.plus(output.token_ids, output.token_logprobs)

    def grown(self, members: Sequence[int]) -> list[Start]:
        growths = (self._members[member] for member in members)
        return [Start(growth.after, growth.sequence) for growth in growths if growth.after]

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
