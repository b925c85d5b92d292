"""What running samples keep beside the model, so that a step need say only what has changed.

    slot       record                        last token   counts
      1        key, temperature, bias 1 ...  504          [0 0 2 0 ...]      biases   masks
      2        key, temperature, bias 1 ...  17           [1 0 0 0 ...]      1 [...]  1 [...]

Biases and masks are held once, however many records name them. Row 0 of every table stands for
none. `engine/slots.py` chooses the rows. Tables grow when a row is first named.
"""

from typing import Any

import numpy as np
import torch

from kvfork.backends.batch import SamplerInput
from kvfork.backends.devices import upload
from kvfork.sampling.metadata import RECORD, table_of
from kvfork.sampling.seeds import uniforms

Array = Any  # NumPy's with no device, or else a tensor there.
_USUAL_SLOTS = 8192  # Room from the start, since CUDA graphs are captured again when a table moves.


class SlotTables:
    def __init__(self, vocab: int, device: torch.device | None) -> None:
        self.keeps_tokens = True  # False if no step has placeholders, which spares a little time.
        self._vocab, self._device = vocab, device
        self._records = np.zeros(1, RECORD)  # On the host, which makes the random numbers.
        # Each id stands for itself, and the slots follow, so one lookup fills the placeholders in.
        self.tokens = self.put(np.arange(vocab + _USUAL_SLOTS, dtype=np.int32))
        self.shrink()

    @property
    def grown(self) -> bool:
        return len(self.counts) + len(self.biases) + len(self.masks) > 3

    def shrink(self) -> None:
        """Give back the memory of the large tables."""
        words = -(-self._vocab // 32)
        self.counts = self.put(np.zeros((1, 32 * words), np.int32))
        self.biases = self.put(np.zeros((1, 32 * words), np.float32))
        self.masks = self.put(np.full((1, words), -1, np.int32))

    def put(self, array: np.ndarray) -> Array:
        return array if self._device is None else upload(array, self._device)

    def update(self, sampling: SamplerInput) -> np.ndarray:
        """Take in what is new. Returns a record for each token to sample."""
        slots, new = sampling.wanted[:, 0], sampling.records
        if new.size:
            self._write(sampling)
        if sampling.counted:
            self._count(sampling.counted, sampling.origins)
        table = table_of(self._records)  # NumPy is far quicker on that than on named fields.
        table = np.concatenate([table, table_of(new)[::-1]]) if new.size else table
        records = np.ndarray(slots.size, RECORD, table[slots])
        records["row"], positions = sampling.wanted[:, 1], sampling.wanted[:, 2]
        if any(records["temperature"].tolist()):
            records["uniform"] = uniforms(records["key"], positions)
        if self.masks.shape[0] > 1:
            records["unbanned"] *= positions < records["min_position"]
        return records

    def keep(self, slots: Array, tokens: Array, counts: Array | None) -> None:
        """Note sampled tokens in their records' slots, which the host need not have seen."""
        self.tokens[self._vocab + slots] = tokens
        if counts is not None:
            self.counts[slots * (counts > 0), tokens] += 1

    def _write(self, sampling: SamplerInput) -> None:
        staying = sampling.records[sampling.records["slot"] > 0]
        slots = staying["slot"].astype(np.int64)
        if (most := int(slots.max(initial=0))) >= len(self._records):
            self._records = np.concatenate([self._records, np.zeros(most, RECORD)])
            self.tokens = self._grown(self.tokens, self._vocab + len(self._records))
        self._records[slots] = staying
        self.biases = self._with_rows(self.biases, sampling.biases)
        self.masks = self._with_rows(self.masks, sampling.masks)

    def _count(self, counted: dict[int, np.ndarray], origins: dict[int, int]) -> None:
        counts = self.counts = self._grown(self.counts, 1 << max(counted).bit_length())
        counts[:1] *= 0  # `keep` counts there for the records that have no penalties.
        pairs = self.put(np.array([[slot, origins.get(slot, 0)] for slot in counted]).T.copy())
        counts[pairs[0]] = counts[pairs[1]]
        places = [slot * counts.shape[1] + tokens for slot, tokens in counted.items()]
        distinct, numbers = np.unique(np.concatenate(places), return_counts=True)
        counts.reshape(-1)[self.put(distinct)] += self.put(numbers.astype(np.int32))

    def _with_rows(self, table: Array, rows: dict[int, np.ndarray]) -> Array:
        if rows:
            table = self._grown(table, 1 << max(rows).bit_length())
            table[self.put(np.array(list(rows)))] = self.put(np.stack(list(rows.values())))
        return table

    def _grown(self, table: Array, rows: int) -> Array:
        if rows <= len(table):
            return table
        shape = rows, *table.shape[1:]
        new = np.zeros(shape, table.dtype) if self._device is None else table.new_zeros(shape)
        new[: len(table)] = table
        return new
