"""Gives samples their slots, and biases and masks their rows, in the tables of `backends/slots.py`.

Nothing is ever given back. What a step does not use may be taken, and is sent again when needed.
"""

from array import array
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from kvfork.backends.batch import SamplerInput
from kvfork.sampling.metadata import RECORD, SamplingMetadata, record_of
from kvfork.sampling.sample import Sample


class _Rows:
    """Of one table. Row 0 stands for none."""

    def __init__(self) -> None:
        self.size = 1
        self._free: list[int] | None = None

    def take(self, used: Iterable[int]) -> int:
        """One that was not `used` when the step first asked, the lowest first."""
        if self._free is None:
            self._free = sorted(set(range(1, self.size)).difference(used), reverse=True)
        if self._free:
            return self._free.pop()
        self.size += 1
        return self.size - 1

    def end_step(self) -> None:
        self._free = None


class _Arrays(_Rows):
    """They never change, so each is known by its identity."""

    def __init__(self) -> None:
        super().__init__()
        self.new: dict[int, np.ndarray] = {}
        self.of_slots: dict[int, tuple[int, ...]] = {}
        self._arrays: dict[int, np.ndarray] = {}
        self._rows: dict[int, int] = {}
        self._used: set[int] = set()

    def row(self, values: np.ndarray) -> int:
        row = self._rows.get(id(values), 0)
        if not row:
            while (row := self.take(chain.from_iterable(self.of_slots.values()))) in self._used:
                pass
            self._rows.pop(id(self._arrays.get(row)), None)
            self._rows[id(values)], self._arrays[row], self.new[row] = row, values, values
        self._used.add(row)
        return row

    def end_step(self) -> None:
        super().end_step()
        self.new, self._used = {}, set()


class Slots:
    """A step is `begin`, then `start` and `transient` for what is new, and then `end`."""

    def __init__(self) -> None:
        self._slots, self._biases, self._masks = _Rows(), _Arrays(), _Arrays()
        self._samples: dict[int, Sample] = {}
        self._running: list[Sample | None] = []
        self._records: list[tuple[object, ...]] = []
        # New counts by slot: those that another slot has, or that none does, and some tokens more.
        self._counted: dict[int, tuple[int, list[int]]] = {}

    def begin(self, running: list[Sample | None]) -> None:
        """These keep the slots that they have."""
        self._running = running

    def start(self, sample: Sample) -> None:
        """Give it a slot, or bring its slot's record up to date."""
        metadata = sample.metadata()
        penalised = metadata.penalised
        if not sample.slot:
            sample.slot = self._take((0, sample.tokens) if penalised else None)
            self._samples[sample.slot] = sample
        arrays = self._arrays(metadata)
        self._biases.of_slots[sample.slot], self._masks.of_slots[sample.slot] = (
            arrays[:1],
            arrays[1:],
        )
        self._records += [record_of(metadata, arrays, sample.slot, sample.slot * penalised)]

    def transient(
        self,
        all_metadata: list[SamplingMetadata],
        sampled: list[int],
        draft: Sequence[int] = (),
        origin: int = 0,
    ) -> range:
        """For tokens that have no slot. Returns negative indices into this step's records.

        Penalties count what the slot `origin` does, the `sampled` tokens, and the draft so far.
        """
        first, counts = len(self._records), dict[int, int]()
        for metadata in all_metadata:
            row, penalised = metadata.row, metadata.penalised
            if penalised and row not in counts:
                counts[row] = self._take((origin, [*sampled, *draft[:row]]))
            arrays = self._arrays(metadata)
            self._records += [record_of(metadata, arrays, 0, counts[row] if penalised else 0)]
        return range(~first, ~len(self._records), -1)

    def after_each(self, sample: Sample, draft: list[int]) -> range:
        """As `transient`, for what a sample with a slot draws after each token of a draft."""
        origin, sampled = self._counted.get(sample.slot, (sample.slot, []))
        rows = range(1, len(draft) + 1)
        return self.transient([sample.metadata(row) for row in rows], sampled, draft, origin)

    def count(self, slot: int, tokens: list[int]) -> None:
        """Its sample has drawn these after a draft's tokens, and so not in the slot."""
        self._counted[slot] = slot, tokens

    def end(self, wanted: list[int]) -> SamplerInput:
        """`wanted` has three numbers for each token: see `SamplerInput`."""
        table = np.frombuffer(array("i", wanted), np.int32).reshape(-1, 3)
        if not (self._records or self._counted):
            return SamplerInput(table, _NO_RECORDS)
        masks = {row: mask.view(np.int32) for row, mask in self._masks.new.items()}
        records = np.array(self._records, RECORD)
        counted = {slot: np.array(new, np.int64) for slot, (_, new) in self._counted.items()}
        origins = {slot: origin for slot, (origin, _) in self._counted.items() if origin}
        sampling = SamplerInput(table, records, self._biases.new, masks, counted, origins)
        self._records, self._counted = [], {}
        for rows in (self._slots, self._biases, self._masks):
            rows.end_step()
        return sampling

    def forget(self) -> None:
        """Before these are replaced."""
        for sample in self._samples.values():
            sample.slot = 0

    def _take(self, counted: tuple[int, list[int]] | None) -> int:
        slot = self._slots.take(sample.slot for sample in self._running if sample)
        if slot in self._samples:
            self._samples.pop(slot).slot = 0
        if counted is not None:
            self._counted[slot] = counted
        return slot

    def _arrays(self, metadata: SamplingMetadata) -> tuple[int, ...]:
        masks, row = (metadata.seen, metadata.allowed, metadata.unbanned), self._masks.row
        bias = 0 if metadata.bias is None else self._biases.row(metadata.bias)
        return bias, *[0 if mask is None else row(mask) for mask in masks]


_NO_RECORDS = np.empty(0, RECORD)
