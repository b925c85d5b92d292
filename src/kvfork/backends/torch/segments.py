"""Stacks a step's segments, so that recurrent layers take many sequences at once."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvfork.backends.batch import Batch
from kvfork.backends.devices import upload
from kvfork.scheduler.shared_runs import firsts

MAX_STACKED = 128  # Bounds the states that are gathered at a time, each of some megabytes.


@dataclass(frozen=True)
class Segments:
    """For PyTorch's operators they are of different chunks, and of about one length."""

    firsts: Tensor  # Its first row.
    lengths: Tensor
    positions: Tensor  # Of its first row.
    sources: Tensor
    targets: Tensor
    counts: Tensor  # For the first of a chunk, that chunk's segments. Otherwise 0.
    longest: int
    owners: Tensor | None = None  # Only for kernels: for each row, its chunk's first segment.

    def read(self, states: Tensor) -> Tensor:
        fresh = (self.positions == 0).view(-1, *[1] * (states.ndim - 1))
        return states.index_select(0, self.sources).masked_fill_(fresh, 0)

    def gather(self, x: Tensor) -> Tensor:
        """From [row, ...] to [segment, token, ...], with zeros after each segment's end."""
        rows, past_end = self._rows()
        return x[rows].masked_fill_(past_end.view(*rows.shape, *[1] * (x.ndim - 1)), 0)

    def scatter(self, stacked: Tensor, out: Tensor) -> None:
        """The way back. Padding writes a segment's last row again, which needs no mask."""
        rows, _ = self._rows()
        segments = torch.arange(len(rows), device=rows.device)[:, None]
        out[rows] = stacked[segments, rows - self.firsts[:, None]]

    def _rows(self) -> tuple[Tensor, Tensor]:
        tokens, lengths = (
            torch.arange(self.longest, device=self.firsts.device),
            self.lengths[:, None],
        )
        return self.firsts[:, None] + tokens.minimum(lengths - 1), tokens >= lengths


def describe(batch: Batch) -> np.ndarray:
    """The fields of `Segments`, for all of a batch's: [field, segment]."""
    assert batch.segments is not None, "recurrent layers need segments"
    lengths, sources, targets = batch.segments.astype(np.int64).T
    rows, counts = firsts(lengths), np.zeros_like(lengths)
    of_chunks = np.diff(rows.searchsorted(batch.chunks[:, 1].cumsum()), prepend=0)
    counts[firsts(of_chunks)] = of_chunks
    return np.stack([rows, lengths, batch.positions()[rows], sources, targets, counts])


def stack_segments(batch: Batch, device: torch.device) -> list[Segments]:
    """In the order to run them: every chunk's first segment comes before any second."""
    fields, ends = describe(batch), batch.chunks[:, 1].cumsum()
    chunks = ends.searchsorted(fields[0], "right")
    turns = np.arange(len(chunks)) - chunks.searchsorted(chunks)
    alike = defaultdict(list)
    for segment, (turn, length) in enumerate(zip(turns.tolist(), fields[1].tolist(), strict=True)):
        alike[turn, (length - 1).bit_length()].append(segment)
    stacks = []
    for _, segments in sorted(alike.items()):
        for first in range(0, len(segments), MAX_STACKED):
            some = fields.take(segments[first : first + MAX_STACKED], 1)
            stacks.append(segments_of(upload(some, device), int(some[1].max())))
    return stacks


def segments_of(fields: Tensor, longest: int, owners: Tensor | None = None) -> Segments:
    firsts, lengths, positions, sources, targets, counts = fields.unbind()
    return Segments(firsts, lengths, positions, sources, targets, counts, longest, owners)
