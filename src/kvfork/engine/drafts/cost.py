"""How a decoding step's time grows with its rows, learnt from the steps that run.

    log(seconds) = level + a slope for each stretch of log(rows) + toll

The level drifts with the contexts' length and with whatever else the machine does. So a Kalman
filter reads only the ratio of each step's time to the last one's, in which the level cancels.
"""

import math

import numpy as np

_KNOTS = np.log([1, *sorted(size << power for size in (2, 3) for power in range(11))])
_WIDTHS = np.diff(_KNOTS)
_SLOPE_DOUBT, _TOLL_DOUBT, _NOISE = 0.25, 0.05, 0.15  # Standard deviations.
_ALIKE = 0.6  # The correlation of neighbouring slopes.
_OUTLIER = 1.5  # A step that is this far off has compiled a kernel, or waited for a reader.
# What was learnt fades, so that rows which were once found dear are tried again.
_FADE_STEPS, _FADE = 64, 0.03


class StepCost:
    def __init__(self, free_rows: float, toll: float) -> None:
        """To begin with, `free_rows` take as long as reading the weights, and drafting at all
        lengthens a step by the share `toll`.
        """
        rows, apart = np.exp(_KNOTS[1:]), np.arange(len(_WIDTHS))
        self._prior = np.append(rows / (rows + free_rows), toll)
        self._prior_doubt = np.diag(np.full(len(self._prior), max(_TOLL_DOUBT, toll) ** 2))
        self._prior_doubt[:-1, :-1] = _SLOPE_DOUBT**2 * _ALIKE ** abs(apart - apart[:, None])
        self._mean, self._doubt = self._prior, self._prior_doubt
        self._last: tuple[int, bool, float] | None = None
        self._steps = 0
        self._settle()

    def of(self, rows: np.ndarray) -> np.ndarray:
        """The times of steps with so many rows, in one unit."""
        return np.asarray(np.exp(np.interp(np.log(rows), _KNOTS, self._levels)))

    def row_share(self, rows: int) -> float:
        """The part of a step's time that grows with its rows: 0 where more are free."""
        if rows not in self._shares:
            now, double = self.of(np.array([rows, 2 * rows]))
            self._shares[rows] = min(1.0, double / now - 1)
        return self._shares[rows]

    def observe(self, rows: int, drafted: bool, seconds: float) -> None:
        """With no `rows`, the step did more than decode."""
        last, self._last = self._last, (rows, drafted, seconds) if rows and seconds > 0 else None
        self._steps += 1
        if not self._steps % _FADE_STEPS:
            self._mean = self._mean + _FADE * (self._prior - self._mean)
            self._doubt = self._doubt + 2 * _FADE * (self._prior_doubt - self._doubt)
            self._settle()
        if not (last and self._last) or last[:2] == (rows, drafted):
            return
        change = _features(rows, drafted) - _features(*last[:2])
        surprise = math.log(seconds / last[2]) - change @ self._mean
        if -_OUTLIER < surprise < _OUTLIER:
            reach = self._doubt @ change
            variance = change @ reach + _NOISE**2
            surprise /= max(1, abs(surprise) / (2 * variance**0.5))  # A hiccup counts for little.
            self._mean = self._mean + reach * (surprise / variance)
            self._doubt = self._doubt - reach[:, None] * reach / variance
            self._settle()

    def _settle(self) -> None:
        known = np.maximum(self._mean, 0)
        self._levels = np.concatenate([[0], np.add.accumulate(known[:-1] * _WIDTHS)])
        self.toll = math.exp(known[-1])  # A factor.
        self._shares: dict[int, float] = {}


def _features(rows: int, drafted: bool) -> np.ndarray:
    stretches = np.minimum(np.maximum(math.log(rows) - _KNOTS[:-1], 0), _WIDTHS)
    return np.concatenate([stretches, [drafted]])
