"""LoRAs on a device, beside the weights that they adapt."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvfork.backends.batch import Batch, Ints
from kvfork.backends.devices import upload
from kvfork.models.lora import ADAPTER_SLOTS, Factors

RANK_TILE = 16  # Ranks are padded to a multiple.


@dataclass(eq=False)
class LowRanks:
    """Each slot's A and B for one product. Fused matrices have their ranks end to end."""

    outputs: int
    inputs: int
    by_slot: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    widest: int = 0  # Of all ranks so far.
    table: Tensor | None = None  # For kernels, by slot: the addresses of A and B, and the rank.


@dataclass(frozen=True)
class AdaptedRows:
    slots: Tensor  # Of each row's adapter. Padding has -1.
    listed: Ints | None = None  # The same on the host, unless a CUDA graph reads them.
    outputs: Ints | None = None

    @classmethod
    def of(cls, batch: Batch, device: torch.device) -> "AdaptedRows | None":
        slots = batch.row_adapters()
        return None if slots is None else cls(upload(slots, device), slots, batch.output_rows())

    def of_outputs(self, outputs: Tensor) -> "AdaptedRows":
        listed = None if self.listed is None else self.listed[self.outputs]
        return AdaptedRows(self.slots.index_select(0, outputs), listed)

    def add(self, out: Tensor, x: Tensor, own: LowRanks) -> Tensor:
        """In float32, since an `out` of 16 bits would round a small change away."""
        for slot in self._rows.keys() & own.by_slot.keys():
            (a, b), rows, out = own.by_slot[slot], self._rows[slot], out.float()
            out.index_add_(0, rows, x.index_select(0, rows).float() @ a.float().T @ b.float().T)
        return out

    @cached_property
    def _rows(self) -> dict[int, Tensor]:
        assert self.listed is not None
        return {
            slot: upload(np.flatnonzero(self.listed == slot), self.slots.device)
            for slot in np.unique(self.listed).tolist()
        }


class _Target(NamedTuple):
    product: LowRanks
    first_output: int


class AdapterStore:
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._products: list[LowRanks] = []
        self._targets: dict[Hashable, _Target] = {}
        self._tables: Tensor | None = None
        self.widths = 0  # It changes whenever a product's kernels need more room.

    def product(self, parts: Mapping[Any, int], inputs: int) -> LowRanks:
        """`parts` has the outputs of each matrix, under the key that adapters have for it."""
        self._products.append(product := LowRanks(0, inputs))
        for key, outputs in parts.items():
            self._targets[key] = _Target(product, product.outputs)
            product.outputs += outputs
        return product

    @torch.inference_mode()
    def set(self, slot: int, adapter: Mapping[Any, Factors]) -> None:
        parts = defaultdict[LowRanks, list[tuple[int, Factors]]](list)
        for key, factors in adapter.items():
            product, first = self._targets[key]
            parts[product].append((first, factors))
        new = {product: self._joined(product, some) for product, some in parts.items()}
        if self._tables is None:
            size = len(self._products), ADAPTER_SLOTS, 3
            self._tables = torch.zeros(size, dtype=torch.int64, device=self._device)
        entries = np.zeros((len(self._products), 3), np.int64)
        for index, product in enumerate(self._products):
            product.by_slot.pop(slot, None)
            if product in new:
                a, b = product.by_slot[slot] = new[product]
                entries[index] = a.data_ptr(), b.data_ptr(), len(a)
                product.widest, product.table = max(product.widest, len(a)), self._tables[index]
        self._tables[:, slot] = upload(entries, self._device)
        self.widths = sum(product.widest for product in self._products)

    def _joined(self, product: LowRanks, parts: list[tuple[int, Factors]]) -> tuple[Tensor, Tensor]:
        rank = sum(len(factors.a) for _, factors in parts)
        rank, done = rank + -rank % RANK_TILE, 0
        a = torch.zeros((rank, product.inputs), dtype=self._dtype)
        # A young B is below the range of float16.
        b = a.new_zeros((product.outputs, rank), dtype=torch.bfloat16 if a.itemsize == 2 else None)
        for first, factors in sorted(parts, key=lambda part: part[0]):
            own = slice(done, done := done + len(factors.a))
            a[own], b[first : first + len(factors.b), own] = factors.a, factors.b * factors.scale
        return a.to(self._device), b.to(self._device)
