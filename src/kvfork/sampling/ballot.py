"""A vote that is counted in order, and closes once its leader is sure enough.

The rule is the Beta criterion of Adaptive-Consistency (Aggarwal et al., 2023).
"""

import math
from collections import Counter
from collections.abc import Hashable
from operator import truediv
from typing import Any, NamedTuple

from kvfork.grading.voting import Answering
from kvfork.outputs import Output, Result, Vote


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


class WeightedLead(NamedTuple):
    """As `Lead`, for numbers of votes that need not be whole."""

    first: float = 0
    second: float = 0

    def widened(self) -> "WeightedLead":
        return WeightedLead(self.first + 1, self.second)

    def chance(self) -> tuple[float, int]:
        """The mass below a half is a hypergeometric series, whose terms all fall."""
        a, b = self.first + 1, self.second + 1
        log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
        term, below, k = math.exp(-(a + b) * math.log(2) - log_beta) / a, 0.0, 0
        while below + term > below:
            below, term, k = below + term, term * (a + b + k) / (a + 1 + k) / 2, k + 1
        return 1 - below, 1

    def reaches(self, confidence: float) -> bool:
        return self.chance()[0] >= confidence - 1e-12  # Equal weights close as whole votes do.


class Ballot:
    def __init__(self, most: int, confidence: float) -> None:
        self.counts: Counter[Any] = Counter()
        self.cast = 0  # Also by samples with no answer.
        self._most = most
        self._wanted = float(confidence)
        self._lead: Any = Lead()

    @staticmethod
    def of(answering: Answering, most: int, confidence: float) -> "Ballot":
        return (WeightedBallot if answering.weight else Ballot)(most, confidence)

    @property
    def confidence(self) -> float:
        return float(truediv(*self._lead.chance())) if self.counts else 0.0

    @property
    def closed(self) -> bool:
        decided = self._wanted < 1 and bool(self.counts) and self._lead.reaches(self._wanted)
        return decided or self.cast == self._most

    def add(self, answer: Hashable | None, weight: Any = 1) -> None:
        self.cast += 1
        if answer is not None:
            self.counts[answer] += weight
            self._follow(answer, weight)

    def vote(self, answering: Answering, outputs: list[Output], result: Result) -> Vote:
        """`outputs` are those that it has had."""
        counts = answering.counts(self.counts, outputs)
        return Vote(
            answer=next(iter(counts), None),
            counts=counts,
            confidence=self.confidence,
            result=result,
            cut_off=counts.cut_off,
        )

    def next_round(self) -> int:
        """The fewest further samples that could close it. A long vote takes longer strides."""
        left, lead, count = self._most - self.cast, self._lead.widened(), 1
        if self._wanted == 1:
            return left
        while count < left and not lead.reaches(self._wanted):
            lead, count = lead.widened(), count + 1
        return min(max(count, self.cast // 4), left)

    def _follow(self, answer: Hashable, weight: float) -> None:
        if self.counts[answer] > self._lead.first:
            self._lead = self._lead.widened()
        elif self.counts[answer] > self._lead.second:
            self._lead = self._lead.narrowed()


class WeightedBallot(Ballot):
    """The two leaders share out their votes' effective number (Kish's) in proportion to weight.

    So the weights' scale does not matter, and one heavy vote counts as little more than one.
    """

    def __init__(self, most: int, confidence: float) -> None:
        super().__init__(most, confidence)
        self._lead = WeightedLead()
        self._norms: dict[Hashable, float] = {}  # Of each answer's weights.
        self._leaders: list[Hashable] = []

    def _follow(self, answer: Hashable, weight: float) -> None:
        self._norms[answer] = math.hypot(self._norms.get(answer, 0), weight)
        others = [one for one in self._leaders if one != answer]
        self._leaders = sorted([*others, answer], key=lambda one: -self.counts[one])[:2]
        norm = math.hypot(*[self._norms[one] for one in self._leaders])
        shares = [self.counts[one] / norm for one in self._leaders]
        self._lead = WeightedLead(*[share * sum(shares) for share in shares])
