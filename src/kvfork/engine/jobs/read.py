"""What the model gives for a branch's last token."""

from collections.abc import Sequence

from torch import Tensor

from kvfork.backends.batch import Reading
from kvfork.backends.classifier import Classifier
from kvfork.engine.job import Action, Borrow, Job, Start
from kvfork.engine.prompt import TokenPrompt
from kvfork.engine.sequence import TokenSequence


class ReadJob(Job):
    """It runs on a fork. A branch that nobody else uses may be borrowed, which spares a copy."""

    row: Tensor

    def __init__(
        self,
        prompt: TokenPrompt,
        reads: Reading,
        head: Classifier | None = None,
        *,
        borrow: bool = False,
    ) -> None:
        super().__init__()
        self._reads, self._head = reads, head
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
        [row], self.done = rows, True
        self.row = self._head.logits(row) if self._head else row
        return []

    def starts(self) -> list[Start]:
        return [self._prompt.start]

    def report(self) -> Tensor:
        return self.row

    def adopt(self, members: Sequence[int], report: Tensor) -> None:
        self.row = report


class FillJob(ReadJob):
    """Computes a branch's tokens, unless it has their cache."""

    def start(self) -> list[Action]:
        tokens, parent = self._prompt.tokens, self._prompt.parent
        assert parent
        self.done = min(parent.computed, parent.base.common(tokens)) >= tokens.length - 1
        return [] if self.done else super().start()
