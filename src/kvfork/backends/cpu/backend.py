"""The C++ kernels as a backend."""

import os
from importlib import import_module
from typing import Any

import numpy as np
import torch

from kvfork.backends.base import AttentionParams
from kvfork.backends.batch import Batch, Ints
from kvfork.backends.cpu.fields import layout_fields
from kvfork.backends.layout import CacheShape
from kvfork.backends.machine import default_threads
from kvfork.backends.records import Records, check_records
from kvfork.backends.slots import SlotTables
from kvfork.sampling.metadata import COLUMNS, MEASURE_PAIRS, table_of
from kvfork.scheduler.kinds import Copy, Kind

PANEL = 16  # `kPanel`: `csrc/cache.h` pads each head to a multiple of it.
_NO_ADDRESSES, _NO_SEGMENTS = np.empty(0, np.int32), np.empty((0, 3), np.int32)


def instruction_sets() -> list[str]:
    """Those that are built and that this processor runs, the best first; or `KVFORK_ISA`."""
    try:
        found: list[str] = import_module("kvfork._kernels.processor").instruction_sets()
    except ModuleNotFoundError:
        return []
    chosen = os.environ.get("KVFORK_ISA", "").strip().lower()
    if chosen and chosen not in found:
        raise ValueError(f"KVFORK_ISA is {chosen!r}, but this processor runs {', '.join(found)}")
    return sorted(found, key=lambda name: name != chosen)


def as_floats(tensor: torch.Tensor) -> Any:
    return tensor.detach().to("cpu", torch.float32).contiguous().numpy()


class NativeBackend:
    overlaps = False
    batch_invariant = orders_ties = True

    def __init__(self, shape: CacheShape, isa: str, threads: int | None = None) -> None:
        self.name = self.arithmetic = f"native-{isa}"
        self.shape = shape
        self.device = torch.device("cpu")
        self.kernels = import_module(f"kvfork._kernels.{isa.replace('-', '_')}")
        self.threads = self.kernels.Threads(threads or default_threads())
        try:
            self.cache = self.kernels.Cache(layout_fields(shape, shape.layout(PANEL)))
        except MemoryError:
            raise MemoryError(f"cannot reserve a pool of {shape.num_blocks:,} blocks") from None
        self._attention: Any = None
        self._samplers: Any = None

    def copy_blocks(self, copies: list[Copy]) -> None:
        self.cache.copy(self.threads, np.array(copies, np.int32))

    def record_bytes(self, kind: Kind) -> int:
        return int(self._records(kind).bytes)

    def read(self, kind: Kind, addresses: Ints, offsets: Ints) -> Records:
        records = np.empty((len(addresses), self.record_bytes(kind)), np.uint8)
        self._records(kind).read(self.threads, addresses, offsets, records)
        return records

    def write(self, kind: Kind, addresses: Ints, offsets: Ints, records: Records) -> None:
        check_records(records, len(addresses), self.record_bytes(kind))
        self._records(kind).write(self.threads, addresses, offsets, records)

    def release(self) -> None:
        self.cache.release()

    def convert(self, batch: Batch) -> Any:
        return self.kernels.Batch(
            self.cache,
            chunks=batch.chunks,
            runs=batch.runs.table,
            holders=batch.runs.holders,
            full_addresses=batch.runs.addresses.get(Kind.FULL, _NO_ADDRESSES),
            window_addresses=batch.runs.addresses.get(Kind.WINDOW, _NO_ADDRESSES),
            segments=_NO_SEGMENTS if batch.segments is None else batch.segments,
            adapters=_NO_ADDRESSES if batch.adapters is None else batch.adapters,
        )

    def prepare(self, batch: Batch) -> None:
        self._attention = self.kernels.Attention(self.threads, self.convert(batch))

    def attend(
        self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, params: AttentionParams
    ) -> torch.Tensor:
        out = torch.empty(q.shape, dtype=torch.float32)
        self._attention.attend(
            layer,
            *map(as_floats, (q, k, v)),
            out.numpy(),
            scale=params.scale,
            softcap=params.softcap or 0.0,
            window=params.window or 0,
        )
        return out.to(q.dtype)

    def slot_tables(self, vocab: int) -> SlotTables:
        self._samplers = self.kernels.Samplers(self.threads, vocab)
        return SlotTables(vocab, None)

    def sample(
        self,
        logits: torch.Tensor,
        records: np.ndarray,
        slots: SlotTables,
        processed: torch.Tensor | None = None,
    ) -> np.ndarray:
        top, measured = int(max(records["top_logprobs"].tolist())), records["measures"].any()
        out = np.empty((records.size, 1 + top + MEASURE_PAIRS * measured, 2))
        self._samplers.sample(
            logits.contiguous().numpy(), table_of(records), COLUMNS, slots.biases, slots.masks,
            slots.counts, None if processed is None else as_floats(processed), top, out,
        )  # fmt: skip
        if (counting := slots.counts.shape[0] > 1) or slots.keeps_tokens:
            own, tokens, counts = np.array([records["slot"], out[:, 0, 0], records["counts"]], int)
            slots.keep(own, tokens, counts if counting else None)
        return out

    def _records(self, kind: Kind) -> Any:
        return self.kernels.Records(self.cache, kind.value)
