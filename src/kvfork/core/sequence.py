"""What the scheduler knows of a sequence: its length, its progress and its blocks."""

from array import array
from collections.abc import Hashable


class Table:
    """The blocks of some tokens, in order, and how many of the tokens have their cache."""

    __slots__ = ("blocks", "computed")

    def __init__(self) -> None:
        self.blocks = array("i")
        self.computed = 0


class Stem(Table):
    """The tokens before a fork, kept for the relatives that do not have their cache yet.

    The first heir to compute the tokens leaves their blocks here, and the others pick them up.
    A stem with no heirs holds nothing.
    """

    __slots__ = ("heirs",)

    def __init__(self) -> None:
        super().__init__()
        self.heirs = 0


class Sequence(Table):
    """Tokens, of which the first `computed` have their cache.

    The scheduler never sees token ids. Its caller raises `length` as tokens arrive, and
    overrides `content` to take part in the prefix cache.
    """

    __slots__ = ("claims", "cow_copies", "hit_tokens", "length", "lineage", "running")

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length
        self.running = False
        self.lineage: tuple[tuple[Stem, int], ...] = ()  # Each fork, and the tokens before it.
        self.claims: dict[Stem, int] = {}  # The stems that it is an heir of, and for how much.
        self.cow_copies = 0
        self.hit_tokens = 0

    @property
    def reusable(self) -> int:
        """Tokens whose cache may come from elsewhere. The rest must run, to give logits."""
        return self.length - 1

    def content(self, start: int, stop: int) -> Hashable | None:
        """What identifies the tokens of one full block, or None to keep it out of the cache."""
        return None
