"""Runs one batch through a model and draws its tokens."""

from bisect import bisect_left
from dataclasses import dataclass

import torch

from kvfork.core.step import Copy
from kvfork.runtime.backends.base import Backend
from kvfork.runtime.batch import Batch, Draw, Pick
from kvfork.runtime.models.base import Model

# Logits are made this many rows at a time: a whole step's would take hundreds of megabytes.
LOGIT_ROWS = 64


@dataclass
class Runner:
    model: Model
    backend: Backend

    @torch.inference_mode()
    def run(self, copies: list[Copy], batch: Batch, draws: list[Draw]) -> list[Pick]:
        """`draws` are in the order of their rows, which count the batch's output rows."""
        if copies:
            self.backend.copy_blocks(copies)
        self.model.forward(batch)
        picks: list[Pick] = []
        rows = draws[-1].row + 1 if draws else 0
        for first in range(0, rows, LOGIT_ROWS):
            count = min(LOGIT_ROWS, rows - first)
            some = draws[len(picks) : bisect_left(draws, first + count, key=lambda draw: draw.row)]
            if first:
                some = [draw._replace(row=draw.row - first) for draw in some]
            picks += self.backend.sample(self.model.logits(first, count), some)
        return picks
