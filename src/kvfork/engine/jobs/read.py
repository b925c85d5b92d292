"""What the model gives for a branch's last token."""

from torch import Tensor

from kvfork.backends.batch import Reading
from kvfork.engine.job import Action, Borrow, Job
from kvfork.engine.prompt import TokenPrompt
from kvfork.engine.sequence import TokenSequence


class ReadJob(Job):
    """It runs on a fork. A branch that nobody else uses may be borrowed, which spares a copy."""

    row: Tensor

    def __init__(self, prompt: TokenPrompt, reads: Reading, *, borrow: bool = False) -> None:
        super().__init__()
        self._reads = reads
        self._prompt = prompt
        self._borrow = borrow

    def start(self) -> list[Action]:
        tokens, parent = self._prompt.tokens, self._prompt.parent
        if self._borrow and parent:
            return [Borrow(parent, tokens)]
        return [self._prompt.run(TokenSequence(tokens))]

    def reads(self, sequence: TokenSequence) -> Reading:
        return self._reads

    def accept_rows(self, sequence: TokenSequence, rows: list[Tensor]) -> list[Action]:
        [self.row], self.done = rows, True
        return []


class FillJob(ReadJob):
    """Computes a branch's tokens, unless it has their cache."""

    def start(self) -> list[Action]:
        tokens, parent = self._prompt.tokens, self._prompt.parent
        assert parent
        self.done = min(parent.computed, parent.base.common(tokens)) >= tokens.length - 1
        return [] if self.done else super().start()
