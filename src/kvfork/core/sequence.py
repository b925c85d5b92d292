"""What the scheduler knows: callers, their requests, and those requests' sequences."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from kvfork.core.cache.eviction import Evictable


class Table:
    """A block table: the cache of the first `computed` tokens, as a chain in the pool."""

    __slots__ = ("claim", "computed", "evictable", "last_block", "num_blocks", "shared", "stem")

    def __init__(self) -> None:
        self.stem: Stem | None = None  # Of its latest fork.
        self.shared = 0  # Tokens that it has in common with that stem.
        self.forget()

    def forget(self) -> None:
        """Have no cache, in a pool that has been cleared."""
        self.last_block: int | None = None
        self.num_blocks = 0
        self.computed = 0
        self.claim = 0  # Tokens that its stem is to keep for it.
        self.evictable: Evictable | None = None  # Where it is listed, while it does not run.


class Stem(Table):
    """The tokens before a fork, kept for the *heirs*: relatives that lack their cache.

    The first to compute the tokens leaves their blocks here, and the others pick them up. A stem
    with no heirs holds nothing.
    """

    __slots__ = ("builder", "heirs", "waiters")

    def forget(self) -> None:
        super().forget()
        self.heirs = 0
        self.builder: Sequence | None = None  # Who is going to compute the tokens.
        self.waiters: dict[Sequence, None] = {}


class Link(NamedTuple):
    """The first `tokens` of `stem`, which `heir` lacks."""

    heir: Table
    stem: Stem
    tokens: int


class Sequence(Table):
    """Tokens, of which the first `computed` have their cache.

    The scheduler never sees token ids. Its caller raises `length` as tokens arrive, and
    overrides `content` to take part in the prefix cache.
    """

    __slots__ = (
        "awaits", "builds", "cow_copies", "hit_tokens", "length", "request", "reserved", "running",
    )  # fmt: skip

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length
        self.request: Request | None = None  # None while it is idle.
        self.cow_copies = 0
        self.hit_tokens = 0

    def forget(self) -> None:
        super().forget()
        self.running = False
        self.reserved = 0  # Blocks set aside for the tokens that are not computed.
        self.awaits: Stem | None = None
        self.builds: list[Link] | None = None  # The stems that it is to compute, nearest first.

    @property
    def reusable(self) -> int:
        """Tokens whose cache may come from elsewhere. The rest must run, to give logits."""
        return self.length - 1

    def content(self, start: int, stop: int) -> Hashable | None:
        """What identifies the tokens of one full block, or None to keep it out of the cache."""
        return None


class Caller:
    """Whoever makes requests that take turns with other callers': one call, or one client."""

    __slots__ = ("next_turn", "requests")

    def __init__(self) -> None:
        self.requests = 0
        self.next_turn = 0.0


class Request:
    """Sequences that wait, run and give way together, such as the samples of one prompt."""

    __slots__ = (
        "begun", "blocks", "caller", "demand", "prompt", "rank", "running", "sequences", "waiting",
        "width",
    )  # fmt: skip

    def __init__(self, caller: Caller, rank: tuple[float, int], width: int) -> None:
        self.caller = caller
        self.rank = rank  # The lowest goes first, and gives way last.
        self.width = width  # Sequences that it is going to fork into.
        self.prompt = 0  # The length of its first sequence, when that was added.
        self.begun = False
        self.blocks = 0  # Those that it has taken from the pool, less those given back.
        self.demand = 0  # The blocks that it would hold with its next sequence, when it queued.
        self.sequences: dict[Sequence, None] = {}  # With those that are paused or await a stem.
        self.running: dict[Sequence, None] = {}
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
