"""What crosses from the engine to a backend: plain arrays, with no tensor and no function."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from kvfork.scheduler.kinds import Copy
from kvfork.scheduler.shared_runs import Ints as Ints
from kvfork.scheduler.shared_runs import SharedRuns, ranges

Reading = Literal["logits", "hidden"]


@dataclass(frozen=True)
class Batch:
    """One step's tokens, a row each, chunk after chunk."""

    # The vocabulary's size plus a slot is a placeholder, for the token last sampled in that slot.
    tokens: Ints
    # For each chunk: its first position, its rows, and how many of the last of them need logits.
    chunks: Ints
    runs: SharedRuns
    # With recurrent layers, the rows in order, cut within chunks. For each segment: its rows, the
    # address of the state before them, and of the state after them. Before position 0 a state is
    # zero, whatever lies there. A chunk's segments run in order, since each reads what the last
    # wrote, and perhaps in place. No chunk writes a state that another reads.
    segments: Ints | None = None
    adapters: Ints | None = None  # The slot of each chunk's LoRA, if any has one. It may be empty.
    routed: bool = False  # Every row is to choose its experts, in the last layers too.

    def positions(self) -> Ints:
        return ranges(self.chunks[:, 0], self.chunks[:, 1]).astype(np.int32)

    def row_adapters(self) -> Ints | None:
        return None if self.adapters is None else self.adapters.repeat(self.chunks[:, 1])

    def output_rows(self) -> Ints:
        _, counts, outputs = self.chunks.T
        return ranges(counts.cumsum() - outputs, outputs).astype(np.int32)

    @property
    def decodes(self) -> bool:
        """Each chunk is one row."""
        return len(self.tokens) == len(self.chunks)


@dataclass(frozen=True)
class SamplerInput:
    """The tokens to sample, and what is new to the slots: see `slots.py`."""

    # For each token: its slot, or `~i` for the i-th of `records`; its output row; its position.
    # They are in the order of their rows.
    wanted: Ints
    records: np.ndarray  # One that names a slot stays there.
    # By the row of its table: new biases and masks, and the tokens that a slot's counts begin with.
    biases: dict[int, np.ndarray] = field(default_factory=dict)
    masks: dict[int, np.ndarray] = field(default_factory=dict)
    counted: dict[int, np.ndarray] = field(default_factory=dict)
    # Of some of those slots: the one whose counts, as they were before the step, it has as well.
    origins: dict[int, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Step:
    """Make the copies, run the batch, and then sample and read from its output rows."""

    copies: list[Copy]
    batch: Batch
    sampling: SamplerInput
    reads: dict[Reading, list[int]] = field(default_factory=dict)  # Rows that are wanted whole.
