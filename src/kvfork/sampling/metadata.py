"""How a token is to be sampled, as jobs say it and as the samplers read it."""

import math
from enum import IntFlag
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvfork.structured.masks import Mask


class Measure(IntFlag):
    """What a sampler can find out about a token beside its logprob, in the order of `Measures`."""

    SAMPLING_LOGPROB = 1
    ENTROPY = 2
    CONFIDENCE = 4


# The logprob under what was sampled from; the entropy of the raw distribution; and the mean raw
# logprob of the `CONFIDENCE_TOKENS` likeliest, negated. What was not asked for may be anything.
Measures = list[float]
CONFIDENCE_TOKENS = 20  # As in DeepConf, and in `csrc/sampler.h`.
MEASURE_PAIRS = 2  # That they fill in a sampler's result.


class SamplingMetadata(NamedTuple):
    """For one token to sample, or to score. A request's samples share its arrays.

    The logits get the bias, then the penalties, then the masks.
    """

    key: bytes = bytes(16)  # With the position, it gives the random number.
    row: int = 0  # Among the rows of logits that its sequence has in the step.
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    min_p_first: bool = False  # Top-p then takes its share of what min-p has left.
    top_logprobs: int = 0
    raw: bool = True  # Report the model's logprobs, not those of what was sampled from.
    token: int = -1  # Score this token instead of sampling one.
    ranked: bool = False  # Find its rank too. The runner does that, for any sampler.
    measures: int = 0  # Of `Measure`.
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_position: int = 0
    # The arrays come last, and the settings that `record_of` simplifies first.
    bias: NDArray[np.float32] | None = None  # For each bit of a mask.
    seen: Mask | None = None  # The prompt's tokens, which only the repetition penalty counts.
    allowed: Mask | None = None
    unbanned: Mask | None = None  # It holds only before `min_position`.

    @property
    def penalised(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


ARRAYS = ("bias", "seen", "allowed", "unbanned")
# The metadata as a *record* of numbers. Each array is a row of a table, where 0 stands for none.
RECORD = np.dtype(
    [(name, "V16" if name == "key" else "f8") for name in SamplingMetadata._fields]
    + [
        ("slot", "f8"),  # Where the token is kept for the next step.
        ("counts", "f8"),  # The slot whose counts the penalties read.
        ("scale", "f8"),  # One over the temperature.
        ("floor", "f8"),  # The logarithm of min-p.
        ("uniform", "f8"),  # The token is where the cumulative distribution, by id, passes this.
    ]
)
COLUMNS = {name: int(field[1]) // 8 for name, field in (RECORD.fields or {}).items()}
WIDTH = RECORD.itemsize // 8

# The token, its logprob (NaN if the logits were not numbers), and the likeliest tokens with theirs.
ScoredToken = tuple[int, float, dict[int, float]]
SampledToken = tuple[int, float, dict[int, float], Measures]


class RankedTop(dict[int, float]):
    """The likeliest tokens, and the rank among all of one that was scored."""

    def __init__(self, top: dict[int, float], rank: int) -> None:
        super().__init__(top)
        self.rank = rank


NOT_FINITE = "the model's logits are not finite: its weights are damaged, or overflow"


def record_of(
    metadata: SamplingMetadata, arrays: tuple[int, ...], slot: int = 0, counts: int = 0
) -> tuple[object, ...]:
    """Without the settings that have no effect."""
    key, row, temperature, top_k, top_p, min_p = metadata[:6]
    if not temperature:  # Its logprobs are of the edited logits: a point mass says nothing.
        top_k, top_p, min_p = 0, 1.0, 0.0
    scale = min(1 / temperature, 1e30) if temperature else 1
    floor = math.log(min_p) if min_p else -math.inf
    settings = key, row, temperature, top_k, top_p, min_p, *metadata[6 : -len(ARRAYS)]
    return *settings, *arrays, slot, counts, scale, floor, 0


PADDING = np.array([record_of(SamplingMetadata(), (0, 0, 0, 0))], RECORD)


def table_of(records: np.ndarray) -> NDArray[np.float64]:
    """[record, column]"""
    return np.ndarray((records.size, WIDTH), np.float64, records)
