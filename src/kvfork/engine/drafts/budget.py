"""Which of the drafts that were proposed are worth their rows."""

from typing import NamedTuple

import numpy as np

from kvfork.engine.drafts.cost import StepCost

_LEAST_CHANCE = 0.08
_SHARPNESS = 8  # A sample's odds of ending last go by this power of the tokens that it has left.
_MEMORY = 8  # Steps over which the speed-up is taken.


class Proposals(NamedTuple):
    """All drafts' tokens, one draft after another."""

    owners: np.ndarray  # For each, the number of its sequence.
    tokens: list[int]
    chances: np.ndarray  # That its draft is right up to and with it.
    remaining: np.ndarray  # For each sequence, the tokens that it is expected to draw yet.


class Budget:
    """A draft pays if it is expected to add more tokens than its time would otherwise give.

    Where steps overlap, a sequence with drafts cannot go on before its step is collected. Either
    the engine waits for that, which is the toll, or those sequences sit the next step out.
    """

    def __init__(self, cost: StepCost) -> None:
        self.cost = cost
        self._speedup = 1.0  # That drafts have lately been expected to give.

    def least_chance(self, rows: int) -> float:
        """Of a token that could pay in a step of so many rows."""
        least = 0.6 * self.cost.row_share(rows)
        return least if least > _LEAST_CHANCE else _LEAST_CHANCE

    def choose(
        self,
        proposals: Proposals,
        rows: int,
        spare: int,
        in_flight: list[int] | None,
        calls: list[int] | None,
    ) -> tuple[np.ndarray, bool]:
        """How many of its tokens each sequence is given, and whether the step is waited for.

        `in_flight` is None unless steps overlap. It is 1 where a draft begins at a placeholder.
        `calls` numbers the sequences' calls. It is None while others wait for their turn.
        """
        owners, _, chances, remaining = proposals
        values = chances
        if calls is not None:
            values = (
                chances * _values(remaining, np.array(calls), self.cost.row_share(rows))[owners]
            )
        best = (-values).argsort(kind="stable")[:spare]
        costs = self.cost.of(np.arange(rows, rows + best.size + 1))
        costs = costs[1:] / costs[0]
        gains = np.add.accumulate(values[best]) / rows
        count = (gains - self._speedup * costs).argmax() + 1
        best, gain, cost = best[:count], gains[count - 1], costs[count - 1] * self.cost.toll
        counts, waits = np.bincount(owners[best], minlength=remaining.size), True
        if in_flight is not None:
            net = np.bincount(owners[best], chances[best], remaining.size) - 1 - in_flight
            few = counts * (net > 0)
            other = net[net > 0].sum() / rows, costs[few.sum() - 1] if few.any() else 1
            if self._worth(*other) > self._worth(gain, cost):
                counts, waits, (gain, cost) = few, False, other
        if self._worth(gain, cost) <= 0:
            counts, waits, gain, cost = counts * 0, False, 0, 1
        self._speedup += ((1 + gain) / cost - self._speedup) / _MEMORY
        return counts, waits

    def _worth(self, gain: float, cost: float) -> float:
        return gain - self._speedup * (cost - 1)


def _values(remaining: np.ndarray, calls: np.ndarray, row_share: float) -> np.ndarray:
    """Of a token of each sequence. It saves a row, but a step only if its call ends with it."""
    sizes, longest = np.bincount(calls)[calls], np.zeros(calls.size)
    np.maximum.at(longest, calls, remaining)
    odds = (remaining / longest[calls]) ** _SHARPNESS + 1e-3
    last = odds / np.bincount(calls, odds)[calls] * sizes
    last *= np.maximum(longest[calls] / np.maximum.reduce(longest), 0.5)  # Long calls come first.
    # Which of several samples ends last is a guess, and a wrong one gains nothing for its rows.
    doubt = 1 + (1 - 1 / sizes) * (1 - row_share)
    return np.asarray((row_share + (1 - row_share) * last) / doubt)
