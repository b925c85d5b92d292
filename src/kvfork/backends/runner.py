"""Runs one batch through a model and draws its tokens."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvfork.backends.base import Backend, Model
from kvfork.backends.batch import Batch, Ints
from kvfork.backends.devices import selected, upload, use_threads
from kvfork.backends.records import Records
from kvfork.core.cache.kinds import Kind
from kvfork.core.step import Copy
from kvfork.sampling.draw import Draw, Pick

# Logits are made this many rows at a time: a whole step's would take hundreds of megabytes.
# A GPU takes more, since each round reads the whole head.
CPU_LOGIT_ROWS, GPU_LOGIT_ROWS = 64, 256


@dataclass
class Runner:
    """Any thread may call it, one at a time."""

    model: Model
    backend: Backend
    torch_threads: int | None = None  # None leaves PyTorch's count alone.
    uses_torch: bool = True  # False if a step runs no PyTorch operator.

    def run(self, copies: list[Copy], batch: Batch, draws: list[Draw]) -> list[Pick]:
        """`draws` are in the order of their rows, which count the batch's output rows."""
        with self._on_this_thread():
            self._forward(copies, batch)
            picks: list[Pick] = []
            for logits, some in self._logits_for(draws):
                picks += self.backend.sample(logits, some)
            return picks

    def logits(self, rows: list[int]) -> list[Tensor]:
        """Float32 copies of the logits of some output rows, ascending, of the last batch."""
        found: list[Tensor] = []
        with self._on_this_thread():
            for logits, some in self._logits_for([Draw(row) for row in rows]):
                places = upload(np.array([draw.row for draw in some], np.int64), logits.device)
                found += logits.index_select(0, places).float().unbind()
        return found

    def hidden(self, rows: list[int]) -> list[Tensor]:
        """Float32 copies of the same rows' states after the final norm."""
        with self._on_this_thread():
            return [self.model.hidden(row, 1)[0].clone() for row in rows]

    def copy(self, copies: list[Copy]) -> None:
        if copies:
            with self._on_this_thread():
                self.backend.copy_blocks(copies)

    def read(self, kind: Kind, slots: Ints, offsets: Ints) -> Records:
        with self._on_this_thread():
            return self.backend.read(kind, slots, offsets)

    def write(self, kind: Kind, slots: Ints, offsets: Ints, records: Records) -> None:
        with self._on_this_thread():
            self.backend.write(kind, slots, offsets, records)

    @contextmanager
    def _on_this_thread(self) -> Iterator[None]:
        """PyTorch keeps all three for each thread, so none can be set once at load."""
        use_threads(self.torch_threads)
        with torch.inference_mode(), selected(self.backend.device):
            yield

    def _forward(self, copies: list[Copy], batch: Batch) -> None:
        if copies:
            self.backend.copy_blocks(copies)
        self.model.forward(batch)

    def _logits_for(self, draws: list[Draw]) -> Iterator[tuple[Tensor, list[Draw]]]:
        """A few rows of logits at a time, each with its draws, renumbered to those rows."""
        most = CPU_LOGIT_ROWS if self.backend.device.type == "cpu" else GPU_LOGIT_ROWS
        done = 0
        while done < len(draws):
            first = draws[done].row
            end = bisect_left(draws, first + most, key=lambda draw: draw.row)
            some, done = draws[done:end], end
            if first:
                some = [draw._replace(row=draw.row - first) for draw in some]
            logits = self.model.logits(first, some[-1].row + 1)
            if not any(draw.process for draw in some):
                yield logits, some
                continue
            for at in range(0, len(some), most):  # Each makes a row, and a row has many draws.
                yield logits, [_processed(draw, logits) for draw in some[at : at + most]]


def _processed(draw: Draw, logits: Tensor) -> Draw:
    return draw._replace(processed=draw.process(logits[draw.row])) if draw.process else draw
