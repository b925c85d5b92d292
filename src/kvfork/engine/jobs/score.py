"""The logprobs of given tokens after some others."""

from kvfork.engine.job import Action, Fork, Job, Run
from kvfork.engine.sequence import TokenSequence
from kvfork.sampling.draw import Draw, Pick
from kvfork.text.tokens import Tokens


class ScoreJob(Job):
    """With a `parent` that has the tokens `before`, it runs on a fork, so that does not grow."""

    def __init__(
        self,
        before: Tokens,
        tokens: list[int],
        parent: TokenSequence | None = None,
        *,
        temperature: float = 1.0,
        top_logprobs: int = 0,
    ) -> None:
        self.picks: list[Pick] = []
        self.done = not tokens
        self._before = before
        self._tokens = tokens
        self._parent = parent
        self._draw = Draw(0, 0.0, temperature, top_logprobs=top_logprobs, raw=temperature == 1)

    def start(self) -> list[Action]:
        sequence = TokenSequence(self._before, self._tokens[:-1])
        sequence.score_from = self._before.length - 1
        return [Fork(self._parent, [sequence]) if self._parent else Run(sequence)]

    def draws(self, sequence: TokenSequence, rows: range) -> list[Draw]:
        tokens = self._tokens[len(self.picks) : len(self.picks) + len(rows)]
        return [self._draw._replace(row=r, token=t) for r, t in zip(rows, tokens, strict=True)]

    def accept(self, sequence: TokenSequence, picks: list[Pick]) -> list[Action]:
        self.picks += picks
        sequence.score_from = sequence.reusable + len(picks)
        self.done = len(self.picks) == len(self._tokens)
        return []
