"""Sets of tokens as the samplers take them: token t is bit t % 32 of word t // 32."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from kvfork.text.tokens import Tokens

Mask = NDArray[np.uint32]  # Never written to: samples share them.
_RECENT = 1024  # Tokens that `mask_of_prompt` may read each time.


def mask_of(tokens: Iterable[int], vocab: int) -> Mask:
    flags = np.zeros(-(-vocab // 32) * 32, np.bool_)
    flags[np.fromiter(tokens, np.int64)] = True
    return np.packbits(flags, bitorder="little").view(np.uint32)


def mask_of_prompt(tokens: Tokens, vocab: int) -> Mask:
    """An ancestor remembers its own, so that a branch does not read its whole prefix."""
    run = tokens
    while run.mask is None and run.parent and tokens.length - run.start <= _RECENT:
        run = run.parent
    if run.mask is None:  # Far enough back for siblings, and near enough to last a while.
        run = tokens.run_with(max(0, tokens.length - _RECENT // 2))
        run.mask = mask_of(run.ids(), vocab)
    mask: Mask = run.mask
    return mask if run is tokens else mask | mask_of(tokens.ids(run.length), vocab)


def has(mask: Mask, token: int) -> bool:
    return bool(mask[token >> 5] >> (token & 31) & 1)


def flags_of(mask: Mask, vocab: int) -> NDArray[np.bool_]:
    return np.unpackbits(mask.view(np.uint8), count=vocab, bitorder="little").view(np.bool_)
