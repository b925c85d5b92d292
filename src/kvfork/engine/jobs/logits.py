"""The logits that follow a branch."""

from torch import Tensor

from kvfork.engine.job import Action, Borrow, Job
from kvfork.engine.sequence import TokenSequence
from kvfork.text.tokens import Tokens


class LogitsJob(Job):
    takes_logits = True
    logits: Tensor

    def __init__(self, sequence: TokenSequence, tokens: Tokens) -> None:
        self._sequence = sequence
        self._tokens = tokens

    def start(self) -> list[Action]:
        return [Borrow(self._sequence, self._tokens)]

    def accept_logits(self, sequence: TokenSequence, logits: Tensor) -> list[Action]:
        self.logits, self.done = logits, True
        return []
