import random

import pytest
from paper_engine import PaperEngine, PaperSequence

from kvfork.core.closed_form import blocks_for

POLICIES = [{}, {"prefix_cache": False}, {"share": False}]


def tokens(rng, count):
    return [rng.randrange(2) for _ in range(count)]


@pytest.mark.parametrize("policy", POLICIES, ids=str)
@pytest.mark.parametrize("seed", range(100))
def test_requests_that_fit_finish_as_in_a_large_pool(seed, policy):
    rng = random.Random(seed)
    size = rng.choice([1, 2, 3, 16])
    requests = [
        (tokens(rng, rng.randint(1, 40)), rng.randint(1, 6), rng.randint(1, 20))
        for _ in range(rng.randint(1, 5))
    ]
    least = max(blocks_for(len(prompt) + new, size) for prompt, _, new in requests)
    seats = rng.choice([None, 1, 3])
    tight = PaperEngine(
        least + rng.choice([0, 1, 9]), size, rng.choice([1, 7, 64]), max_num_seqs=seats, **policy
    )
    roomy = PaperEngine(10_000, size)
    for request in requests:
        tight.submit(*request)
        roomy.submit(*request)
    assert tight.run() == roomy.run()
    assert len(tight.finished) == sum(n for _, n, _ in requests)
    assert tight.pool.used == 0


@pytest.mark.parametrize("policy", POLICIES, ids=str)
@pytest.mark.parametrize("seed", range(100))
def test_random_trees_read_their_own_cache(seed, policy):
    rng = random.Random(seed)
    size = rng.choice([1, 3, 4, 16])
    engine = PaperEngine(48 // size + rng.choice([0, 2, 500]), size, rng.choice([5, 64]), **policy)
    scheduler, live = engine.scheduler, []
    for _ in range(60):
        action = rng.choice(
            ["root", "fork", "append", "rewind", "extend", "extend", "free", "drop"]
        )
        if action == "root" or not live:
            live.append(PaperSequence(tokens(rng, rng.randint(1, 20))))
            continue
        one = rng.choice(live)
        if action == "fork":
            children = [PaperSequence(one.tokens, salt=rng.random()) for _ in range(2)]
            scheduler.fork(one, children)
            live += children
        elif action == "append":
            one.append(tokens(rng, min(rng.randint(1, 9), 48 - one.length)))
        elif action == "rewind":
            one.length = rng.randint(1, one.length)
            del one.tokens[one.length :]
            scheduler.rewind(one, one.length - 1)
        elif action == "extend":
            batch = [s for s in rng.sample(live, min(4, len(live))) if s.length < 48]
            for sequence in batch:
                sequence.goal = min(48, sequence.length + rng.randint(1, 8))
                scheduler.add(sequence)
            engine.run(scheduler.pause)
            assert all(sequence.length == sequence.goal for sequence in batch)
        elif action == "free":
            live.remove(one)
            scheduler.release(one)
        elif rng.random() < 0.2:
            scheduler.drop_cache(live)
        scheduler.check()
    for sequence in live:
        scheduler.release(sequence)
    assert engine.pool.used == 0


def test_the_prompt_is_computed_once_and_memory_follows_the_closed_form():
    engine = PaperEngine(10**9, 16, 512)
    engine.submit([0] * 200, 16, 10)
    engine.run()
    assert engine.scheduler.tokens_computed == 200 + 16 * 9
    assert engine.scheduler.tables.cow_copies == 15
    assert engine.pool.peak_used == len(engine.pool.refs) == 13 + 15 + 16


def test_waves_keep_the_prompt_without_a_prefix_cache():
    engine = PaperEngine(14, 16, 512, prefix_cache=False)
    engine.submit([0] * 200, 32, 10)
    engine.run()
    assert engine.scheduler.preemptions > 0
    assert engine.scheduler.tokens_computed <= 200 + 32 * (8 + 9 + 9)


def test_tokens_without_cache_at_a_fork_are_computed_once_even_if_the_first_user_is_freed():
    engine = PaperEngine(1000, 16, prefix_cache=False)
    root = PaperSequence([1] * 100)
    kids = [PaperSequence(root.tokens, goal=101) for _ in range(3)]
    engine.scheduler.fork(root, kids)
    engine.scheduler.release(root)
    for kid in kids:
        engine.scheduler.add(kid)
        engine.run()
    assert engine.scheduler.tokens_computed == 99 + 3
    assert engine.pool.used == 0


def hits(engine, prompt):
    before = engine.scheduler.prefix_hit_tokens
    engine.submit(prompt, 1, 1)
    engine.run()
    return engine.scheduler.prefix_hit_tokens - before


def test_the_cache_drops_the_least_recently_used_leaves_first():
    engine = PaperEngine(7, 2)
    old, new = [1] * 6, [2] * 6
    assert [hits(engine, old), hits(engine, new), hits(engine, [3] * 4)] == [0, 0, 0]
    assert hits(engine, [*old[:4], 9]) == 4
    assert hits(engine, [*new, 9]) == 4


def test_blocks_after_a_twin_are_found():
    engine = PaperEngine(100, 4)
    prompt = [1] * 8
    hits(engine, prompt)
    engine.submit(prompt, 1, 9)  # Computes the prompt's last block again, for its logits.
    engine.run()
    assert hits(engine, engine.finished[-1].tokens) == 16
