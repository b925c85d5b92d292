"""The frozen record of one step."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kvfork.core.cache.kinds import Kind
from kvfork.core.sequence import Sequence

if TYPE_CHECKING:
    from kvfork.core.cache.arena import Lane

Copy = tuple[Kind, int, int]  # Its source and its target, as slots of that kind.
Chunk = tuple[Sequence, int, int]  # A sequence, and the start and stop of the tokens to compute.
Segment = tuple[int, int, int]  # Tokens, the slot of the state before them, and of that after.


@dataclass(frozen=True, slots=True)
class Step:
    """Make the copies in order, then compute the chunks.

    In each layer, all chunks write before any reads: a chunk may attend to blocks that another
    chunk of the step fills. Which chunks share blocks follows from their tables, so only a
    runner that attends pays for finding out.
    """

    copies: list[Copy]
    chunks: list[Chunk]
    # With recurrent layers: the chunks in order, each cut wherever a state is to be kept.
    segments: list[Segment] = field(default_factory=list)
    # With two kinds of cache: where the blocks of each kind lie. Otherwise an id is a slot.
    lanes: Mapping[Kind, "Lane"] = field(default_factory=dict)
