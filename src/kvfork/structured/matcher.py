"""How far some tokens have got in a grammar."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import ref

import numpy as np
from llguidance import LLMatcher

from kvfork.params import StructuredOutputsParams
from kvfork.structured.sets import Sets
from kvfork.structured.vocabulary import Vocabulary

MAX_FORCED_BYTES = 4096


class GrammarError(ValueError):
    """A sample has reached a point in its grammar from which it cannot go on."""


@dataclass(slots=True)
class Wear:
    """Of the automaton that all matchers of one compiled grammar share."""

    masks: int = 0
    failed: bool = False


class Matcher:
    """It never changes, so forks, beams and threads share it, and siblings share their masks."""

    __slots__ = (
        "__weakref__",
        "_forced",
        "_next",
        "_parser",
        "_sets",
        "_tail",
        "_trail",
        "_vocabulary",
        "accepting",
        "complete",
        "mask",
        "wear",
    )  # fmt: skip

    def __init__(
        self,
        vocabulary: Vocabulary,
        parser: LLMatcher,
        wear: Wear,
        tail: bytes | None,
        sets: Sets | None,
        trail: tuple[Any, Any],
    ) -> None:
        """`tail` is the text's end, for its numbers and escapes. None if there is no JSON.

        `trail` is the grammar and its salt, or else an earlier trail and the tokens since.
        """
        # Every mask would tokenise them all again, while other requests wait for the step.
        if len(forced := parser.compute_ff_bytes()) > MAX_FORCED_BYTES:
            wear.failed = True
            raise GrammarError(
                f"the grammar leaves no choice for more than the limit of "
                f"{MAX_FORCED_BYTES:,} bytes"
            )
        self.wear = wear
        self.accepting = parser.is_accepting()  # The text so far fits the grammar.
        self.mask = vocabulary.mask(parser, forced, tail)  # The tokens that can follow.
        if sets:
            self.mask = sets.allowed(parser, self.mask)
        self.complete = not np.count_nonzero(self.mask)
        self._vocabulary = vocabulary
        self._tail, self._trail = tail, trail
        self._sets = sets
        self._forced: list[int] | None = None if forced else []
        self._parser = parser  # From here on it is only copied.
        self._next: dict[int, ref[Matcher]] = {}  # For as long as somebody is there.
        wear.masks += 1
        problem = parser.get_error().partition("\n")[0][:300]
        if self.complete and not self.accepting and problem in ("", "NoExtensionBias"):
            raise GrammarError("the grammar cannot be satisfied: no token can follow")
        if problem:
            wear.failed = True
            raise GrammarError(f"the grammar is too complex to follow: {problem}")

    @property
    def forced(self) -> list[int]:
        """The tokens that must come next."""
        if self._forced is None:
            tokens = self._parser.deep_copy().compute_ff_tokens()
            self._forced = self._vocabulary.leading_known(tokens)
        return self._forced

    def recipe(self) -> tuple[StructuredOutputsParams, str | None, list[int]]:
        """The grammar, salt and tokens from which another process can make it."""
        (head, rest), runs = self._trail, []
        while isinstance(head, tuple):
            runs.append(rest)
            head, rest = head
        return head, rest, [token for run in reversed(runs) for token in run]

    def after(self, token: int) -> "Matcher | None":
        """None if the grammar does not go on with that token."""
        known = self._next.get(token)
        if (found := known() if known else None) is None:
            taken, found = self.follow([token])
            if not taken:
                return None
            self._next[token] = ref(found)
        return found

    def follow(self, tokens: Sequence[int]) -> tuple[int, "Matcher"]:
        """How many of the tokens it takes, and where those lead."""
        if self.complete:
            return 0, self
        parser = self._parser.deep_copy()
        known = self._vocabulary.leading_known(tokens)
        if (tail := self._tail) is not None:
            known = self._vocabulary.escapes.leading_allowed(parser, tail, known)
        if sets := self._sets:
            taken, sets = sets.follow(parser, known)
        else:
            taken = parser.try_consume_tokens(known)
        if not taken and not parser.is_error():
            return 0, self
        tail = None if tail is None else self._vocabulary.numbers.tail(tail, known[:taken])
        trail = self._trail, known[:taken]
        return taken, Matcher(self._vocabulary, parser, self.wear, tail, sets, trail)
