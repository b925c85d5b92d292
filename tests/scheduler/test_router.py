"""The router: what stays together, what spreads, and what it keeps count of."""

import random
from collections import Counter
from itertools import count

import pytest

from kvfork.scheduler.router import Router

PIECE = 16
_names = count()


def text(tokens, after=()):
    """The keys of a new prompt: `after`, and so many tokens of its own."""
    return [*after, *(next(_names) for _ in range(tokens // PIECE))]


def make(workers, capacity=None, seats=256):
    return Router(workers, PIECE, capacity, seats)


def send(router, keys, n=1, **options):
    return router.route(keys, len(keys) * PIECE + 3, n, **options)


def answer(router, keys, **options):
    (route,) = send(router, keys, **options)
    router.finished(route)
    return route.worker


def burst(router, prompts):
    """How many each worker gets, from the fewest to the most."""
    return sorted(Counter(send(router, keys)[0].worker for keys in prompts).values())


@pytest.mark.parametrize("shared", [0, 32, 1000, 30_000])
@pytest.mark.parametrize(("workers", "prompts"), [(2, 16), (2, 32), (8, 400)])
def test_a_burst_spreads_evenly(workers, prompts, shared):
    system = text(shared)
    counts = burst(make(workers), [text(64, system) for _ in range(prompts)])
    assert counts == [prompts // workers] * workers


@pytest.mark.parametrize(("shared", "question"), [(32, 0), (500, 64)])
def test_a_burst_spreads_evenly_after_one_worker_has_warmed_up(shared, question):
    router, system = make(2), text(shared)
    answer(router, text(question, system))
    assert burst(router, [text(300, system) for _ in range(16)]) in ([8, 8], [7, 9])


def test_prompts_shorter_than_a_piece_spread():
    assert burst(make(4), [[]] * 16) == [4] * 4


def test_a_key_for_the_whole_prompt_tells_repeats_from_look_alikes():
    def workers(prompts):
        router = make(2)
        return Counter(router.route(keys, 40)[0].worker for keys in prompts)

    assert workers([["a", "b", tail] for tail in range(16)]) == {0: 8, 1: 8}
    assert workers([["a", "b", "c"]] * 16) == {0: 16}


@pytest.mark.parametrize("size", [8, 16])
@pytest.mark.parametrize("tokens", [16, 100, 4000])
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_group_of_requests_with_one_prompt_stays_together(size, tokens, interleaved):
    router, system = make(4), text(48)
    prompts = [text(tokens, system) for _ in range(16)]
    order = prompts * size if interleaved else [keys for keys in prompts for _ in range(size)]
    places = {(keys[-1], send(router, keys)[0].worker) for keys in order}
    assert Counter(worker for _, worker in places) == dict.fromkeys(range(4), 4)


def test_hundreds_of_requests_with_one_prompt_spread():
    assert burst(make(4), [text(100)] * 256) == [64] * 4


def test_questions_on_many_documents_meet_their_document():
    router, places = make(4), []
    for document in [text(20_000) for _ in range(12)]:
        places += {send(router, text(64, document))[0].worker for _ in range(32)}
    assert len(places) <= 12 + 3  # Only the first finds idle workers, and is copied to them.


@pytest.mark.parametrize(("others", "follows"), [(0, True), (10, True), (100, False)])
def test_a_later_turn_follows_unless_its_worker_is_far_busier(others, follows):
    router, first = make(4), text(400)
    home = answer(router, first)
    for _ in range(others):
        router.started(send(router, text(100), worker=home)[0])
    assert (send(router, text(200, first))[0].worker == home) == follows


def test_forks_of_one_response_meet():
    router, first = make(4), text(400)
    home = answer(router, first)
    response = text(100, first)
    assert {send(router, text(32, response))[0].worker for _ in range(12)} == {home}


def test_a_turn_does_not_queue_for_a_seat_to_save_a_short_prompt():
    for seats, follows in ((256, True), (2, False)):
        router, first = make(2, seats=seats), text(400)
        home = answer(router, first)
        send(router, [], 10, worker=home)
        assert (send(router, text(50, first))[0].worker == home) == follows


def test_conversations_behind_a_system_prompt_use_every_idle_pool():
    router, system = make(4), text(512)
    counts = Counter(answer(router, text(2000, system)) for _ in range(200))
    assert max(counts.values()) <= 55


@pytest.mark.parametrize(
    ("workers", "tokens", "n", "seats", "parts"),
    [
        (8, 50, 256, 256, [32] * 8),
        (64, 50, 256, 256, [4] * 64),
        (8, 50, 16, 256, [16]),
        (8, 4000, 8, 256, [8]),
        (8, 4000, 32, 256, [32]),
        (8, 4000, 128, 256, [32] * 4),
        (8, 30_000, 128, 256, [128]),
        (8, 30_000, 128, 32, [32] * 4),
    ],
)
def test_a_large_n_is_split_where_computing_the_prompt_again_pays(workers, tokens, n, seats, parts):
    routes = send(make(workers, seats=seats), text(tokens), n)
    assert [len(route.samples) for route in routes] == parts


def test_a_split_evens_the_load_and_stops_when_all_are_busy():
    router = make(2)
    send(router, [], 40, worker=0)
    assert {r.worker: len(r.samples) for r in send(router, [], 100)} in (
        {0: 30, 1: 70},
        {0: 31, 1: 69},
    )
    assert [len(send(router, text(500), 32)) for _ in range(20)][-10:] == [1] * 10


def test_a_worker_that_comes_back_has_no_cache_and_is_not_flooded():
    router, first = make(3), text(4000)
    answer(router, first, worker=2)
    router.down(2)
    assert {answer(router, text(500)) for _ in range(300)} == {0, 1}
    router.up(2)
    assert Counter(answer(router, text(500)) for _ in range(30)) == {0: 10, 1: 10, 2: 10}
    send(router, [], worker=2)
    assert answer(router, first) != 2


@pytest.mark.parametrize("how", ["forgotten", "evicted", "kept"])
def test_a_cache_that_is_gone_draws_nothing(how):
    router, first = make(2, capacity=10_000), text(4000)
    answer(router, first, worker=0)
    answer(router, text(8000 if how == "evicted" else 5000), worker=0)
    if how == "forgotten":
        router.forget()
    assert answer(router, first) == (0 if how == "kept" else 1)


def test_there_is_no_route_to_a_worker_that_is_down():
    router = make(2)
    router.down(0)
    with pytest.raises(LookupError, match="worker 0 is down"):
        send(router, [], worker=0)
    router.down(1)
    with pytest.raises(LookupError, match="no worker is up"):
        send(router, [])


@pytest.mark.parametrize("seed", range(12))
def test_the_books_balance_whatever_happens(seed):
    draw = random.Random(seed)
    workers = draw.choice([1, 2, 5])
    router = make(workers, draw.choice([None, 8, 300, 2000]), draw.choice([1, 4, 256]))
    up, prompts, running = set(range(workers)), [[]], []
    for _ in range(150):
        action, worker = draw.random(), draw.randrange(workers)
        if action < 0.5 and up:
            earlier = draw.choice(prompts)
            keys = text(draw.choice([0, 20, 200]), earlier[: draw.choice([1, 5, 20, None])])
            prompts.append(keys)
            n, split = draw.choice([1, 1, 3, 17, 300]), draw.random() < 0.8
            pin = worker if worker in up and draw.random() < 0.2 else None
            routes = send(router, keys, n, split=split, worker=pin)
            assert [index for route in routes for index in route.samples] == list(range(n))
            assert all(route.samples and route.worker in up for route in routes)
            assert split or len(routes) == 1
            assert pin is None or [route.worker for route in routes] == [pin]
            running += routes
        elif action < 0.6 and running:
            router.started(draw.choice(running))
        elif action < 0.9 and running:
            router.finished(running.pop(draw.randrange(len(running))))
        elif action < 0.93:
            router.down(worker)
            up.discard(worker)
        elif action < 0.99:
            router.up(worker)
            up.add(worker)
        else:
            router.forget()
        router.check()
    for route in running:
        router.finished(route)
    router.check()
    assert not any(map(router.load, range(workers)))
