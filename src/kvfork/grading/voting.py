"""What answer a sample votes for, and with what weight."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self, SupportsFloat

from kvfork.arguments.checks import flag, number
from kvfork.grading.comparison import Answers, Compare, Comparison, comparison_of
from kvfork.grading.finding import compile_pattern, last_match

# The functions are given an `Output`.
Answer = str | re.Pattern[str] | Callable[[Any], Hashable | None] | None
Weight = Literal["confidence"] | Callable[[Any], float] | None


class Voter(Protocol):
    """What a vote reads of an `Output`."""

    @property
    def text(self) -> str: ...
    @property
    def finish_reason(self) -> str: ...
    @property
    def confidence(self) -> float | None: ...
    @property
    def message(self) -> dict[str, Any] | None: ...


class Counts(Counter[Any]):
    """`dataclasses.asdict` rebuilds a dict from its pairs, which a plain Counter would count."""

    cut_off = 0  # Samples that had no vote, since they were cut off.

    def __init__(self, counts: Any = None) -> None:
        super().__init__(dict(counts) if isinstance(counts, Iterator) else counts)

    def __repr__(self) -> str:
        return repr(Counter(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return Counts, (dict(self),), vars(self)


@dataclass(frozen=True)
class Answering:
    """The rules of a vote, which many prompts may share."""

    answer: re.Pattern[str] | Callable[[Any], Hashable | None] | None
    whole_only: bool  # In a sample that was cut off, the last match is seldom its answer.
    comparison: Comparison | None
    weight: Weight

    @classmethod
    def of(
        cls,
        answer: object,
        cut_off: object = False,
        compare: Compare | None = None,
        weight: Any = None,
    ) -> Self:
        """From the arguments of `LLM.vote`."""
        whole_only = not (flag("cut_off", cut_off) or callable(answer))
        if isinstance(answer, str | re.Pattern):
            answer = compile_pattern(answer)
        elif answer is None and compare is None:
            raise TypeError('a vote needs a pattern, a function or compare="math" to find answers')
        elif not (answer is None or callable(answer)):
            raise TypeError(f"answer must be a pattern or a function, not {type(answer).__name__}")
        if not (weight is None or callable(weight) or weight == "confidence"):
            raise ValueError(f'weight must be a function or "confidence", not {weight!r}')
        return cls(answer, whole_only, None if compare is None else comparison_of(compare), weight)

    @property
    def quick(self) -> bool:
        """It runs no user's function and waits for no process, so the engine's thread may count."""
        return not (self.comparison or callable(self.answer) or callable(self.weight))

    def reader(self) -> Callable[[Voter], tuple[Hashable | None, float]]:
        """For one prompt's samples, in order: each one's answer, or None, and its weight."""
        answers = Answers(self.comparison) if self.comparison else None

        def read(output: Voter) -> tuple[Hashable | None, float]:
            silent = output.finish_reason == "pruned" or self.is_cut_off(output)
            answer = None if silent else self._find(output)
            if answer is None or not (weight := self._weigh(output)):
                return None, 0
            return answers.canonical(str(answer)) if answers else answer, weight

        return read

    def is_cut_off(self, output: Voter) -> bool:
        reason = output.finish_reason
        return reason == "abort" or (self.whole_only and reason == "length")

    def tally(self, outputs: Sequence[Voter]) -> Counts:
        sums: Any = Counter()
        for answer, weight in map(self.reader(), outputs):
            if answer is not None:
                sums[answer] += weight
        return self.counts(sums, outputs)

    def counts(self, sums: Counter[Any], outputs: Sequence[Voter]) -> Counts:
        counts = Counts(dict(sums.most_common()))
        counts.cut_off = sum(map(self.is_cut_off, outputs))
        return counts

    def _find(self, output: Voter) -> Hashable | None:
        if isinstance(self.answer, re.Pattern):
            return last_match(self.answer, output.text)
        if self.answer:
            return self.answer(output)
        assert self.comparison
        message = output.message  # Its content has no reasoning.
        return self.comparison.find(message["content"] or "" if message else output.text)

    def _weigh(self, output: Voter) -> float:
        if callable(self.weight):
            given = self.weight(output)  # A reward comes as a tensor, and a check as a bool.
            given = float(given) if isinstance(given, SupportsFloat) else given
            return number("a vote's weight", given, 0, 1e300)
        if self.weight is None:
            return 1
        if output.confidence is None:
            raise ValueError('weight="confidence" needs samples with a min_confidence, such as 0')
        return output.confidence
