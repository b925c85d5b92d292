import random
from itertools import cycle, product

import pytest
from paper_engine import PaperEngine, PaperSequence

from kvfork.scheduler.kinds import CacheBytes
from kvfork.scheduler.sequence import Caller, Request

POLICIES = [{}, {"prefix_cache": False}, {"share": False}]
KINDS = ["full", "window", "state"]
SETUPS = list(product(POLICIES, KINDS))


def seeded(*known):
    """The first seeds and the known ones run in every set-up, and each of the others in one."""
    cases = [(seed, *setup) for seed in (*range(18), *known) for setup in SETUPS]
    cases += [(seed, *setup) for seed, setup in zip(range(18, 100), cycle([*SETUPS, SETUPS[2]]))]
    return pytest.mark.parametrize(("seed", "policy", "kind"), cases, ids=str)


def manner(seed):
    """Steps one by one, or with the next scheduled while one is in flight; with drafts or none."""
    return {"overlap": seed % 2 == 1, "drafting": random.Random(seed) if seed % 4 > 1 else None}


def tokens(rng, count):
    return [rng.randrange(2) for _ in range(count)]


def sizes_of(kind, rng):
    block = rng.choice([0, 2, 3, 3, 7])
    if kind == "window":
        return CacheBytes(block, window_block=rng.choice([1, 5]), window=rng.choice([1, 2, 5, 16]))
    return CacheBytes(block, state=rng.choice([1, 5, 40])) if kind == "state" else CacheBytes()


def least_blocks(tokens, block_size, sizes):
    return PaperEngine(1, block_size, sizes=sizes).cache.least_blocks(tokens)


@seeded()
@pytest.mark.grid(90)
def test_requests_that_fit_finish_as_in_a_large_pool(seed, policy, kind):
    rng = random.Random(seed)
    policy = {**policy, "sizes": sizes_of(kind, random.Random(seed))}
    size = rng.choice([1, 2, 3, 16])
    requests = [
        (tokens(rng, rng.randint(1, 40)), rng.randint(1, 6), rng.randint(1, 20))
        for _ in range(rng.randint(1, 5))
    ]
    longest = max(len(prompt) + new for prompt, _, new in requests)
    least = least_blocks(longest, size, policy["sizes"])
    seats = rng.choice([None, 1, 3])
    tight = PaperEngine(
        least + rng.choice([0, 1, 9, 60]),
        size,
        rng.choice([1, 7, 64]),
        max_num_seqs=seats,
        **manner(seed),
        **policy,
    )
    roomy = PaperEngine(10_000, size)
    callers = [Caller(), Caller(), None]
    for request in requests:
        tight.submit(*request, rng.choice(callers))
        roomy.submit(*request)
        for _ in range(rng.choice([0, 0, 5])):
            if tight.scheduler.busy:
                tight.step()
    assert tight.run() == roomy.run()
    assert len(tight.finished) == sum(n for _, n, _ in requests)
    assert tight.pool.used == tight.cache.used == 0


@seeded(451, 1134)
@pytest.mark.grid(90)
def test_random_trees_read_their_own_cache(seed, policy, kind):
    rng = random.Random(seed)
    size = rng.choice([1, 3, 4, 16])
    sizes = sizes_of(kind, random.Random(seed))
    blocks = least_blocks(48, size, sizes) + rng.choice([0, 2, 40, 500])
    engine = PaperEngine(blocks, size, rng.choice([5, 64]), sizes=sizes, **policy, **manner(seed))
    scheduler, live, before = engine.scheduler, [], {}
    actions = ["root", "fork", "fork", "append", "rewind", "free", "drop", *["extend", "step"] * 3]
    for _ in range(120):
        action = rng.choice(actions)
        if action == "root" or not live:
            live.append(PaperSequence(tokens(rng, rng.randint(1, 20))))
            continue
        one = rng.choice(live)
        if action == "fork":  # One that is being extended forks as it was before.
            live += engine.fork(one, 2, before[one] if one.request else None)
        elif action == "step":
            for _ in range(rng.randint(1, 6)):
                if scheduler.busy:
                    engine.step()
        elif action == "free":
            live.remove(one)
            if one.request:
                scheduler.close(one.request)
            scheduler.release(one)
        elif action == "drop":
            if rng.random() < 0.2:
                scheduler.drop_cache(live)
        elif action == "extend":
            for sequence in rng.sample(live, min(4, len(live))):
                if sequence.length < 48 and not sequence.request:
                    before[sequence] = sequence.length
                    engine.extend(sequence, min(48 - sequence.length, rng.randint(1, 8)))
        elif action == "append" and not one.request:
            one.append(tokens(rng, min(rng.randint(1, 9), 48 - one.length)))
        else:
            if one.request:
                scheduler.close(one.request)
            one.length = rng.randint(1, one.length)
            del one.tokens[one.length :]
            scheduler.rewind(one, one.length - 1)
        scheduler.check()
    engine.run()
    assert not any(sequence.request for sequence in live)
    for sequence in live:
        scheduler.release(sequence)
    assert engine.pool.used == engine.cache.used == 0


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("policy", "kind"), SETUPS, ids=str)
def test_drafts_cost_only_the_rejected_tokens_and_leave_nothing_of_them(seed, policy, kind):
    rng = random.Random(seed)
    size, sizes, prompt = rng.choice([1, 4, 16]), sizes_of(kind, rng), tokens(rng, 21)
    plain = PaperEngine(4000, size, sizes=sizes, **policy)
    drafted = PaperEngine(4000, size, sizes=sizes, drafting=rng, **policy)
    for engine in (plain, drafted):
        engine.submit(prompt, 3, 50)
        engine.run()
        engine.submit([*min(one.tokens for one in engine.finished), 7], 1, 1)
    assert drafted.run() == plain.run()
    assert drafted.accepted > 50
    assert drafted.steps < 0.7 * plain.steps
    assert drafted.scheduler.tokens_computed == plain.scheduler.tokens_computed
    assert not any(9 in content for _, content in drafted.pool.index.keys.values())


@pytest.mark.parametrize("kind", KINDS)
def test_runs_are_found_again_only_when_a_table_changes(kind):
    engine, found = PaperEngine(1000, 16, sizes=sizes_of(kind, random.Random(1))), []
    find = engine.scheduler.shared_runs
    engine.scheduler.shared_runs = lambda step: found.append(find(step)) or found[-1]
    engine.submit([1] * 40, 4, 40)
    engine.run()
    assert len(set(found)) == 1 + 3  # The prompt, and the three blocks that samples write to.


def test_the_prompt_is_computed_once_and_memory_follows_the_closed_form():
    engine = PaperEngine(10**9, 16, 512)
    engine.submit([0] * 200, 16, 10)
    engine.run()
    assert engine.scheduler.tokens_computed == 200 + 16 * 9
    assert engine.pool.cow_copies == 15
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
    kids = engine.fork(root, 3)
    engine.scheduler.release(root)
    for kid in kids:
        engine.extend(kid, 1)
        engine.run()
        engine.scheduler.release(kid)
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


def test_blocks_after_a_duplicate_are_found():
    engine = PaperEngine(100, 4)
    prompt = [1] * 8
    hits(engine, prompt)
    engine.submit(prompt, 1, 9)  # Computes the prompt's last block again, for its logits.
    engine.run()
    assert hits(engine, engine.finished[-1].tokens) == 16


def test_a_fork_of_a_fork_runs_though_neither_has_been_scheduled():
    engine = PaperEngine(100, 4)
    request = engine.scheduler.open(Request(3), Caller())
    family = [PaperSequence([1] * 9, goal=12) for _ in range(3)]
    engine.scheduler.add(family[0], request)
    engine.scheduler.fork(family[0], family[1:2], 8, request)
    engine.scheduler.fork(family[1], family[2:], 8, request)
    assert len(engine.run()) == 3
    assert engine.scheduler.tokens_computed == 8 + 3 * 3


def idle_branches(engine, count, length):
    branches = [PaperSequence([i + 5] * length) for i in range(count)]
    for branch in branches:
        engine.extend(branch, 1)
    engine.run()
    return branches


def test_a_request_that_must_wait_evicts_nobody():
    engine = PaperEngine(20, 4, prefix_cache=False)
    branches = idle_branches(engine, 3, 8)
    engine.submit([1] * 37, 1, 3)
    engine.submit([2] * 44, 1, 1)  # 11 blocks, where 4 are free and 6 idle.
    for _ in range(3):
        engine.step()
    assert [branch.computed for branch in branches] == [8] * 3
    engine.run()
    assert [branch.computed for branch in branches] == [8] * 3


@pytest.mark.parametrize(("blocks", "left"), [(8, [16] * 3), (9, [12, 16, 16]), (14, [0, 8, 16])])
def test_eviction_takes_only_what_makes_room_from_the_least_recently_used(blocks, left):
    engine = PaperEngine(20, 4, prefix_cache=False)
    branches = idle_branches(engine, 3, 16)
    engine.submit([1] * 4 * blocks, 1, 1)
    engine.run()
    assert [branch.computed for branch in branches] == left


def test_a_branch_keeps_blocks_that_a_running_sibling_holds():
    engine = PaperEngine(12, 4, prefix_cache=False)
    [root] = idle_branches(engine, 1, 16)
    [kid] = engine.fork(root, 1)
    [other] = idle_branches(engine, 1, 20)
    engine.extend(kid, 20)
    engine.run()
    assert (root.computed, other.computed) == (16, 12)


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_chain_of_forks_that_have_not_run_is_computed_once(order, prefix_cache):
    engine = PaperEngine(1000, 4, prefix_cache=prefix_cache)
    chain = [PaperSequence([1] * 9)]
    for _ in range(30):
        chain += engine.fork(chain[-1], 1)
        chain[-1].append([0, 1, 1])
    for branch in order(chain):
        engine.extend(branch, 1)
    engine.run()
    assert engine.scheduler.tokens_computed <= chain[-1].length + len(chain)
