"""One branch growing by one continuation."""

from kvfork.engine.job import Action, Borrow, Job
from kvfork.engine.sequence import TokenSequence
from kvfork.sampling.draw import Draw, Pick
from kvfork.sampling.sample import Sample
from kvfork.text.tokens import Tokens


class ExtendJob(Job):
    def __init__(self, sequence: TokenSequence, tokens: Tokens, sample: Sample) -> None:
        self.sample = sample
        self.tokens = tokens  # With those that were drawn, once it is done.
        self.done = sample.finish_reason is not None
        self._sequence = sequence

    def start(self) -> list[Action]:
        return [Borrow(self._sequence, self.tokens)]

    def draws(self, sequence: TokenSequence, rows: range) -> list[Draw]:
        return [self.sample.draw(rows[0])]

    def accept(self, sequence: TokenSequence, picks: list[Pick]) -> list[Action]:
        sequence.push(picks[0][0])
        self.sample.accept(picks[0])
        if self.sample.finish_reason:
            self.tokens = self.tokens.plus(self.sample.tokens, self.sample.logprobs)
            sequence.rebase(self.tokens)
            self.done = True
        return []

    def abort(self) -> None:
        self.sample.abort()
        self.done = True
