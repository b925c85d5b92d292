"""A grammar that holds on a branch."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kvfork.params import StructuredOutputsParams
from kvfork.structured.matcher import Matcher
from kvfork.text.tokens import Tokens


class _Mark(NamedTuple):
    """Where the grammar stood when the branch had `length` tokens. None once it was over."""

    length: int
    matcher: Matcher | None


@dataclass(frozen=True, slots=True)
class Constraint:
    """`grammar` and `start` describe it. The rest follows from the tokens, by `at`."""

    grammar: StructuredOutputsParams | None  # None lifts the one before.
    start: int  # How many tokens the branch had.
    first: Matcher | None = field(repr=False)  # The compiled grammar.
    earlier: "Constraint | None" = field(repr=False)  # What a rewind past `start` returns to.
    matcher: Matcher | None = field(repr=False)  # At the branch's end. None once that is over.
    # Their gaps grow with their distance from the end. So they are few, and a rewind of k tokens
    # follows about k again.
    marks: tuple[_Mark, ...] = field(default=(), repr=False)

    def moved(self, matcher: Matcher | None, length: int) -> "Constraint":
        matcher = None if matcher is None or matcher.complete else matcher
        kept, older = [_Mark(length, matcher)], list(self.marks)
        while older:
            mark, newer = older.pop(), kept[-1].length
            if newer - (older[-1].length if older else self.start) > length - newer:
                kept.append(mark)
        return replace(self, matcher=matcher, marks=tuple(reversed(kept)))

    def at(self, tokens: Tokens) -> "Constraint | None":
        """As it was when the branch had just these of its tokens."""
        found: Constraint | None = self
        while found and found.start > tokens.length:
            found = found.earlier
        if not (found and found.first):
            return found
        marks = tuple(mark for mark in found.marks if mark.length <= tokens.length)
        length, matcher = marks[-1] if marks else (found.start, found.first)
        found = replace(found, matcher=matcher, marks=marks)
        while found.matcher and length < tokens.length:  # By halves, each of which leaves a mark.
            given = tokens.ids(length, (length + tokens.length + 1) // 2).tolist()
            taken, matcher = found.matcher.follow(given)
            length += len(given)
            # What the grammar did not take came once it could end, and so ended it.
            found = found.moved(matcher if taken == len(given) else None, length)
        return found

    def plus(self, length: int, added: Sequence[int], eos: frozenset[int]) -> "Constraint":
        """After `length` tokens. Tokens past the grammar's end are free."""
        if not (self.matcher and added):
            return self
        taken, matcher = self.matcher.follow(added)
        if taken == len(added):
            return self.moved(matcher, length + taken)
        if matcher.complete or (matcher.accepting and added[taken] in eos):
            return self.moved(None, length + len(added))
        raise ValueError(
            f"the branch's constraint forbids token {added[taken]}, at index {taken} of those added"
        )
