"""The interface of a backend."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch

from kvfork.core.step import Copy
from kvfork.runtime.batch import Batch, Draw, Pick


@dataclass(frozen=True)
class CacheShape:
    layers: int
    kv_heads: int
    head_size: int
    num_blocks: int
    block_size: int
    dtype: torch.dtype


@dataclass(frozen=True)
class Scoring:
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

    def release(self) -> None:
        """Give the cache's memory back until the next step. What the blocks held is gone."""

    def prepare(self, batch: Batch) -> None: ...

    def attend(
        self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        """Write `k` and `v` to the cache, then attend. All are [row, head, head size]."""

    def sample(self, logits: torch.Tensor, draws: list[Draw]) -> list[Pick]: ...


@runtime_checkable
class DeviceBackend(Backend, Protocol):
    """One that queues its work."""

    blocks: int  # The pool's, then any spare ones.

    def launch(self, logits: torch.Tensor, draws: list[Draw]) -> list[torch.Tensor]:
        """Queue the draws, for `sampler.collect`."""
