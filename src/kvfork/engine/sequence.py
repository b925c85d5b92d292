"""A sequence with its token ids."""

from array import array
from collections.abc import Hashable, Iterable, Sequence

from kvfork.core import sequence
from kvfork.text.tokens import Tokens


class TokenSequence(sequence.Sequence):
    """Its tokens are `base`, which relatives share, and then `tail`, which is its own."""

    __slots__ = ("base", "released", "score_from", "tail")

    def __init__(self, base: Tokens, tail: Iterable[int] = ()) -> None:
        self.base, self.tail = base, array("i", tail)
        super().__init__(base.length + len(self.tail))
        self.score_from: int | None = None  # The first position that needs logits, if not the last.
        self.released = False

    @property
    def reusable(self) -> int:
        return self.length - 1 if self.score_from is None else self.score_from

    def content(self, start: int, stop: int) -> Hashable:
        ids = self.ids(start, stop).tobytes()
        return ids if start else (self.base.salt, ids)  # Later blocks are found through the first.

    def ids(self, start: int, stop: int) -> "array[int]":
        base = self.base
        if start >= base.length:
            return self.tail[start - base.length : stop - base.length]
        return base.ids(start, stop) + self.tail[: max(0, stop - base.length)]

    def push(self, token: int) -> None:
        self.tail.append(token)
        self.length += 1

    def rebase(self, tokens: Tokens) -> None:
        self.base, self.tail, self.length = tokens, array("i"), tokens.length

    def split(self, tokens: Sequence[int]) -> list["TokenSequence"]:
        """Go on with each of `tokens`: itself with the first, and a new sequence for each other."""
        others = self.children(tokens[1:])
        self.push(tokens[0])
        return [self, *others]

    def children(self, tokens: Sequence[int]) -> list["TokenSequence"]:
        """A new sequence for each of `tokens`, which has that after all of this one's."""
        if tokens:
            self.rebase(self.base.plus(self.tail))
        return [TokenSequence(self.base, (token,)) for token in tokens]
