"""A vote that is counted in order, and closes once its leader is sure enough.

The rule is the Beta criterion of Adaptive-Consistency (Aggarwal et al., 2023).
"""

from collections import Counter
from collections.abc import Hashable
from operator import truediv
from typing import NamedTuple


class Lead(NamedTuple):
    """The votes of the two commonest answers, and the chance that the first is the likelier.

    On a flat prior that is the mass of Beta(first + 1, second + 1) above a half. It is a binomial
    tail, which each vote changes by one term.
    """

    first: int = 0
    second: int = 0
    ways: int = 1  # To choose `second` of `first + second + 1`.
    tail: int = 1  # The ways to choose up to that many.

    def widened(self) -> "Lead":
        first, second, ways, tail = self
        return Lead(first + 1, second, ways * (first + second + 2) // (first + 2), 2 * tail - ways)

    def narrowed(self) -> "Lead":
        first, second, ways, tail = self
        more = ways * (first + 1) // (second + 1)
        return Lead(first, second + 1, ways + more, 2 * tail + more)

    def chance(self) -> tuple[int, int]:
        """As a fraction. Reducing it would take quadratic time."""
        whole = 2 << self.first + self.second
        return whole - self.tail, whole

    def reaches(self, confidence: float) -> bool:
        (part, whole), (wanted, of) = self.chance(), confidence.as_integer_ratio()
        return part * of >= wanted * whole


class Ballot:
    def __init__(self, most: int, confidence: float) -> None:
        self.counts = Counter[Hashable]()
        self.cast = 0  # Also by samples with no answer.
        self._most = most
        self._wanted = float(confidence)
        self._lead = Lead()

    @property
    def confidence(self) -> float:
        return truediv(*self._lead.chance()) if self.counts else 0.0

    @property
    def closed(self) -> bool:
        decided = self._wanted < 1 and bool(self.counts) and self._lead.reaches(self._wanted)
        return decided or self.cast == self._most

    def add(self, answer: Hashable | None) -> None:
        self.cast += 1
        if answer is not None:
            self.counts[answer] = votes = self.counts[answer] + 1
            if votes > self._lead.first:
                self._lead = self._lead.widened()
            elif votes > self._lead.second:
                self._lead = self._lead.narrowed()

    def next_round(self) -> int:
        """The fewest further samples that could close it. A long vote takes longer strides."""
        left, lead, count = self._most - self.cast, self._lead.widened(), 1
        if self._wanted == 1:
            return left
        while count < left and not lead.reaches(self._wanted):
            lead, count = lead.widened(), count + 1
        return min(max(count, self.cast // 4), left)
