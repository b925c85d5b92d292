"""A shape that holds on a branch."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from kvfork.params import StructuredOutputsParams
from kvfork.sampling.cursor import Cursor
from kvfork.text.tokens import Tokens


@dataclass(frozen=True, slots=True)
class Constraint:
    """`shape` and `start` describe it. The rest follows from the tokens, by `at`."""

    shape: StructuredOutputsParams | None  # None lifts the one before.
    start: int  # How many tokens the branch had.
    first: Cursor | None = field(repr=False)  # The compiled shape.
    earlier: "Constraint | None" = field(repr=False)  # What a rewind past `start` returns to.
    cursor: Cursor | None = field(repr=False)  # At the branch's end. None once the shape is over.

    def moved(self, cursor: Cursor | None) -> "Constraint":
        return replace(self, cursor=None if cursor is None or cursor.complete else cursor)

    def at(self, tokens: Tokens) -> "Constraint | None":
        """As it was when the branch had just these of its tokens."""
        found: Constraint | None = self
        while found and found.start > tokens.length:
            found = found.earlier
        if not (found and found.first):
            return found
        given = tokens.ids(found.start).tolist()
        taken, cursor = found.first.follow(given)
        # What the shape did not take was drawn or appended once it could end, and so ended it.
        return found.moved(cursor if taken == len(given) else None)

    def plus(self, added: Sequence[int], eos: frozenset[int]) -> "Constraint":
        """Tokens past the shape's end are free."""
        if not (self.cursor and added):
            return self
        taken, cursor = self.cursor.follow(added)
        if taken == len(added):
            return self.moved(cursor)
        if cursor.complete or (cursor.accepting and added[taken] in eos):
            return self.moved(None)
        raise ValueError(
            f"the branch's constraint forbids token {added[taken]}, at index {taken} of those added"
        )
