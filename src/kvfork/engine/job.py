"""What a job is: it is called on an event, and returns what it wants next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from torch import Tensor

from kvfork.backends.batch import Reading
from kvfork.engine.sequence import TokenSequence
from kvfork.engine.usage import Footprint
from kvfork.outputs import Delta
from kvfork.sampling.metadata import SampledToken, SamplingMetadata
from kvfork.scheduler.sequence import Request
from kvfork.text.tokens import Tokens


@dataclass(frozen=True, slots=True)
class Run:
    """Compute a new or a paused sequence. The job owns it, and it is released with the job."""

    sequence: TokenSequence


@dataclass(frozen=True, slots=True)
class Borrow:
    """Run a sequence that outlives the job, from `tokens`."""

    sequence: TokenSequence
    tokens: Tokens


@dataclass(frozen=True, slots=True)
class Follow:
    """Borrow a sequence, and give it `tokens`, all but one of them from `leader`."""

    leader: TokenSequence
    sequence: TokenSequence
    tokens: Tokens
    run: bool  # Or else it stays idle.


@dataclass(frozen=True, slots=True)
class Return:
    """A borrowed sequence has had its turn."""

    sequence: TokenSequence


@dataclass(frozen=True, slots=True)
class Keep:
    """Idle sequences are kept only in case somebody forks from them, and have just been of use."""

    sequences: Sequence[TokenSequence]


@dataclass(frozen=True, slots=True)
class Fork:
    """Give new sequences the cache that they have in common with `parent`, and run them."""

    parent: TokenSequence
    children: Sequence[TokenSequence]


@dataclass(frozen=True, slots=True)
class Accept:
    """The sequence has `count` of its drafts among its tokens now, and the rest were wrong."""

    sequence: TokenSequence
    count: int


@dataclass(frozen=True, slots=True)
class Pause:
    sequence: TokenSequence


@dataclass(frozen=True, slots=True)
class Release:
    sequence: TokenSequence


@dataclass(frozen=True, slots=True)
class RecordUsage:
    """Note in `footprint` which blocks hold the first `tokens` of the sequence."""

    sequence: TokenSequence
    tokens: int
    footprint: Footprint


@dataclass(frozen=True, slots=True)
class Emit:
    """Pass a delta on to whoever made the call."""

    delta: Delta


@dataclass(frozen=True, slots=True)
class Fail:
    """As raising does, but after the deltas of the tokens that came before the error."""

    error: Exception


@dataclass(frozen=True, slots=True)
class Merged:
    """The token just computed served this many samples more."""

    tokens: int


class Defer(NamedTuple):
    """Run a user's function off the engine's thread, and hand `then` its result back on it."""

    function: Callable[[], Any]
    then: Callable[[Any], "list[Action]"]


@dataclass(frozen=True, slots=True)
class SampleFrom:
    """Sample a token from logits that were read and processed."""

    metadata: SamplingMetadata
    position: int
    sampled: list[int]  # The tokens that penalties count.
    logits: Tensor
    processed: Tensor
    then: Callable[[SampledToken], "list[Action]"]


Action = (
    Run
    | Borrow
    | Follow
    | Return
    | Keep
    | Fork
    | Accept
    | Pause
    | Release
    | RecordUsage
    | Emit
    | Fail
    | Merged
    | Defer
    | SampleFrom
)


class Start(NamedTuple):
    """Tokens that a job goes on from, and the sequence of the branch that has them, if any."""

    tokens: Tokens
    branch: TokenSequence | None = None


# Gives a stand-in for a user's function, which any process may call. The function stays here.
Lend = Callable[[Callable[..., Any]], Callable[..., Any]]


class Job(Request):
    """A call's work for one prompt or branch, which the scheduler sees as one request.

    Only the engine's thread calls it, and its results may be read once it is `done`. A sequence
    whose logits it has been handed goes on running, so the job must lengthen, pause or release
    it. It never calls the engine, and has nothing to clean up.

    With several workers, a job is never started. Each `part` of it is pickled and runs in a worker,
    and the job is handed that part's `report` to `adopt`.
    """

    done = False
    answered = False  # The model has given it something.
    interruptible = False  # It may be aborted, and the weights may change while it runs.
    version = 0  # Of the weights.
    adapter_slot = 0  # Of the LoRA that it began with, which it keeps.
    routes_from: int | None = None  # The first position whose experts it wants to know, if any.

    @property
    def has_drawn(self) -> bool:
        return self.answered

    def start(self) -> list[Action]:
        raise NotImplementedError

    def advance(self, sequence: TokenSequence) -> list[Action]:
        """The sequence's `sample` has ended, or has a token that it streams or must check.

        A sequence with no `sample`, such as a prompt that is to fork, uses the methods below at
        each step: `reads` and `metadata` as that is launched, and `accept` once it is collected.
        """
        raise NotImplementedError

    def reads(self, sequence: TokenSequence) -> Reading | None:
        """What it gets in `accept_rows`, in place of `metadata` and `accept`."""
        return None

    def metadata(self, sequence: TokenSequence, rows: int) -> list[SamplingMetadata]:
        """What to sample from the sequence's next rows of logits, which begin at `first_output`.

        Those of its `draft` come last.
        """
        raise NotImplementedError

    def sampled(self, sequence: TokenSequence) -> list[int]:
        """The sequence's tokens that penalties count."""
        return []

    def accept(self, sequence: TokenSequence, tokens: list[SampledToken]) -> list[Action]:
        """One for each of `metadata`. That may have been asked about later rows meanwhile."""
        raise NotImplementedError

    def accept_rows(self, sequence: TokenSequence, rows: list[Tensor]) -> list[Action]:
        """That of its last token, and then those of its `draft`."""
        raise NotImplementedError

    def note_version(self, version: int) -> None:
        """These weights compute whatever it gets from now on."""
        self.version = version

    def interrupt(self) -> list[Action]:
        """End its samples with what they have. It is `interruptible`, and has no step in flight."""
        raise NotImplementedError

    def abort(self, sequence: TokenSequence) -> list[Action]:
        """A sequence that it borrowed is being freed."""
        self.done = True
        return []

    def starts(self) -> list[Start]:
        """One, unless each of its members has its own."""
        raise NotImplementedError

    def part(self, members: Sequence[int], lend: Lend) -> Self:
        """The job for some of its samples or branches. It is only to be pickled."""
        return self

    def report(self) -> Any:
        """All that is read of it once it is done."""
        raise NotImplementedError

    def adopt(self, members: Sequence[int], report: Any) -> None:
        raise NotImplementedError

    def grown(self, members: Sequence[int]) -> list[Start]:
        """The branches that it has given new tokens, once it is done."""
        return []
