"""The frozen record of one step."""

from dataclasses import dataclass

from kvfork.core.sequence import Sequence

Copy = tuple[int, int]  # Source block, target block.
Chunk = tuple[Sequence, int, int]  # A sequence, and the start and stop of the tokens to compute.


@dataclass(frozen=True, slots=True)
class Step:
    """Make the copies in order, then compute the chunks.

    In each layer, all chunks write before any reads: a chunk may attend to blocks that another
    chunk of the step fills. Which chunks share blocks follows from their tables, so only a
    runner that attends pays for finding out.
    """

    copies: list[Copy]
    chunks: list[Chunk]
