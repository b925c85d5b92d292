"""A head's logits for many lists of tokens, at the cost of those that are distinct."""

from collections.abc import Iterable, Sequence
from itertools import groupby

import numpy as np
from torch import Tensor

from kvfork.backends.batch import Reading
from kvfork.backends.classifier import Classifier
from kvfork.engine.job import Action, Fork, Job, Release, Run, Start
from kvfork.engine.sequence import TokenSequence
from kvfork.text.tokens import Tokens

Ids = tuple[int, ...]


class ReadTreeJob(Job):
    """The lists form a tree. A sequence computes each stretch of it, and forks where that ends.

    So they share to the token, on every kind of cache, and with no help from the prefix cache.
    """

    def __init__(
        self, prompts: Iterable[Ids], head: Classifier, salt: str | None, lora: str | None
    ) -> None:
        super().__init__()
        self._head = head
        self.rows: dict[Ids, Tensor] = {}
        self._prompts = sorted(set(prompts))  # Each is then followed by all that begin with it.
        self._salt, self._lora = salt, lora
        self._members: dict[TokenSequence, list[Ids]] = {}  # Those that begin with its tokens.

    def start(self) -> list[Action]:
        for ids, members in _stretches(self._prompts, 0):
            self._members[TokenSequence(Tokens(ids, salt=self._salt, lora=self._lora))] = members
        return list(map(Run, self._members))

    def reads(self, sequence: TokenSequence) -> Reading:
        return "hidden"

    def accept_rows(self, sequence: TokenSequence, rows: list[Tensor]) -> list[Action]:
        members = self._members.pop(sequence)
        if len(members[0]) == sequence.length:
            self.rows[members.pop(0)] = self._head.logits(*rows)
        sequence.rebase(sequence.base.plus(sequence.tail))
        children = {
            TokenSequence(sequence.base, ids): some
            for ids, some in _stretches(members, sequence.length)
        }
        for child in children:
            child.given = True  # So windows and states stay where a later call may go on from it.
        self._members |= children
        self.done = not self._members
        return [Fork(sequence, list(children)), Release(sequence)]

    def starts(self) -> list[Start]:
        return [Start(Tokens(self._prompts[0], salt=self._salt, lora=self._lora))]

    def report(self) -> list[Tensor]:
        return [self.rows[ids] for ids in self._prompts]

    def adopt(self, members: Sequence[int], report: list[Tensor]) -> None:
        self.rows = dict(zip(self._prompts, report, strict=True))


def _stretches(prompts: list[Ids], start: int) -> Iterable[tuple[Ids, list[Ids]]]:
    """For each token that sorted prompts have at `start`: how far those agree, and they."""
    for _, group in groupby(prompts, lambda ids: ids[start]):
        members = list(group)
        stop = min(len(members[0]), len(members[-1]))
        first, last = members[0][start:stop], members[-1][start:stop]
        yield first if first == last else first[: np.not_equal(first, last).argmax()], members
