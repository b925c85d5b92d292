"""The interfaces of a backend, and of a model that keeps its cache in one."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import torch

from kvfork.backends.batch import Batch, Ints
from kvfork.backends.layout import CacheShape
from kvfork.backends.records import Records
from kvfork.core.cache.kinds import Kind
from kvfork.core.step import Copy
from kvfork.models.pieces import Piece
from kvfork.sampling.draw import Draw, Pick


@dataclass(frozen=True)
class AttentionParams:
    """How one layer scores a query against the keys."""

    scale: float
    window: int | None = None  # Keys that a query sees, its own included.
    softcap: float | None = None


class Backend(Protocol):
    """Owns the cache. It prepares once per step, and attends once per layer."""

    name: str
    shape: CacheShape
    device: torch.device

    def copy_blocks(self, copies: list[Copy]) -> None:
        """Make the copies as if in order."""

    def record_bytes(self, kind: Kind) -> int:
        """It does not depend on the block size. It is 0 for a kind that no layer has."""

    def read(self, kind: Kind, slots: Ints, offsets: Ints) -> Records:
        """Of the token at each offset of the block in each slot. A state's offset is ignored."""

    def write(self, kind: Kind, slots: Ints, offsets: Ints, records: Records) -> None: ...

    def release(self) -> None:
        """Give the cache's memory back until the next step. What the blocks held is gone."""

    def prepare(self, batch: Batch) -> None: ...

    def attend(
        self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, params: AttentionParams
    ) -> torch.Tensor:
        """Write `k` and `v` to the cache, then attend. All are [row, head, head size]."""

    def sample(self, logits: torch.Tensor, draws: list[Draw]) -> list[Pick]: ...


class Model(Protocol):
    """A backend's decoder for a spec, or the adapter."""

    def load(self, pieces: Iterable[Piece]) -> None:
        """Copy in some of the weights, whose names and shapes have been checked."""

    def forward(self, batch: Batch) -> None:
        """Write the batch's cache, and keep the final states of its output rows."""

    def logits(self, first: int, count: int) -> torch.Tensor:
        """Of some output rows of the last batch. The next call may overwrite them."""

    def hidden(self, first: int, count: int) -> torch.Tensor:
        """The same rows' states after the final norm, in float32."""
