"""Tells one set of weights from another, whatever precision they then run at."""

from collections.abc import Iterable, Iterator
from hashlib import sha256

import numpy as np
import torch
from torch import Tensor

from kvfork.models.pieces import Piece


def checksum(tensor: Tensor, first_row: int = 0) -> int:
    """Of rows along the last axis. Those of a tensor's pieces add up to its own, modulo 2**64.

    It guards against mistakes and not against attacks, and runs at the speed of memory. A row's
    16-bit words are summed, so bfloat16 values give the same when they are widened to float32.
    """
    if not tensor.numel():
        return 0
    width = tensor.shape[-1] if tensor.ndim else 1
    rows = tensor.detach().contiguous().view(-1).view(torch.uint8).view(-1, width * tensor.itemsize)
    words = rows if rows.shape[1] % 2 or rows.storage_offset() % 2 else rows.view(torch.int16)
    if words.is_cpu:  # With no threads of PyTorch's, which would go on spinning.
        sums = np.add.reduce(words.numpy(), 1, np.int16)
    else:
        sums = words.sum(1, dtype=torch.int16).cpu().numpy()
    places = np.arange(first_row + 1, first_row + 1 + len(sums), dtype=np.uint64)
    places *= np.uint64(0x9E3779B97F4A7C15)
    return int(((places ^ places >> np.uint64(29)) * sums.astype(np.uint64)).sum())


class Fingerprint:
    def __init__(self) -> None:
        self._sums: dict[str, int] = {}

    def taking(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """Pass on the pieces of some tensors, which replace any that had their names."""
        sums: dict[str, int] = {}
        for piece in pieces:
            name, tensor, first = piece
            rows = first * tensor.shape[1:-1].numel()
            self._sums[name] = sums[name] = (sums.get(name, 0) + checksum(tensor, rows)) % 2**64
            yield piece

    def __str__(self) -> str:
        return sha256(repr(sorted(self._sums.items())).encode()).hexdigest()[:32]
