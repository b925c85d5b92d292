"""What the scheduler has decided for one step."""

from dataclasses import dataclass

from kvfork.scheduler.kinds import Copy
from kvfork.scheduler.sequence import Sequence

Chunk = tuple[Sequence, int, int]  # A sequence, and the start and stop of the tokens to compute.
Segment = tuple[int, int, int]  # Tokens, the address of the state before them, and of that after.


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
