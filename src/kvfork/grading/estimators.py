"""Means over all the ways to choose k of a problem's n samples, and over problems."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

CONFIDENCE = 0.95
Floats = NDArray[np.float64]


def sizes_up_to(n: int) -> tuple[int, ...]:
    """Each power of two below n, and n."""
    return (*(1 << power for power in range((n - 1).bit_length())), n)


@lru_cache(maxsize=4096)
def pass_at(n: int, right: int) -> tuple[float, ...]:
    """For each of `sizes_up_to(n)`, the chance that some sample is right (Chen et al., 2021)."""
    return tuple(1 - math.comb(n - right, k) / math.comb(n, k) for k in sizes_up_to(n))


def best_at(samples: Sequence[tuple[tuple[bool, float], bool]]) -> Floats:
    """The chance that the one with the highest rank is right. Each is a rank and a verdict."""
    shares: list[float] = []
    for _, tied in groupby(sorted(samples, reverse=True), key=lambda sample: sample[0]):
        verdicts = [right for _, right in tied]
        shares += [sum(verdicts) / len(verdicts)] * len(verdicts)
    chances: Floats = _chances_to_lead(len(samples)) @ np.array(shares)
    return chances


@lru_cache(maxsize=16)
def _chances_to_lead(n: int) -> Floats:
    """k x place: C(n - 1 - place, k - 1) / C(n, k), each from the one before it."""
    k, below = np.array(sizes_up_to(n))[:, None], np.arange(n - 1, 0, -1)
    ratios = np.maximum(below - k + 1, 0) / below
    return np.cumprod(np.hstack([k / n, ratios]), axis=1)


class Mean:
    """Of chances, one for each problem, in constant memory."""

    def __init__(self) -> None:
        self.count = 0
        self._sum = self._squares = 0.0

    def add(self, chance: float) -> None:
        self.count += 1
        self._sum += chance
        self._squares += chance * chance

    @property
    def value(self) -> float:
        return _tidy(self._sum / self.count)

    @property
    def interval(self) -> tuple[float, float]:
        """Agresti and Coull's, with the variance that was seen in place of a coin's.

        It adds about two problems at 0 and two at 1, so a few that agree never give a width of 0.
        """
        z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
        count, added = self.count + z * z, z * z / 2
        middle = (self._sum + added) / count
        reach = z * math.sqrt(((self._squares + added) / count - middle * middle) / count)
        return _tidy(min(middle - reach, self.value)), _tidy(max(middle + reach, self.value))


def _tidy(chance: float) -> float:
    return min(1.0, max(0.0, round(chance, 12)))
