"""What the scheduler knows: callers, their requests, and those requests' sequences."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, Protocol


class Checkpoint:
    """Where a table ends. With windows or states, it also pins what is needed to go on from there.

    Forks share one until they write. One that others have gone on from is *ancestral*: it no
    longer changes, and they fall back on it when they are evicted.
    """

    __slots__ = (
        "ancestral", "before", "computed", "hold", "last_block", "num_blocks", "refs", "writable",
    )  # fmt: skip

    def __init__(self, hold: Any = None, before: "Checkpoint | None" = None) -> None:
        self.hold = hold  # The hybrid kind's own record.
        self.before = before
        self.refs = 0
        self.ancestral = False
        self.writable = False  # One sequence has written to it, and nobody has forked that since.
        # As of the last `at`, since a sequence that runs does not keep them up.
        self.last_block: int | None = None
        self.num_blocks = self.computed = 0

    def at(self, table: "Table") -> "Checkpoint":
        self.last_block, self.num_blocks = table.last_block, table.num_blocks
        self.computed = table.computed
        return self

    def ancestors(self) -> Iterator["Checkpoint"]:
        """Those that are still held, nearest first."""
        checkpoint = self
        while True:
            while checkpoint.before and not checkpoint.before.refs:
                checkpoint.before = checkpoint.before.before
            if not checkpoint.before:
                return
            yield (checkpoint := checkpoint.before)

    def last_within(self, tokens: int) -> "Checkpoint | None":
        return next(
            (checkpoint for checkpoint in self.ancestors() if checkpoint.computed <= tokens), None
        )


End = int | Checkpoint  # The last block of a table, or its checkpoint if it has one.


class EvictionList(Protocol):
    """Tables that do not run, listed by their ends: see `eviction.py`."""

    def moved(self, table: "Table", old: End | None) -> None: ...

    def discard(self, table: "Table", end: End | None) -> None: ...


class Table:
    """A block table: the cache of the first `computed` tokens, as a chain in the pool."""

    __slots__ = (
        "checkpoint",
        "claim",
        "computed",
        "evictable",
        "last_block",
        "num_blocks",
        "pending_prefix",
        "shared",
    )  # fmt: skip

    def __init__(self) -> None:
        self.pending_prefix: PendingPrefix | None = None  # Of its latest fork.
        self.shared = 0  # Tokens that it has in common with that prefix.
        self.forget()

    def forget(self) -> None:
        """Have no cache, in a pool that has been cleared."""
        self.last_block: int | None = None
        self.num_blocks = 0
        self.computed = 0
        self.checkpoint: Checkpoint | None = None  # Only with windows or states.
        self.claim = 0  # Tokens that its prefix is to keep for it.
        self.evictable: EvictionList | None = None  # Where it is listed, while it does not run.


class PendingPrefix(Table):
    """The tokens before a fork, kept for the *waiters*: relatives that lack their cache.

    The first to compute the tokens leaves their blocks here, and the others pick them up. A prefix
    with no waiters holds nothing.
    """

    __slots__ = ("blocked", "builder", "waiters")

    def forget(self) -> None:
        super().forget()
        self.waiters = 0
        self.builder: Sequence | None = None  # Who is going to compute the tokens.
        self.blocked: dict[Sequence, None] = {}


class Link(NamedTuple):
    """The first `tokens` of `prefix`, which `waiter` lacks."""

    waiter: Table
    prefix: PendingPrefix
    tokens: int


class Sequence(Table):
    """Tokens, of which the first `computed` have their cache.

    The scheduler never sees token ids. Its caller raises `length` as tokens arrive, and
    overrides `content` to take part in the prefix cache.
    """

    __slots__ = (
        "awaits", "builds", "cow_copies", "drafts", "given", "in_flight", "junction", "length",
        "request", "reserved", "reserved_parts", "rewinds", "running",
    )  # fmt: skip

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length
        self.request: Request | None = None  # None while it is idle.
        # Tokens that are being sampled for it. If its user counts one in `length` before it is
        # known, as a *placeholder*, it runs on. Otherwise it sits steps out.
        self.in_flight = 0
        self.cow_copies = 0
        self.rewinds = False  # It may be asked to go back, as a branch may.
        self.given = False  # It is a prompt of its own, even if it is not its request's first.
        self.junction = 0  # Where it last left the cached prompts, and could not resume.

    def forget(self) -> None:
        super().forget()
        self.running = False
        # Tokens past `length` that it runs in a step. Its table has their blocks until it is
        # trimmed, and `computed` leaves them out.
        self.drafts = 0
        self.reserved = 0  # Blocks set aside for the tokens that are not computed.
        self.reserved_parts = 0  # Likewise of a window's blocks or of states, for one chunk.
        self.awaits: PendingPrefix | None = None
        self.builds: list[Link] | None = None  # The prefixes that it is to compute, nearest first.

    @property
    def reusable(self) -> int:
        """Tokens whose cache may come from elsewhere. The rest must run, to give logits."""
        return self.length - 1

    @property
    def prompt_length(self) -> int:
        """Of the tokens that a later request may well begin with."""
        assert self.request
        return self.length if self.given else self.request.prompt_length

    def content(self, start: int, stop: int) -> Hashable | None:
        """What identifies the tokens of one full block, or None to keep it out of the cache."""
        return None

    def leave(self) -> None:
        """It is idle from now on."""
        self.request, self.in_flight = None, 0


Counted = list[tuple[Sequence, int]]  # Sequences, each with a number of drafts.


class Caller:
    """Whoever makes requests that take turns with other callers': one call, or one client."""

    __slots__ = ("next_turn", "requests")

    def __init__(self) -> None:
        self.requests = 0
        self.next_turn = 0.0


class Request:
    """Sequences that wait, run and give way together, such as the samples of one prompt."""

    __slots__ = (
        "begun",
        "cached_tokens",
        "caller",
        "demand",
        "held",
        "pinned_prompt",
        "prompt_length",
        "rank",
        "running",
        "sequences",
        "tokens_accepted",
        "tokens_drafted",
        "waiting",
        "width",
    )  # fmt: skip

    caller: Caller  # From when it is opened.
    rank: tuple[float, int]  # The lowest goes first, and gives way last.

    def __init__(self, width: int = 1) -> None:
        self.width = width  # Sequences that it is going to fork into.
        self.prompt_length = 0  # The length of its first sequence, when that was added.
        self.begun = False
        self.cached_tokens = 0  # Of that sequence: those whose cache it found, or had from a fork.
        self.tokens_drafted = self.tokens_accepted = 0
        self.held = 0  # The bytes that it has taken from the pool, less those given back.
        self.demand = 0  # Those that it would hold with its next sequence, when it queued.
        self.pinned_prompt: Table | None = None
        self.sequences: dict[Sequence, None] = {}  # With those that are paused or await a prefix.
        self.running: dict[Sequence, None] = {}
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
