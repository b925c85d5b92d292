"""What rows cost, and which drafts get them, on machines whose times are made up."""

import math
import random

import numpy as np
import pytest
from kvfork._kernels.drafter import Budget, Proposals, StepCost


def measured(free_rows):
    """By a machine that is noisy, slows down threefold, stalls, and runs prompts now and then."""
    cost, rng = StepCost(8, 0), random.Random(0)
    for step in range(600):
        rows = rng.choice([1, 2, 4, 8, 16, 32]) * bool(step % 20)
        seconds = (free_rows + rows) * (1 + step / 300) * math.exp(rng.gauss(0, 0.1))
        cost.observe(rows, rows > 1, seconds * (50 if step % 47 == 0 else 1))
    return cost


def proposals(*drafts, remaining=None):
    """Each token is its place in its draft."""
    owners, tokens = zip(
        *[(i, j) for i, one in enumerate(drafts) for j in range(len(one))], strict=True
    )
    chances = np.concatenate(list(map(np.cumprod, drafts))).tolist()
    return Proposals(tokens, owners, chances, remaining or [100.0] * len(drafts)), len(drafts)


def chosen(cost, found, spare=99, in_flight=(), calls=()):
    drafts, waits = Budget(cost).choose(*found, spare, in_flight, list(calls))
    counts = [0] * found[1]
    for at, counts[at], draft in drafts:
        first = in_flight[at] if in_flight else 0
        assert draft == list(range(first, first + counts[at]))
    return counts, waits


@pytest.mark.parametrize("free_rows", [0.5, 6, 200])
def test_the_cost_of_rows_is_learnt_through_noise_and_drift(free_rows):
    cost, rows = measured(free_rows), np.array([1, 4, 16, 32])
    times = np.vectorize(cost.of)(rows) * cost.toll ** (rows > 1)
    assert times / times[0] == pytest.approx((free_rows + rows) / (free_rows + 1), rel=0.15)


def test_the_dearer_rows_are_the_fewer_are_spent():
    found = proposals([0.7] * 8)
    [dear], [middling], [cheap] = (chosen(measured(rows), found)[0] for rows in (0.1, 3, 200))
    assert 0 == dear < middling < cheap


def test_what_was_learnt_fades_so_that_drafts_are_tried_again():
    cost = measured(0.1)
    for _ in range(3000):
        cost.observe(1, False, 1.0)
    assert chosen(cost, proposals([0.7] * 8))[0] > [1]


def test_spare_rows_go_to_likely_drafts_and_to_samples_that_end_last():
    free = StepCost(math.inf, 0)
    assert chosen(free, proposals([0.5] * 4, [0.9] * 4), 4)[0] == [0, 4]
    found = proposals([0.5] * 4, [0.9] * 4, remaining=[100.0, 20.0])
    assert chosen(free, found, 4, calls=[0, 0])[0] == [4, 0]
    assert chosen(free, found, 4, calls=[0, 1])[0] == [1, 3]
    assert chosen(free, found, 8, calls=[0, 0])[0] == [4, 4]


def test_an_overlapped_step_is_waited_for_only_if_enough_of_it_gains():
    cost, none = StepCost(math.inf, 0.1), [[]] * 60
    assert chosen(cost, proposals([0.5], [0.5]), in_flight=[0, 0]) == ([1, 1], True)
    counts, waits = chosen(cost, proposals([0.5], [0.9] * 5, *none), in_flight=[1] * 62)
    assert (counts, waits) == ([0, 4] + [0] * 60, False)
