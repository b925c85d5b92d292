"""Tells one set of weights from another, however they were cut and whatever they then run at.

Files hold these digests, so what is hashed, and in which order, is part of their formats.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from hashlib import sha256
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from xxhash import xxh3_128

from kvfork.models.pieces import Piece

_BLOCK_BYTES = 1 << 21  # Each block is read from memory once, and then from the processor's cache.
_BEHIND_BYTES = 8 << 20  # What waits to be hashed stays in memory.
# Released versions ran these in the transformers fallback, and so hashed what it had loaded: floats
# in the config's dtype, but for these tensors.
_KEPT_WIDE = {
    **dict.fromkeys(("gemma4_unified", "gemma4_unified_text", "granite", "mixtral", "olmo3"), ()),
    "glm4_moe": (".e_score_correction_bias", ".gate.weight"),
}


def _as_loaded(name: str, tensor: Tensor, config: Any) -> Tensor:
    wide = _KEPT_WIDE.get(getattr(config, "model_type", ""))
    if wide is None or not (config.dtype and tensor.is_floating_point()):
        return tensor
    return tensor.to(torch.float32 if name.endswith(wide) else config.dtype)


def rows_of(tensor: Tensor) -> NDArray[np.uint8]:
    """Its bytes on the host, in rows along its last axis."""
    width = (tensor.shape[-1] if tensor.ndim else 1) * tensor.itemsize
    if not tensor.numel():
        return np.empty((0, width), np.uint8)
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).view(-1, width).numpy()


def row_sums(rows: NDArray[np.uint8]) -> NDArray[np.int16]:
    words = rows if rows.shape[1] % 2 else rows.view(np.int16)
    sums: NDArray[np.int16] = np.add.reduce(words, 1, np.int16)
    return sums


def checksum_v1(sums: NDArray[np.int16], first_row: int = 0) -> int:
    """What saved branches of format version 1 have for a tensor, from its `row_sums`."""
    places = np.arange(first_row + 1, first_row + 1 + len(sums), dtype=np.uint64)
    places *= np.uint64(0x9E3779B97F4A7C15)
    return int(((places ^ places >> np.uint64(29)) * sums.astype(np.uint64)).sum())


def digest_v1(checksums: Mapping[str, int]) -> str:
    return sha256(repr(sorted(checksums.items())).encode()).hexdigest()[:32]


class _Hash:
    """Of rows, in order. A bfloat16 model has one hash, even if it was widened to float32.

    So rows of float32 are hashed as bfloat16, up to the first that this would not hold exactly.
    """

    def __init__(self, dtype: torch.dtype, first_row: int) -> None:
        self._dtype = dtype
        self._first_row = first_row
        self._hash = xxh3_128()
        self._narrow = dtype in (torch.bfloat16, torch.float32)
        self._narrow_rows = 0
        self._sums = [np.empty(0, np.int16)]

    def add(self, rows: NDArray[np.uint8]) -> None:
        count = max(1, _BLOCK_BYTES // max(1, rows.shape[1]))
        for first in range(0, len(rows), count):
            block = rows[first : first + count]
            self._sums.append(row_sums(block))
            self._hash.update(self._add_narrow(block).data if self._narrow else block.data)

    def result(self) -> tuple[bytes, int]:
        """Its digest, and its checksum of version 1."""
        kind = "" if self._narrow else f"{self._dtype} from row {self._narrow_rows}"
        checksum = checksum_v1(np.concatenate(self._sums), self._first_row)
        return self._hash.digest() + kind.encode(), checksum

    def _add_narrow(self, block: NDArray[np.uint8]) -> NDArray[Any]:
        """Returns what is left to hash."""
        if self._dtype == torch.bfloat16:
            return block
        words, count = block.view(np.uint32), len(block)
        if np.bitwise_or.reduce(words, None) & 0xFFFF:
            count, self._narrow = int((words & 0xFFFF).any(1).argmax()), False
        self._hash.update((words[:count] >> 16).astype(np.uint16).data)
        self._narrow_rows += count
        return block[count:].reshape(-1)


class Fingerprint:
    def __init__(self, stacks: Mapping[str, int] | None = None) -> None:
        """`stacks` has the tensors that stack experts, with the matrices that each one joins.

        Those may be replaced one by one, and so are hashed one by one.
        """
        self.adapter = ""  # The digest of the model's own LoRA, if it has one.
        self._stacks = stacks or {}
        self._results: dict[tuple[str, int], tuple[bytes, int]] = {}

    def taking(self, pieces: Iterable[Piece], config: Any = None) -> Iterator[Piece]:
        """Pass on the pieces of some tensors, which replace any that had their names.

        Another thread hashes them while the caller packs them, so no piece may reuse the memory
        of an earlier one. `config` is the checkpoint's, if the model is being loaded from one.
        """
        hashes: dict[tuple[str, int], _Hash] = {}
        jobs, behind = deque[tuple[Future[None], int]](), 0
        with ThreadPoolExecutor(1, "kvfork-hash") as helper:
            for piece in pieces:
                for part, tensor in self._parts(piece):
                    tensor = _as_loaded(piece.name, tensor, config)
                    hashing = hashes.setdefault(part, _Hash(tensor.dtype, part[1]))
                    jobs.append((helper.submit(hashing.add, rows_of(tensor)), tensor.nbytes))
                    behind += tensor.nbytes
                yield piece
                while behind > _BEHIND_BYTES:
                    job, size = jobs.popleft()
                    job.result()
                    behind -= size
        for job, _ in jobs:
            job.result()
        self._results |= {part: hashing.result() for part, hashing in hashes.items()}

    def digest(self) -> str:
        results = sorted(self._results.items())
        listed = [(name, row, digest.hex()) for (name, row), (digest, _) in results]
        return xxh3_128((repr(listed) + self.adapter).encode()).hexdigest()

    def digest_v1(self) -> str:
        """It tells most models apart, but not a matrix from its negation."""
        checksums: dict[str, int] = {}
        for (name, _), (_, checksum) in self._results.items():
            checksums[name] = (checksums.get(name, 0) + checksum) % 2**64
        return digest_v1(checksums)

    def _parts(self, piece: Piece) -> Iterator[tuple[tuple[str, int], Tensor]]:
        """Each with its tensor's name, and the row at which its hash begins."""
        name, tensor, first, outputs = piece
        if name not in self._stacks:
            yield (name, 0), tensor
            return
        joined = self._stacks[name]
        rows = tensor.shape[1] // joined if outputs is None else len(outputs)
        for expert, matrices in enumerate(tensor, first):
            start = expert * joined * rows + (outputs.start if outputs else 0)
            for at in range(0, len(matrices), rows):
                yield (name, start + at), matrices[at : at + rows]
