"""What crosses from the engine to a model and a backend, and back."""

from dataclasses import dataclass
from typing import NamedTuple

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


class Edits(NamedTuple):
    """Changes to the logits of some distinct tokens."""

    tokens: Ints
    # Three rows: a bias to add, then the repetition penalty to apply, then an amount to add.
    values: NDArray[np.float32]


class Draw(NamedTuple):
    """One token to draw from, or to score on, a row of logits."""

    row: int
    uniform: float = 0.0  # The token is where the cumulative distribution, by id, passes this.
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    top_logprobs: int = 0
    raw: bool = True  # Report the model's logprobs, not those of what was drawn from.
    token: int | None = None  # Score this token instead of drawing one.
    edits: Edits | None = None


# The token, its logprob (NaN if the logits were not numbers), and the likeliest tokens with theirs.
Pick = tuple[int, float, list[tuple[int, float]]]
