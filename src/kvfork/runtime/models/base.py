"""The interface of a model."""

from collections.abc import Iterable
from typing import Protocol

import torch

from kvfork.runtime.batch import Batch


class Model(Protocol):
    def load(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Copy in weights, named as transformers names them, whose shapes have been checked."""

    def forward(self, batch: Batch) -> None:
        """Write the batch's cache, and keep the final states of its output rows."""

    def logits(self, first: int, count: int) -> torch.Tensor:
        """Of some output rows of the last batch. The next call may overwrite them."""
