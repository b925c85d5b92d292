"""A sequence with its token ids."""

from array import array
from collections.abc import Hashable, Iterable, Sequence

from kvfork.engine.adapters import Stamp
from kvfork.sampling.sample import Routes, Sample
from kvfork.scheduler import sequence
from kvfork.text.tokens import Tokens

_FIRST_STAMP = Stamp()


class TokenSequence(sequence.Sequence):
    """Its tokens are `base`, which relatives share, and then `tail`, which is its own."""

    __slots__ = (
        "base", "draft", "old_routes", "proposer", "released", "routed", "routes", "sample",
        "samples", "score_from", "stamp", "tail",
    )  # fmt: skip

    def __init__(self, base: Tokens, tail: Iterable[int] = ()) -> None:
        self.base, self.tail = base, list(tail)
        super().__init__(base.length + len(self.tail))
        self.score_from: int | None = None  # The first position that needs logits, if not the last.
        self.released = False
        self.samples: Sequence[Sample] = ()  # That it runs for.
        # If it runs for just this one, the engine gives both their tokens without asking the job.
        self.sample: Sample | None = None
        self.draft: Sequence[int] = ()  # With no `sample`: what it has run past its tokens.
        self.proposer: object = None  # The drafter's, which follows the first of `samples`.
        self.stamp = _FIRST_STAMP
        self.routed = False  # Its job wants the experts that each of its tokens chose.
        self.routes: Routes = []  # Of its first tokens, and perhaps of drafts that were wrong.
        self.old_routes = False  # Earlier weights chose some, so only its present job gets them.

    @property
    def first_output(self) -> int:
        """The first position that needs logits."""
        return self.length - 1 if self.score_from is None else self.score_from

    @property
    def reusable(self) -> int:
        first = self.length - 1 if self.score_from is None else self.score_from
        return min(first, len(self.routes)) if self.routed else first

    def record_routes(self, start: int | None) -> None:
        """From that position on, or not at all."""
        self.routed = start is not None
        if start is not None:
            known = self.routes[:start] if None in self.routes[start:] else self.routes
            self.routes = [*known, *[None] * (min(start, self.length - 1) - len(known))]

    def leave(self) -> None:
        super().leave()
        self.sample = self.proposer = None
        self.samples = self.draft = ()
        self.routed = False

    def content(self, start: int, stop: int) -> Hashable:
        shared = self.base.length
        ids = (
            self.tail[start - shared : stop - shared] if start >= shared else self.ids(start, stop)
        )
        key = array("i", ids).tobytes()
        # Later blocks are found through the first.
        return key if start else (self.base.salt, self.stamp, key)

    def ids(self, start: int, stop: int) -> list[int]:
        shared = self.base.length
        own = self.tail[
            start - shared if start > shared else 0 : stop - shared if stop > shared else 0
        ]
        return [*self.base.ids(start, stop), *own] if start < shared else own

    def push(self, token: int) -> None:
        self.tail.append(token)
        self.length += 1

    def rebase(self, tokens: Tokens) -> None:
        self.base, self.tail, self.length = tokens, [], tokens.length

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
