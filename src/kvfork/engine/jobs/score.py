"""The logprobs of given tokens after some others."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kvfork.engine.job import Action, Fork, Job, Release, Start
from kvfork.engine.prompt import TokenPrompt
from kvfork.engine.sequence import TokenSequence
from kvfork.sampling.metadata import SampledToken, SamplingMetadata, ScoredToken


class _Stretch(NamedTuple):
    """What one sequence computes: it scores its members' tokens before number `stop`."""

    members: list[int]
    stop: int


class ScoreJob(Job):
    """Continuations form a tree, and a sequence computes each stretch of it, then forks."""

    def __init__(
        self,
        prompt: TokenPrompt,
        continuations: list[list[int]],
        *,
        temperature: float = 1.0,
        top_logprobs: int = 0,
        ranked: bool = False,
    ) -> None:
        super().__init__()
        self.scores: list[list[ScoredToken]] = [[] for _ in continuations]
        self.done = not any(continuations)
        self._prompt = prompt
        self._continuations = continuations
        self._metadata = SamplingMetadata(
            temperature=temperature, top_logprobs=top_logprobs, raw=temperature == 1, ranked=ranked
        )
        self._stretches: dict[TokenSequence, _Stretch] = {}
        # For each step in flight, and each token that it scores: who wants that.
        self._asked = defaultdict[TokenSequence, deque[list[list[int]]]](deque)

    def start(self) -> list[Action]:
        members = [index for index, tokens in enumerate(self._continuations) if tokens]
        return [self._prompt.run(self._stretch(TokenSequence(self._prompt.tokens), members))]

    def metadata(self, sequence: TokenSequence, rows: int) -> list[SamplingMetadata]:
        members, metadata, asked = self._stretches[sequence].members, [], []
        first = sequence.first_output + 1 - self._prompt.tokens.length
        for row in range(rows):
            for token, some in self._by_token(members, first + row).items():
                metadata.append(self._metadata._replace(row=row, token=token))
                asked.append(some)
        self._asked[sequence].append(asked)
        sequence.score_from = sequence.first_output + rows
        return metadata

    def accept(self, sequence: TokenSequence, tokens: list[SampledToken]) -> list[Action]:
        for token, members in zip(tokens, self._asked[sequence].popleft(), strict=True):
            for member in members:
                self.scores[member].append(token[:3])
        if self._asked[sequence] or sequence.first_output < sequence.length:
            return []
        del self._asked[sequence]
        members, stop = self._stretches.pop(sequence)
        groups = self._by_token(self._longer(members, stop), stop - 1)
        children = list(map(self._stretch, sequence.children(list(groups)), groups.values()))
        self.done = not self._stretches
        return [Fork(sequence, children), Release(sequence)]

    def starts(self) -> list[Start]:
        return [self._prompt.start]

    def report(self) -> list[list[ScoredToken]]:
        return self.scores

    def adopt(self, members: Sequence[int], report: list[list[ScoredToken]]) -> None:
        self.scores = report

    def _stretch(self, sequence: TokenSequence, members: list[int]) -> TokenSequence:
        """Lengthen a new sequence for as long as its members agree."""
        sequence.score_from = sequence.length - 1
        stop, left = sequence.length - self._prompt.tokens.length + 1, members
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
