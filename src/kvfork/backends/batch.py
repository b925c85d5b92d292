"""A step as arrays: what crosses from the engine to a backend."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]


@dataclass(frozen=True)
class Batch:
    """One step's tokens, a row each, chunk after chunk."""

    tokens: Ints
    # For each chunk: its first position, its rows, and how many of the last of them need logits.
    chunks: Ints
    # The chunks' block tables end to end, each as long as its tokens need.
    tables: Ints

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
