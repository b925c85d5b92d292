"""How a head's key or value becomes bytes and a bfloat16 scale.

Keys have outliers in fixed dimensions, which would take the range of the bytes. So keys and queries
are *spread* first, by fixed signs and then Hadamard's transform, which leaves their products alone.
"""

import torch
from torch import Tensor

LARGEST_CODE = 127
SMALLEST = 1e-30  # A head of less is scaled as if it had this, so that a scale has an inverse.


def signs(size: int) -> Tensor:
    """Without them, values that are all alike would become one outlier."""
    state, found = 1, []
    for _ in range(size):
        state = (state * 1664525 + 1013904223) % 2**32
        found.append(-1.0 if state >> 31 else 1.0)
    return torch.tensor(found, dtype=torch.float32, device="cpu")


def spreading(size: int) -> Tensor:
    """The matrix that spreads rows. A head is cut into powers of two, the largest first."""
    blocks, block = [], torch.ones((1, 1), dtype=torch.float32, device="cpu")
    while len(block) <= size:
        if size & len(block):
            blocks.append(block * len(block) ** -0.5)
        block = torch.cat([torch.cat([block, block], 1), torch.cat([block, -block], 1)])
    transform: Tensor = torch.block_diag(*reversed(blocks))
    return signs(size)[:, None] * transform


def encode(heads: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and the scale of each. One with an infinity or a NaN gets a scale of NaN."""
    heads = heads.float()
    largest = heads.abs().amax(-1).clamp(min=SMALLEST)
    # Rounded up, so that no code is out of range.
    bits = ((largest * (1 / LARGEST_CODE)).view(torch.int32) + 0xFFFF) & -0x10000
    scales = bits.view(torch.float32).where(largest.isfinite(), torch.nan)
    return (heads * (1 / scales)[..., None]).round().to(torch.int8), scales.bfloat16()
