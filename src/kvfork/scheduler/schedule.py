"""What the scheduler has decided for one step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from kvfork.scheduler.kinds import Copy
from kvfork.scheduler.sequence import Sequence

Chunk = tuple[Sequence, int, int]  # A sequence, and the start and stop of the tokens to compute.
Segment = tuple[int, int, int]  # Tokens, the address of the state before them, and of that after.


class Room(NamedTuple):
    """What a step leaves for drafts."""

    rows: int  # That it has.
    spare: int  # That it may have besides.
    queued: bool  # Sequences wait for their turn, so one that ends sooner makes way for another.


# Returns the numbers of some chunks that only decode, each with how many drafts it would run.
Propose = Callable[[list[Chunk], Room], list[tuple[int, int]]]


@dataclass(frozen=True, slots=True)
class Schedule:
    """Make the copies in order, then compute the chunks.

    In each layer, all chunks write before any reads: a chunk may attend to blocks that another
    chunk of the step fills.
    """

    copies: list[Copy]
    chunks: list[Chunk]
    # With recurrent layers: the chunks in order, each cut wherever a state is to be kept.
    segments: list[Segment] | None = None
