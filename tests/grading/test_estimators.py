"""The closed forms, against going through every subset."""

import math
import random
from collections import Counter
from fractions import Fraction
from itertools import combinations, product
from statistics import fmean

import pytest
from scipy.stats import hypergeom

from kvfork.grading.comparison import comparison_of
from kvfork.grading.estimators import Mean, sizes_up_to
from kvfork.grading.grades import METRICS, Grades
from kvfork.grading.majority import majority_at
from kvfork.grading.problems import Problem, Sample


def by_hand(subset, reads_cut_off):
    """pass, maj and best of these very samples, where "0" is right."""
    voters = [one for one in subset if one.text and (reads_cut_off or not one.cut_off)]
    if not voters:
        return 0, 0, 0
    votes = Counter(one.text for one in voters)
    leaders = [answer for answer in votes if votes[answer] == max(votes.values())]
    likeliest = [one for one in voters if one.logprob == max(one.logprob for one in voters)]
    best = fmean(one.text == "0" for one in likeliest)
    return "0" in votes, ("0" in leaders) / len(leaders), best


def test_each_figure_is_the_mean_over_every_subset():
    for seed in range(150):
        rng = random.Random(seed)
        texts, reads_cut_off = ["", *"012345"[: rng.randint(1, 6)]], seed % 2 == 0
        samples = [
            Sample(rng.choice(texts), rng.random() < 0.2, -rng.randrange(5))
            for _ in range(rng.randint(1, 11))
        ]
        comparison = comparison_of("exact")
        grades = Grades(comparison, comparison.find, reads_cut_off)
        grades.add(Problem(0, "", "0", samples))
        for k in sizes_up_to(len(samples)):
            subsets = [by_hand(subset, reads_cut_off) for subset in combinations(samples, k)]
            figures = [grades.curve(metric)[k].value for metric in METRICS]
            assert figures == pytest.approx(list(map(fmean, zip(*subsets, strict=True))), abs=1e-11)


def test_a_vote_of_hundreds_agrees_with_counting_in_integers():
    n, sizes = 150, (20, 19, 20)  # The others have no vote.
    expected = dict.fromkeys(sizes_up_to(n), Fraction())
    for votes in product(*(range(size + 1) for size in sizes)):
        if 0 < votes[0] == max(votes):
            ways = Fraction(math.prod(map(math.comb, sizes, votes)), votes.count(votes[0]))
            for k in filter(sum(votes).__le__, expected):
                expected[k] += ways * math.comb(n - sum(sizes), k - sum(votes))
    chances = [float(ways / math.comb(n, k)) for k, ways in expected.items()]
    assert majority_at(n, [(20, 20), (19, 0), (20, 0)]) == pytest.approx(chances, abs=1e-11)


def test_a_vote_of_thousands_between_two_answers_is_hypergeometric():
    n, right = 3000, 1520
    ks = sizes_up_to(n)
    expected = [
        hypergeom.sf(k // 2, n, right, k) + (k % 2 == 0) * hypergeom.pmf(k // 2, n, right, k) / 2
        for k in ks
    ]
    assert majority_at(n, [(right, right), (n - right, 0)]) == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize("size", [1, 2, 5])
def test_a_thousand_answers_that_tie_share_the_win(size):
    chances = majority_at(1000 * size, [(size, size)] + [(size, 0)] * 999)
    assert chances == pytest.approx([1 / 1000] * len(chances), rel=1e-9)


def test_several_answers_may_be_right():
    assert majority_at(9, [(4, 4), (3, 3), (1, 1), (1, 1)]) == pytest.approx([1] * 5)


def test_for_right_or_wrong_the_interval_is_agresti_and_coulls():
    mean = Mean()
    for chance in [1] * 15 + [0] * 35:
        mean.add(chance)
    middle = (15 + 1.92073) / (50 + 3.84146)
    reach = 1.95996 * math.sqrt(middle * (1 - middle) / (50 + 3.84146))
    assert mean.value == 0.3
    assert mean.interval == pytest.approx((middle - reach, middle + reach), abs=1e-5)
