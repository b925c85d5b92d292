"""What a job is: it is handed what was drawn, and returns what it wants next."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from kvfork.engine.sequence import TokenSequence
from kvfork.engine.usage import Footprint
from kvfork.outputs import Delta
from kvfork.sampling.draw import Draw, Pick
from kvfork.text.tokens import Tokens


@dataclass(frozen=True, slots=True)
class Run:
    """Compute a new or a paused sequence. The job owns it, and it is released with the job."""

    sequence: TokenSequence


@dataclass(frozen=True, slots=True)
class Borrow:
    """Run a sequence that outlives the job, from `tokens`. Undoing the job returns it to those."""

    sequence: TokenSequence
    tokens: Tokens


@dataclass(frozen=True, slots=True)
class Follow:
    """Borrow a sequence as `before`, and give it `tokens`, all but one of them from `leader`."""

    leader: TokenSequence
    sequence: TokenSequence
    before: Tokens
    tokens: Tokens
    run: bool  # Or else it stays idle.


@dataclass(frozen=True, slots=True)
class Return:
    """A borrowed sequence has had its turn."""

    sequence: TokenSequence


@dataclass(frozen=True, slots=True)
class Fork:
    """Give new sequences the cache that they have in common with `parent`, and run them."""

    parent: TokenSequence
    children: Sequence[TokenSequence]


@dataclass(frozen=True, slots=True)
class Pause:
    sequence: TokenSequence


@dataclass(frozen=True, slots=True)
class Release:
    sequence: TokenSequence


@dataclass(frozen=True, slots=True)
class Count:
    """Note in `footprint` which blocks the sequence holds."""

    sequence: TokenSequence
    footprint: Footprint


@dataclass(frozen=True, slots=True)
class Emit:
    """Pass a delta on to whoever made the call."""

    delta: Delta


@dataclass(frozen=True, slots=True)
class Merged:
    """The token just computed served this many samples more."""

    tokens: int


Action = Run | Borrow | Follow | Return | Fork | Pause | Release | Count | Emit | Merged
Reading = Literal["logits", "hidden"]


class Job:
    """Only the engine's thread calls it. Its results may be read once it is `done`.

    A sequence whose logits it has been handed goes on running, so the job must lengthen it, pause
    it or release it. It never calls the engine, and has nothing to clean up.
    """

    width = 1  # The sequences that it is going to run side by side.
    reads: Reading | None = None  # What it gets in `accept_row`, in place of `draws` and `accept`.
    done = False

    def start(self) -> list[Action]:
        raise NotImplementedError

    def draws(self, sequence: TokenSequence, rows: range) -> list[Draw]:
        """What to draw from the logits of `sequence`, from `reusable` on, which are in `rows`."""
        raise NotImplementedError

    def accept(self, sequence: TokenSequence, picks: list[Pick]) -> list[Action]:
        raise NotImplementedError

    def accept_row(self, sequence: TokenSequence, row: Tensor) -> list[Action]:
        raise NotImplementedError

    def abort(self, sequence: TokenSequence) -> list[Action]:
        """A sequence that it borrowed is being freed."""
        self.done = True
        return []
