"""Who waits for whom, in steps."""

import pytest
from paper_engine import PaperEngine

from kvfork.scheduler.sequence import Caller

SHORT = [7] * 15, 2, 8  # A prompt, n and new tokens: 8 steps when alone.
SCARCE = {"steps": (2048, 16, 16), "blocks": (32, 16, 512), "both": (32, 16, 16)}


def crowded(scarce):
    return PaperEngine(*SCARCE[scarce], checked=False)


def warm_up(engine, steps=40):
    for _ in range(steps):
        engine.step()


@pytest.mark.parametrize("scarce", SCARCE)
def test_a_short_request_passes_one_with_many_samples(scarce):
    engine = crowded(scarce)
    engine.submit([1, 2], 1000, 400)
    warm_up(engine)
    assert engine.steps_until_done(engine.submit(*SHORT)) <= 12


@pytest.mark.parametrize("scarce", SCARCE)
def test_a_short_request_passes_a_caller_with_many_prompts(scarce):
    engine, caller = crowded(scarce), Caller()
    for _ in range(1000):
        engine.submit([1, 2], 1, 400, caller)
    warm_up(engine)
    assert engine.steps_until_done(engine.submit(*SHORT)) <= 12


def test_a_short_request_passes_a_queue_of_large_ones():
    engine = PaperEngine(256, 16, 512, checked=False)
    for client in range(8):
        engine.submit([client] * 1200, 16, 200)
    warm_up(engine, 70)
    assert engine.steps_until_done(engine.submit(*SHORT)) <= 12


def test_requests_with_many_samples_share_a_step_evenly():
    engine = crowded("steps")
    requests = [engine.submit([client], 100, 50) for client in range(2)]
    warm_up(engine, 10)
    rows = [sequence.request for sequence, _, _ in engine.scheduler.schedule().chunks]
    assert [rows.count(request) for request in requests] == [8, 8]


def test_callers_with_many_prompts_take_turns():
    engine, callers = PaperEngine(100, 16, 1, checked=False), [Caller(), Caller()]
    for mark, caller in enumerate(callers):
        for _ in range(20):
            engine.submit([mark], 1, 2, caller)
    engine.run()
    assert [sequence.tokens[0] for sequence in engine.finished] == [0, 1] * 20


@pytest.mark.parametrize("large", [([1] * 400, 1, 20), ([1] * 100, 50, 30)])
def test_short_requests_without_end_do_not_starve_a_large_one(large):
    engine = crowded("blocks")
    engine.submit([2], 100, 30)
    warm_up(engine, 5)
    request = engine.submit(*large)
    while request.sequences:
        if engine.scheduler.shares.requests < 12:
            engine.submit([3, engine.steps], 1, 9)
        engine.step()
        assert engine.steps < 2000


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_equal_requests_in_a_tight_pool_go_in_waves(prefix_cache):
    engine = PaperEngine(256, 16, 512, checked=False, prefix_cache=prefix_cache)
    for client in range(8):
        engine.submit([client] * 1200, 16, 64)
    engine.run()
    assert engine.scheduler.tokens_computed <= 1.2 * 8 * (1200 + 16 * 63)
