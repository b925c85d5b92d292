"""The logprobs of given tokens after a sequence."""

from kvfork.engine.loop import Engine, Job, TokenSequence
from kvfork.sampling.draw import Draw, Pick


class Scoring(Job):
    """Runs on a fork, so that the sequence does not grow."""

    def __init__(
        self,
        engine: Engine,
        before: TokenSequence | list[int],
        tokens: list[int],
        temperature: float = 1.0,
        top_logprobs: int = 0,
    ) -> None:
        super().__init__(engine)
        self.picks: list[Pick] = []
        self.done = not tokens
        self._before = before
        self._tokens = tokens
        self._draw = Draw(0, 0.0, temperature, top_logprobs=top_logprobs, raw=temperature == 1)

    def start(self) -> None:
        if self.done:
            return
        engine, before = self.engine, self._before
        if isinstance(before, list):
            sequence = engine.create(before, self)
        else:
            [sequence] = engine.fork(before, 1, self)
        sequence.score_from = sequence.length - 1
        sequence.extend(self._tokens[:-1])
        engine.submit(sequence, self)

    def draws(self, sequence: TokenSequence, rows: range) -> list[Draw]:
        tokens = self._tokens[len(self.picks) : len(self.picks) + len(rows)]
        return [self._draw._replace(row=r, token=t) for r, t in zip(rows, tokens, strict=True)]

    def accept(self, sequence: TokenSequence, picks: list[Pick]) -> None:
        self.picks += picks
        sequence.score_from = sequence.reusable + len(picks)
        if len(self.picks) == len(self._tokens):
            self.cancel()
            self.done = True
