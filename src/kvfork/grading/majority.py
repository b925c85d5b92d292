"""maj@k: the chance that a vote among k of n samples is right, over all such subsets.

Take each sample with the chance p = k / n, and the answers' votes are independent binomials.
Given that k were taken, every subset is as likely. An answer with m votes wins if no rival has
more, and shares the win with j that tie: 1 / (j + 1), the integral of t^j from 0 to 1. So, with
z to count the samples that were taken, its chance is the coefficient of z^k in

    sum over m of   P(m) z^m   x   (1 - p + pz)^(samples with no vote)
                               x   integral of the product over rivals of
                                       sum over i < m of P(i) z^i   +   t P(m) z^m

divided by the chance that k were taken. A Fourier sum reads off the coefficient and Gauss's rule
does the integral, each with enough points to leave only rounding.
"""

import math
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from kvfork.grading.estimators import Floats, sizes_up_to

_NEGLIGIBLE = 1e-18
_TOGETHER = 64  # Up to this n, one pass for all k costs less than a pass for each.


def majority_at(n: int, answers: Iterable[tuple[int, int]]) -> Floats:
    """For each of `sizes_up_to(n)`. An answer is its votes, and how many of those are right."""
    pairs = list(answers)
    votes = tuple(sorted(votes for votes, _ in pairs))
    right = Counter[int]()
    for size, count in pairs:
        right[size] += count
    chances = np.zeros(len(sizes_up_to(n)))
    for size, count in (+right).items():
        chances += _wins(n, votes, size) * (count / size)
    return chances


@lru_cache(maxsize=4096)
def _wins(n: int, votes: tuple[int, ...], size: int) -> Floats:
    """The chances of an answer that has `size` of the `votes`, which ascend."""
    ks = sizes_up_to(n)[:-1]
    rivals = Counter(votes) - Counter([size])
    passes = [ks] if ks and n <= _TOGETHER else [(k,) for k in ks]
    of_all = (size == votes[-1]) / votes.count(size)
    return np.concatenate([*(_wins_among(n, some, size, rivals) for some in passes), [of_all]])


def _wins_among(n: int, ks: tuple[int, ...], size: int, rivals: Counter[int]) -> Floats:
    """Arrays are k x pair of m and t x z."""
    p = np.array(ks)[:, None, None] / n
    own = _binomial(n, ks, size)
    likely = np.flatnonzero(own[:, 1 : ks[-1] + 1].max(axis=0) > _NEGLIGIBLE) + 1
    sizes = np.array(sorted(rivals.elements()))
    ties = np.minimum(len(sizes) - np.searchsorted(sizes, likely), ks[-1] // likely - 1)
    rules = [_gauss(most) for most in ties.tolist()]
    m = np.repeat(likely, [rule.shape[1] for rule in rules])
    t, weights = np.concatenate(rules, axis=1)

    roots, z = _roots(n, ks)
    powers = roots[np.arange(m[-1] + 1)[:, None] * z % len(roots)]
    one = 1 - p + p * roots[z]  # Of one sample, taken or not.
    product = (own[:, m] * weights)[..., None] * powers[m]
    product *= one ** int(n - size - sizes.sum())
    for rival, count in rivals.items():
        reach = np.searchsorted(m, rival, side="right")  # Beyond it, this rival always loses.
        terms = _binomial(n, ks, rival)[:, : len(powers), None] * powers[: rival + 1]
        tied = terms[:, m[:reach]]
        factor = terms.cumsum(axis=1)[:, m[:reach] - 1] + t[:reach, None] * tied
        product[:, :reach] *= factor**count
        product[:, reach:] *= one ** (rival * count)

    # The other half of the roots gives the conjugates.
    back = np.where(z, 2, 1) * roots[-np.array(ks)[:, None] * z % len(roots)] / len(roots)
    coefficients: Floats = (product.sum(axis=1) * back).real.sum(axis=1)
    return coefficients / _binomial(n, ks, n)[range(len(ks)), ks]


def _roots(n: int, ks: tuple[int, ...]) -> tuple[NDArray[np.complex128], NDArray[np.int64]]:
    """An odd number of the roots of one, and the indices of the upper half.

    L roots add the coefficients at k ± L, which Bernstein's inequality puts below e^-40.
    """
    spread = max(math.sqrt(k * (n - k) / n) for k in ks)
    count = min(n + 1, math.ceil(27 + 9 * spread)) | 1
    return np.exp(2j * np.pi / count * np.arange(count)), np.arange(count // 2 + 1)


@lru_cache(maxsize=256)
def _binomial(n: int, ks: tuple[int, ...], size: int) -> Floats:
    """k x i: the chance that i of `size` samples are taken."""
    p, i = np.array(ks)[:, None] / n, np.arange(size + 1)
    logs = _log_factorials(n)
    ways = logs[size] - logs[i] - logs[size - i]
    chances: Floats = np.exp(ways + i * np.log(p) + (size - i) * np.log1p(-p))
    return chances


@lru_cache(maxsize=16)
def _log_factorials(n: int) -> Floats:
    return np.array([math.lgamma(i + 1) for i in range(n + 1)])


@lru_cache(maxsize=1024)
def _gauss(degree: int) -> Floats:
    """Points in (0, 1) and their weights. On t^d, N of them are off by about exp(-4 N^2 / d)."""
    count = min(degree // 2, math.ceil(3.2 * math.sqrt(degree))) + 1
    points, weights = np.polynomial.legendre.leggauss(count)
    return np.array([(points + 1) / 2, weights / 2])
