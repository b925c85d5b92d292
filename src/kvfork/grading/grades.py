"""The figures of a file, gathered a problem at a time."""

from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kvfork.grading.comparison import Answers, Comparison
from kvfork.grading.estimators import Mean, best_at, pass_at, sizes_up_to
from kvfork.grading.majority import majority_at
from kvfork.grading.problems import Problem

METRICS = ("pass@k", "maj@k", "best@k")
HARDEST = 20  # Problems that are kept.
_COMMONEST = 5  # Answers that are kept of each.


@dataclass(frozen=True)
class Given:
    """An answer, and the samples that gave it."""

    answer: str
    votes: int
    right: bool


@dataclass(frozen=True)
class Hard:
    row: int
    question: str
    reference: str
    samples: int
    right: int
    cut_off: int
    answers: list[Given]  # The commonest first.
    example: str  # A sample with the commonest answer.

    @property
    def order(self) -> tuple[float, float]:
        """Of those that are as seldom right, a model is most wrong where it agrees with itself."""
        wrong = max((given.votes for given in self.answers if not given.right), default=0)
        return self.right / self.samples, -wrong / self.samples


class Grades:
    def __init__(
        self, comparison: Comparison, find: Callable[[str], str | None], cut_off: bool
    ) -> None:
        """With `cut_off`, a sample that was cut off is read like any other."""
        self.comparison = comparison
        self.reads_cut_off = cut_off
        self.problems = self.samples = self.right = self.cut_off = self.no_answer = 0
        self.never_right = self.always_right = 0
        self.sizes = Counter[int]()  # Problems, by their number of samples.
        self.hardest: list[Hard] = []
        self._find = find
        self._means = {metric: defaultdict[int, Mean](Mean) for metric in METRICS}

    def curve(self, metric: str) -> dict[int, Mean]:
        """By k, for each k that every problem has. So all its points are of the same problems."""
        means = sorted(self._means[metric].items())
        return {k: mean for k, mean in means if mean.count == self.problems}

    def add(self, problem: Problem) -> None:
        samples, n = problem.samples, len(problem.samples)
        reference = self.comparison.reference(problem.reference)
        read = [self.reads_cut_off or not sample.cut_off for sample in samples]
        found = [self._find(s.text) if r else None for s, r in zip(samples, read, strict=True)]
        spellings = Counter(answer for answer in found if answer is not None)
        verdicts = {answer: self.comparison.same(reference, answer) for answer in spellings}

        # Votes are grouped with no look at the reference, as they would be without one.
        answers, votes, rights = Answers(self.comparison), Counter[str](), Counter[str]()
        for answer, count in spellings.items():
            votes[first := answers.canonical(answer)] += count
            rights[first] += count * verdicts[answer]
        right, cut_off = rights.total(), sum(sample.cut_off for sample in samples)

        self._record("pass@k", n, pass_at(n, right))
        self._record("maj@k", n, majority_at(n, ((votes[a], rights[a]) for a in votes)).tolist())
        ranked = [
            ((answer is not None, sample.logprob), answer is not None and verdicts[answer])
            for sample, answer in zip(samples, found, strict=True)
            if sample.logprob is not None
        ]
        if len(ranked) == n:
            self._record("best@k", n, best_at(ranked).tolist())

        self.problems += 1
        self.sizes[n] += 1
        self.samples += n
        self.right += right
        self.cut_off += cut_off
        self.no_answer += sum(read) - spellings.total()
        self.never_right += right == 0
        self.always_right += right == n
        if right < n:
            given = [Given(a, count, verdicts[a]) for a, count in votes.most_common(_COMMONEST)]
            example = samples[found.index(given[0].answer) if given else 0].text
            hard = Hard(problem.row, problem.question, reference, n, right, cut_off, given, example)
            insort(self.hardest, hard, key=lambda one: one.order)
            del self.hardest[HARDEST:]

    def _record(self, metric: str, n: int, chances: Iterable[float]) -> None:
        for k, chance in zip(sizes_up_to(n), chances, strict=True):
            self._means[metric][k].add(chance)
