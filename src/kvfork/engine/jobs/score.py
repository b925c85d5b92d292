"""The logprobs of given tokens after some others."""

from collections.abc import Iterable
from typing import NamedTuple

from kvfork.engine.job import Action, Fork, Job, Release
from kvfork.engine.origin import Origin
from kvfork.engine.sequence import TokenSequence
from kvfork.sampling.draw import Draw, Pick


class _Stretch(NamedTuple):
    """What one sequence computes: it scores its members' tokens before number `stop`."""

    members: list[int]
    stop: int


class ScoreJob(Job):
    """Continuations form a tree, and a sequence computes each stretch of it, then forks."""

    def __init__(
        self,
        origin: Origin,
        continuations: list[list[int]],
        *,
        temperature: float = 1.0,
        top_logprobs: int = 0,
    ) -> None:
        self.picks: list[list[Pick]] = [[] for _ in continuations]
        self.done = not any(continuations)
        self._origin = origin
        self._continuations = continuations
        self._draw = Draw(0, 0.0, temperature, top_logprobs=top_logprobs, raw=temperature == 1)
        self._stretches: dict[TokenSequence, _Stretch] = {}
        self._asked: dict[TokenSequence, list[list[int]]] = {}  # For each draw, who wants it.

    def start(self) -> list[Action]:
        members = [index for index, tokens in enumerate(self._continuations) if tokens]
        return [self._origin.run(self._stretch(TokenSequence(self._origin.tokens), members))]

    def draws(self, sequence: TokenSequence, rows: range) -> list[Draw]:
        members, draws = self._stretches[sequence].members, []
        asked = self._asked[sequence] = []
        for at, row in enumerate(rows, sequence.reusable + 1 - self._origin.tokens.length):
            for token, some in self._by_token(members, at).items():
                draws.append(self._draw._replace(row=row, token=token))
                asked.append(some)
        sequence.score_from = sequence.reusable + len(rows)
        return draws

    def accept(self, sequence: TokenSequence, picks: list[Pick]) -> list[Action]:
        for pick, members in zip(picks, self._asked.pop(sequence), strict=True):
            for member in members:
                self.picks[member].append(pick)
        if sequence.reusable < sequence.length:
            return []
        members, stop = self._stretches.pop(sequence)
        groups = self._by_token(self._longer(members, stop), stop - 1)
        children = list(map(self._stretch, sequence.children(list(groups)), groups.values()))
        self.done = not self._stretches
        return [Fork(sequence, children), Release(sequence)]

    def _stretch(self, sequence: TokenSequence, members: list[int]) -> TokenSequence:
        """Lengthen a new sequence for as long as its members agree."""
        sequence.score_from = sequence.length - 1
        stop, left = sequence.length - self._origin.tokens.length + 1, members
        while len(tokens := self._by_token(left := self._longer(left, stop), stop - 1)) == 1:
            sequence.push(*tokens)
            stop += 1
        self._stretches[sequence] = _Stretch(members, stop)
        return sequence

    def _longer(self, members: Iterable[int], length: int) -> list[int]:
        return [member for member in members if len(self._continuations[member]) > length]

    def _by_token(self, members: Iterable[int], at: int) -> dict[int, list[int]]:
        groups: dict[int, list[int]] = {}
        for member in self._longer(members, at):
            groups.setdefault(self._continuations[member][at], []).append(member)
        return groups
