"""What a backend is asked to draw, and what it answers."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvfork.sampling.masks import Mask


class Edits(NamedTuple):
    """Changes to the logits of some distinct tokens."""

    tokens: NDArray[np.int32]
    # Three rows: a bias to add, then the repetition penalty to apply, then an amount to add.
    values: NDArray[np.float32]
    # Further distinct tokens, which only get `penalty`. All samples of a prompt share this array.
    repeated: NDArray[np.int32] = np.empty(0, np.int32)
    penalty: float = 1.0


class Draw(NamedTuple):
    """One token to draw from, or to score on, a row of logits."""

    row: int
    uniform: float = 0.0  # The token is where the cumulative distribution, by id, passes this.
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    top_logprobs: int = 0
    raw: bool = True  # Report the model's logprobs, not those of what was drawn from.
    token: int | None = None  # Score this token instead of drawing one.
    edits: Edits | None = None
    mask: Mask | None = None  # The tokens that may be drawn. It applies after the edits.
    # The runner gives the row to `process`, which must neither change it nor raise. The result is
    # `processed`: float32 logits, to be edited and drawn from in place of the row's.
    process: Callable[[Tensor], Tensor] | None = None
    processed: Tensor | None = None
    min_p_first: bool = False  # Top-p then takes its share of what min-p has left.

    @property
    def changes_logits(self) -> bool:
        return bool(self.edits) or self.mask is not None or self.processed is not None


# The token, its logprob (NaN if the logits were not numbers), and the likeliest tokens with theirs.
Pick = tuple[int, float, list[tuple[int, float]]]
