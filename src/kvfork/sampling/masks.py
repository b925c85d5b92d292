"""Sets of tokens as the samplers take them: token t is bit t % 32 of word t // 32."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.uint32]  # Never written to: draws share them.


def mask_of(tokens: Iterable[int], vocab: int) -> Mask:
    flags = np.zeros(-(-vocab // 32) * 32, np.bool_)
    flags[np.fromiter(tokens, np.int64)] = True
    return np.packbits(flags, bitorder="little").view(np.uint32)


def flags_of(mask: Mask, vocab: int) -> NDArray[np.bool_]:
    return np.unpackbits(mask.view(np.uint8), count=vocab, bitorder="little").view(np.bool_)
