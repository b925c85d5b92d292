"""A vote that is counted in order, and closes once its leader is sure enough.

The rule is the Beta criterion of Adaptive-Consistency (Aggarwal et al., 2023).
"""

from collections import Counter
from collections.abc import Hashable
from fractions import Fraction


def chance_of_leading(first: int, second: int) -> Fraction:
    """That the answer with `first` votes is likelier than that with `second`, on a flat prior.

    The mass of Beta(first + 1, second + 1) above a half, which is a binomial tail.
    """
    trials, ways, tail = first + second + 1, 1, 0
    for heads in range(second + 1):
        tail, ways = tail + ways, ways * (trials - heads) // (heads + 1)
    return 1 - Fraction(tail, 2**trials)


class Ballot:
    def __init__(self, most: int, confidence: float) -> None:
        self.counts = Counter[Hashable]()
        self.cast = 0  # Also by samples with no answer.
        self._most = most
        self._wanted = confidence

    @property
    def confidence(self) -> Fraction:
        return chance_of_leading(*self._leaders()) if self.counts else Fraction(0)

    @property
    def closed(self) -> bool:
        return self.cast == self._most or (self._wanted < 1 and self.confidence >= self._wanted)

    def add(self, answer: Hashable | None) -> None:
        self.cast += 1
        if answer is not None:
            self.counts[answer] += 1

    def next_round(self) -> int:
        """The fewest further samples that could close it. A long vote takes longer strides."""
        first, second = self._leaders()
        left, count = self._most - self.cast, max(1, self.cast // 4)
        if self._wanted == 1:
            return left
        while count < left and chance_of_leading(first + count, second) < self._wanted:
            count += 1
        return min(count, left)

    def _leaders(self) -> tuple[int, int]:
        first, second, *_ = *(count for _, count in self.counts.most_common(2)), 0, 0
        return first, second
