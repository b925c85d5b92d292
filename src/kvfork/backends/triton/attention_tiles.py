"""The tiles of attention: the largest that a GPU's registers and shared memory hold."""

from dataclasses import dataclass, replace

import torch

from kvfork.backends.triton.interpreter import INTERPRETED
from kvfork.backends.triton.launching import Chip

SPAN = 512  # Keys. A shorter one would cost more to merge than it saves.
NARROW = 16  # Queries in the least tile that a tensor core takes. Unshared decoding uses it.


@dataclass(frozen=True)
class Tile:
    queries: int
    keys: int  # It decides the bits, so a wide and a narrow tile have the same.
    columns: int  # Of the values. Where it has only some, each program computes all scores.
    warps: int
    stages: int  # A block's address is fetched before its keys, so five hold two tiles ahead.
    resident: int  # Programs that one processor runs at a time.
    resumes: bool = False  # It can go on from stored partials, which takes registers.


def choose_tiles(padded: int, dtype: torch.dtype, chip: Chip, quantised: bool) -> tuple[Tile, Tile]:
    """The wide and the narrow, for heads of a `padded` size."""
    columns, hopper = min(padded, 128), chip.capability == 90
    roomy = chip.shared_memory > 128 << 10
    if dtype == torch.float32 and not INTERPRETED:  # No tensor cores take it.
        narrow = Tile(NARROW, 16, min(padded, 256), 8, 2, 1, True)
        return (Tile(32, 16, padded, 8, 2, 1) if padded <= 128 else narrow), narrow
    if padded > 256:
        narrow = Tile(NARROW, 16, padded, 8, 3, 1, True)
        return Tile(128, 16, 128, 8, 3, 1) if hopper else Tile(32, 16, padded, 8, 3, 1), narrow
    if padded > 128:
        narrow = Tile(NARROW, 32, padded, 4, 5, 2 if roomy else 1, True)
        return Tile(128, 32, 128, 8, 5, 1) if hopper else Tile(32, 32, padded, 8, 3, 1), narrow
    # Only Hopper has registers for 128 queries of 128 values against 64 keys, if not in bytes.
    keys = 64 if (hopper and not quantised) or padded < 128 else 32
    narrow = Tile(NARROW, keys, columns, 4, 5, 3 if roomy else 2, True)
    queries = 64 if chip.capability >= 100 and padded == 128 else 128
    return replace(narrow, queries=queries, warps=8, resident=1, resumes=False), narrow
