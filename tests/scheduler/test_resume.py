"""What windows and states cost: the bytes that are held, and the tokens that are computed again."""

import pytest
from paper_engine import PaperEngine, PaperSequence

from kvfork.scheduler.kinds import CacheBytes

WINDOWS = CacheBytes(block=4, window_block=22, window=512)  # As in Gemma 3 1B.
STATES = CacheBytes(block=1, state=100)  # As in Qwen3.5-0.8B.
SMALL_WINDOWS = CacheBytes(block=1, window_block=5, window=32)
BOTH = pytest.mark.parametrize("sizes", [SMALL_WINDOWS, STATES], ids=["window", "state"])
EITHER_WAY = pytest.mark.parametrize("prefix_cache", [True, False])


def engine_of(sizes, blocks=100_000, **options):
    return PaperEngine(blocks, 16, 512, sizes=sizes, checked=False, **options)


def cost(engine, prompt, n=1, new=1):
    """The tokens that a request computes."""
    before = engine.scheduler.tokens_computed
    engine.submit(prompt, n, new)
    engine.run()
    engine.scheduler.check()
    return engine.scheduler.tokens_computed - before


def cost_of_extending(engine, branches, new=1):
    before = engine.scheduler.tokens_computed
    for branch in branches:
        engine.extend(branch, new)
    engine.run()
    engine.scheduler.check()
    return engine.scheduler.tokens_computed - before


def rewind(engine, branch, length):
    del branch.tokens[length:]
    branch.length = length
    engine.scheduler.rewind(branch, length - 1)


def test_long_samples_hold_only_their_windows():
    engine = engine_of(WINDOWS)
    engine.submit([0] * 16, 16, 4080)
    while engine.scheduler.busy:
        step = engine.scheduler.schedule()
        engine.scheduler.commit(step)
        for sequence, _, _ in step.chunks:  # Drawing would take the square of the length.
            sequence.tokens.append(sequence.salt)
            sequence.length += 1
            if sequence.forks:
                kids = [PaperSequence(sequence.tokens, sequence.goal, i + 1) for i in range(15)]
                engine.scheduler.fork(sequence, kids, 16, sequence.request)
                sequence.forks = 0
            if sequence.length == sequence.goal:
                engine.scheduler.release(sequence)
    assert engine.pool.peak_used == 1 + 16 * 255
    assert engine.cache.peak_used == engine.pool.peak_used * 4 + 16 * 34 * 22
    assert engine.cache.peak_used < 0.3 * engine.pool.peak_used * 26


def test_a_sequence_longer_than_the_pool_has_blocks_runs_in_its_window():
    engine = PaperEngine(6, 16, 512, sizes=SMALL_WINDOWS)
    assert engine.cache.max_length == 16 * 16
    assert cost(engine, [1] * 250, new=6) == 255


@EITHER_WAY
def test_samples_share_one_state_until_they_write(prefix_cache):
    engine = engine_of(STATES, prefix_cache=prefix_cache)
    assert cost(engine, [1] * 200, n=8, new=40) == 200 + 8 * 39
    assert engine.cache.peak_states_used == 1 + 8
    assert engine.pool.cow_copies == 7


@BOTH
@EITHER_WAY
@pytest.mark.parametrize("blocks", [20, 30, 130, 230, 330])
@pytest.mark.parametrize("n", [2, 3, 32])
def test_waves_compute_the_prompt_once(sizes, prefix_cache, blocks, n):
    engine = engine_of(sizes, blocks, prefix_cache=prefix_cache)
    starts = []
    schedule = engine.scheduler.schedule

    def watched(**options):
        step = schedule(**options)
        starts.extend(start for _, start, _ in step.chunks)
        return step

    engine.scheduler.schedule = watched
    cost(engine, [1] * 200, n, new=50)
    assert len(engine.finished) == n
    assert sum(start < 192 for start in starts) == 1


@pytest.mark.parametrize("computed", [True, False])
def test_idle_forks_hold_one_state(computed):
    engine, root = engine_of(STATES), PaperSequence([1] * 100)
    if computed:
        cost_of_extending(engine, [root])
    kids = engine.fork(root, 1000)
    assert cost_of_extending(engine, kids[:1]) == (1 if computed else 100)
    assert cost_of_extending(engine, kids[1:3]) == 2
    for kid in kids[:3]:
        engine.scheduler.release(kid)
    assert engine.cache.states_used == 1


@EITHER_WAY
@pytest.mark.parametrize("length", [1, 1024, 1025, 2048, 2990, 3000, 3100])
def test_a_rewind_computes_at_most_1024_tokens_again(prefix_cache, length):
    engine, branch = engine_of(STATES, prefix_cache=prefix_cache), PaperSequence([1] * 3000)
    cost_of_extending(engine, [branch], 150)
    rewind(engine, branch, length)
    assert cost_of_extending(engine, [branch]) <= 1024


@BOTH
@EITHER_WAY
def test_taking_back_an_extend_computes_nothing_again(sizes, prefix_cache):
    engine, branch = engine_of(sizes, prefix_cache=prefix_cache), PaperSequence([1] * 301)
    for _ in range(3):
        assert cost_of_extending(engine, [branch], 100) in (100, 400)
        rewind(engine, branch, 301)
    assert engine.scheduler.tokens_computed == 300 + 3 * 100


@BOTH
@pytest.mark.parametrize("length", [5, 16, 17, 100, 512, 513, 1100])
def test_the_same_prompt_again_costs_a_block(sizes, length):
    engine = engine_of(sizes)
    cost(engine, [1] * length, new=50)
    assert cost(engine, [1] * length) <= 16


@BOTH
@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("new", [1, 12, 13, 77])
@pytest.mark.parametrize("kept", [None, 100, 94])
def test_a_chats_next_turn_costs_a_block_of_what_it_shares(sizes, n, new, kept):
    engine = engine_of(sizes)
    cost(engine, [1] * 100, n, new)
    shared = engine.finished[-1].tokens[:kept]
    assert cost(engine, shared + [7] * 30) <= 30 + 16


@BOTH
@pytest.mark.parametrize("system", [3, 16, 20, 47, 700])
@pytest.mark.parametrize("together", [True, False])
def test_the_third_request_with_a_system_prompt_hits(sizes, system, together):
    engine = engine_of(sizes)
    for user in range(6):
        engine.submit([1] * system + [user + 2] * 90, 1, 1)
        if not together:
            engine.run()
    engine.run()
    assert engine.scheduler.tokens_computed <= 6 * 90 + 2 * system + 4 * (system % 16)


def test_checkpoints_take_half_the_pool_at_most_and_make_nobody_wait():
    steps = {}
    for prefix_cache in (True, False):
        engine = engine_of(STATES, 800, prefix_cache=prefix_cache)
        for prompt in range(30):
            engine.submit([prompt] * 70, 2, 40)
        while engine.scheduler.busy:
            engine.step()
            cached = len(engine.cache._hybrid._states._cached)
            assert cached * STATES.state <= engine.cache.capacity // 2
        steps[prefix_cache] = engine.steps
    assert steps[True] <= steps[False]


def test_a_branch_that_grows_a_token_at_a_time_keeps_few_states():
    engine, branch = engine_of(STATES), PaperSequence([1] * 40)
    for _ in range(300):
        cost_of_extending(engine, [branch])
    assert len(engine.cache._hybrid._states._cached) <= 5


@BOTH
@EITHER_WAY
def test_an_evicted_branch_goes_back_to_its_parent(sizes, prefix_cache):
    blocks = 250 if sizes.state else 30
    engine, root = engine_of(sizes, blocks, prefix_cache=prefix_cache), PaperSequence([1] * 300)
    cost_of_extending(engine, [root])
    kids = engine.fork(root, 20)
    for kid in kids:
        assert cost_of_extending(engine, [kid], 40) == 40
    assert kids[0].computed == root.computed == 300
    assert cost_of_extending(engine, kids[:1]) <= 41
