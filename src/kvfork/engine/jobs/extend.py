"""Branches growing by one continuation each."""

from dataclasses import dataclass

from kvfork.engine.job import Action, Borrow, Follow, Job, Merged, Return
from kvfork.engine.sequence import TokenSequence
from kvfork.sampling.draw import Draw, Pick
from kvfork.sampling.sample import Sample
from kvfork.text.tokens import Tokens


@dataclass(eq=False, slots=True)
class Growth:
    """Of one branch."""

    sequence: TokenSequence
    before: Tokens
    sample: Sample
    after: Tokens | None = None  # With the tokens that were drawn, once it has ended.


class ExtendJob(Job):
    """Its branches have equal tokens. The first of those that still do runs for them all."""

    def __init__(self, growths: list[Growth]) -> None:
        self.width = len(growths)
        self._growths = growths
        self._live: dict[TokenSequence, list[Growth]] = {}

    def start(self) -> list[Action]:
        growths = [one for one in self._growths if not one.sequence.released]
        growths.sort(key=lambda one: -one.sequence.computed)
        self.done = not growths
        if self.done:
            return []
        self._live[growths[0].sequence] = growths
        return [Borrow(growths[0].sequence, growths[0].before)]

    def draws(self, sequence: TokenSequence, rows: range) -> list[Draw]:
        growths = self._live[sequence]
        if len(growths) > 1:  # The engine does not know that the others have a part here.
            growths[:] = [one for one in growths if not one.sequence.released]
        return [one.sample.draw(rows[0]) for one in growths]

    def accept(self, sequence: TokenSequence, picks: list[Pick]) -> list[Action]:
        growths = self._live[sequence]
        for growth, pick in zip(growths, picks, strict=True):
            growth.sample.accept(pick)
        sequence.push(picks[0][0])
        if len(growths) == 1 and not growths[0].sample.finish_reason:
            return []
        actions: list[Action] = [Merged(len(growths) - 1)]
        groups: dict[int, list[Growth]] = {}
        del self._live[sequence]
        for growth in growths:
            sample = growth.sample
            if not sample.finish_reason:
                groups.setdefault(sample.tokens[-1], []).append(growth)
                continue
            growth.after = growth.before.plus(sample.tokens, sample.logprobs)
            if growth.sequence is not sequence:
                actions.append(
                    Follow(sequence, growth.sequence, growth.before, growth.after, False)
                )
        for group in groups.values():
            actions += self._lead(sequence, group)
        if after := growths[0].after:
            sequence.rebase(after)
            actions.append(Return(sequence))
        self.done = not self._live
        return actions

    def abort(self, sequence: TokenSequence) -> list[Action]:
        others = [one for one in self._live.pop(sequence)[1:] if not one.sequence.released]
        actions = self._lead(sequence, others) if others else []
        self.done = not self._live
        return actions

    def _lead(self, sequence: TokenSequence, group: list[Growth]) -> list[Action]:
        """Have the first of a group run for it, from the cache of `sequence`."""
        first = group[0]
        self._live[first.sequence] = group
        if first.sequence is sequence:
            return []
        tokens = first.before.plus(first.sample.tokens)
        return [Follow(sequence, first.sequence, first.before, tokens, True)]
