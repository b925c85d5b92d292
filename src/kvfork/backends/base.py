"""The interfaces of a backend, and of a model that keeps its cache in one."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from kvfork.backends.batch import Batch, Ints
from kvfork.backends.layout import CacheShape
from kvfork.backends.records import Records
from kvfork.backends.slots import Array, SlotTables
from kvfork.models.lora import Placed
from kvfork.models.pieces import Piece
from kvfork.scheduler.kinds import Copy, Kind


@dataclass(frozen=True)
class AttentionParams:
    """How one layer scores a query against the keys."""

    scale: float
    window: int | None = None  # Keys that a query sees, its own included.
    softcap: float | None = None


class Backend(Protocol):
    """Owns the cache. It prepares once per step, and attends once per layer."""

    name: str
    arithmetic: str  # Two backends with the same one compute the same cache.
    shape: CacheShape
    device: torch.device
    overlaps: bool  # Its calls only queue work, so the host is free meanwhile.
    batch_invariant: bool  # With a native family, a row's bits do not depend on the other rows.
    orders_ties: bool  # Of equally likely tokens, `sample` lists the lower id first.

    def copy_blocks(self, copies: list[Copy]) -> None:
        """Make the copies as if in order."""

    def record_bytes(self, kind: Kind) -> int:
        """It does not depend on the block size. It is 0 for a kind that no layer has."""

    def read(self, kind: Kind, addresses: Ints, offsets: Ints) -> Records:
        """Of the token at each offset of the block at each address. A state's offset is ignored."""

    def write(self, kind: Kind, addresses: Ints, offsets: Ints, records: Records) -> None: ...

    def release(self) -> None:
        """Give the cache's memory back until the next step. What the blocks held is gone."""

    def prepare(self, batch: Batch) -> None: ...

    def attend(
        self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, params: AttentionParams
    ) -> torch.Tensor:
        """Write `k` and `v` to the cache, then attend. All are [row, head, head size]."""

    def slot_tables(self, vocab: int) -> SlotTables: ...

    def sample(
        self,
        logits: torch.Tensor,
        records: np.ndarray,
        slots: SlotTables,
        processed: torch.Tensor | None = None,
    ) -> Array:
        """For each record, pairs of a token and its logprob: the sampled one, then the likeliest.

        If any record asks for `Measures`, two more pairs end with those and a zero.

            [token, logprob] [likeliest, logprob] ... [sampling logprob, entropy] [confidence, 0]

        It has the slots keep the tokens. `processed` has logits for each record, which are edited
        and sampled from in place of its row's.
        """


class Model(Protocol):
    """A backend's decoder for a spec, or the transformers fallback."""

    vocab: int

    def load(self, pieces: Iterable[Piece]) -> None:
        """Copy in some of the weights, whose names and shapes have been checked."""

    def release(self) -> None:
        """Give the matrices' memory back. It does not run again before all have been loaded."""

    def set_adapter(self, slot: int, adapter: Placed) -> None:
        """Copy in a LoRA that has been checked, or none. If that fails, the slot is as it was."""

    def forward(self, batch: Batch, tokens: Array | None = None) -> None:
        """Write the batch's cache, and keep the final states of its output rows.

        `tokens` are the batch's with the placeholders filled in, where the backend keeps slots.
        """

    def logits(self, first: int, count: int) -> torch.Tensor:
        """Of some output rows of the last batch. The next call may overwrite them."""

    def routes(self) -> Array:
        """Of a `routed` batch: [row, layer, rank], the likeliest expert first, or zeros if none."""

    def hidden(self, first: int, count: int) -> torch.Tensor:
        """The states of some output rows after the final norm, in float32."""
