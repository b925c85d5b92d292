"""A step as arrays: what crosses from the engine to a backend."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from kvfork.core.cache.kinds import Kind

Ints = NDArray[np.int32]


@dataclass(frozen=True)
class Batch:
    """One step's tokens, a row each, chunk after chunk."""

    tokens: Ints
    # For each chunk: its first position, its rows, and how many of the last of them need logits.
    chunks: Ints
    # The chunks' block tables end to end, each as long as its tokens need.
    tables: Ints
    # With two kinds of cache, tables only say who shares what. These give the slot of each of
    # their entries. For a block that no window covers, that is any slot, which may hold anything.
    slots: dict[Kind, Ints] = field(default_factory=dict)
    # With recurrent layers, the rows in order, cut within chunks. For each segment: its rows, the
    # slot of the state before them, and of the state after them. Before position 0 a state is
    # zero, whatever its slot holds. A chunk's segments run in order, since each reads what the last
    # wrote, and perhaps in place. No chunk writes a state that another reads.
    segments: Ints | None = None

    def slots_of(self, kind: Kind) -> Ints:
        return self.slots.get(kind, self.tables)

    def positions(self) -> Ints:
        starts, counts, _ = self.chunks.T
        offsets = starts - (counts.cumsum() - counts)
        return np.asarray(np.arange(len(self.tokens)) + offsets.repeat(counts), np.int32)

    def output_rows(self) -> Ints:
        starts, counts, outputs = self.chunks.T
        wanted = self.positions() >= (starts + counts - outputs).repeat(counts)
        return np.flatnonzero(wanted).astype(np.int32)

    @property
    def decodes(self) -> bool:
        """Each chunk is one row, which needs logits."""
        return bool((self.chunks[:, 1:] == 1).all())

    def table_lengths(self, block_size: int) -> Ints:
        return np.asarray(-(-(self.chunks[:, 0] + self.chunks[:, 1]) // block_size), np.int32)
