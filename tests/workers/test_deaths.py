"""A worker's calls go on in another."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice

import pytest
from families import saved
from near_workers import NearRemote, all_up, busy, computed, kill, remotes
from steps import wait_until
from tiny import prompt_of

from kvfork import SamplingParams, StructuredOutputsParams
from kvfork.client.workers import dispatcher
from kvfork.client.workers.messages import WorkerLostError
from kvfork.client.workers.tasks import MAX_DEATHS
from kvfork.client.workers.worker import Worker

PARAMS = SamplingParams(n=3, max_tokens=24, seed=0, ignore_eos=True)
CASES = {
    "plain": {},
    "penalties": {"presence_penalty": 1.0, "repetition_penalty": 1.3, "top_logprobs": 2},
    "ragged": {"stop_token_ids": list(range(3, 320, 12)), "n": 8},
    "stops": {"stop": ["a", "bcd"], "min_tokens": 4, "n": 6},
    "grammar": {"structured_outputs": StructuredOutputsParams(regex="(é|[0-9]){20,}")},
    "measures": {
        "logprobs_mode": "both", "return_entropy": True, "min_confidence": 0.0,
        "confidence_window": 8,
    },
    "processor": {"logits_processors": [lambda tokens, logits: logits.roll(len(tokens))]},
}  # fmt: skip


def by_sample(deltas):
    return sorted(deltas, key=lambda delta: delta.index)


@pytest.mark.parametrize(
    ("case", "family", "merge"),
    [(case, "llama2", False) for case in CASES]
    + [("plain", "llama2", True), ("ragged", "gemma2", True), ("penalties", "qwen3_5", False)],
)
def test_a_stream_goes_on_from_what_was_sent(pair, steps, case, family, merge):
    one, many = pair(saved(family), merge=merge, prefix_cache=False)
    params, prompt = replace(PARAMS, **CASES[case]), prompt_of(40)
    expected = list(one.stream(prompt, params))
    steps.hold(6)
    stream = many.stream(prompt, params)
    sent = sum(min(6, sum(d.index == index for d in expected)) for index in range(params.n))
    found = list(islice(stream, sent))
    [dying] = busy(many)
    kill(many, dying, stays_down=True)
    steps.release()
    assert by_sample([*found, *stream]) == by_sample(expected)
    # The prompt once, and no token is drawn twice.
    assert many.stats().tokens_computed <= len(prompt) + params.n + len(expected)
    assert many.stats().blocks_used == 0


def test_an_unseeded_stream_keeps_what_was_sent(pair, steps, tiny_model):
    one, many = pair()
    steps.hold(4)
    stream = many.stream([5, 6], replace(PARAMS, n=1, seed=None))
    deltas = list(islice(stream, 4))
    kill(many, *busy(many))
    steps.release()
    deltas += stream
    tokens = [token for delta in deltas for token in delta.token_ids]
    assert len(tokens) == 24
    assert one.logprobs([[5, 6]], [tokens]) == [[delta.token_logprobs[0] for delta in deltas]]


def test_a_stopped_sample_stays_stopped(pair, steps):
    _, many = pair()
    steps.hold(2)
    stream = many.stream("a", replace(PARAMS, n=2))
    found = list(islice(stream, 4))
    stream.stop(0)
    [dying] = busy(many)
    steps.advance()
    wait_until(lambda: next(iter(dying.worker._tasks.values())).jobs[0].stopped)
    steps.advance()
    found += islice(stream, 3)
    kill(many, dying)
    steps.release()
    found += stream
    assert [d.finish_reason for d in found if d.index == 0] == [None, None, "abort"]
    assert sum(d.index == 1 for d in found) == 24


@pytest.mark.parametrize("dead", [[0], [0, 1]])
def test_calls_that_are_not_streamed_begin_again(pair, steps, dead):
    one, many = pair()
    prompts = [prompt_of(9, at) for at in range(4)]
    calls = [
        lambda llm: llm.generate(prompts, PARAMS),
        lambda llm: llm.generate("a", replace(PARAMS, n=40)),
        lambda llm: llm.vote(prompts, lambda output: output.token_ids[0] % 2, replace(PARAMS, n=6)),
        lambda llm: llm.extend([llm.branch(one) for one in prompts], replace(PARAMS, n=1)),
    ]
    expected = [call(one) for call in calls]
    steps.hold(3)
    with ThreadPoolExecutor(len(calls)) as pool:
        running = [pool.submit(call, many) for call in calls]
        steps.await_held()
        wait_until(lambda: len(many.client._thread.ask(lambda core: core.all_calls)) == len(calls))
        kill(many, *(remotes(many)[at] for at in dead))
        steps.release()
        assert [one.result() for one in running] == expected
    all_up(many)
    assert many.stats().blocks_used == 0


def test_a_call_that_kills_its_workers_fails_alone(pair):
    one, many = pair()
    for remote in remotes(many):

        def die(commands, remote=remote):
            if any(c.func is Worker.submit and b"poison" in c.keywords["jobs"] for c in commands):
                remote.kill()

        remote.on_send = die
    with pytest.raises(OSError, match=f"{MAX_DEATHS} workers died"):
        many.generate("a", replace(PARAMS, stop=["poison"]))
    assert many.generate("a", PARAMS) == one.generate("a", PARAMS)


def test_calls_wait_for_a_worker_but_not_for_ever(pair, monkeypatch):
    _, many = pair()
    many.generate("abc", PARAMS)
    before = many.stats()
    kill(many, *remotes(many), stays_down=True)
    assert (many.stats().blocks_total, many.stats().steps) == (0, before.steps)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(many.generate, "a", PARAMS)
        wait_until(lambda: many.client.loads()[0].waiting)
        all_up(many)
        assert waiting.result()
    assert sum(computed(many)) < many.stats().tokens_computed
    kill(many, *remotes(many), stays_down=True)
    monkeypatch.setattr(dispatcher, "PATIENCE", 0)
    with pytest.raises(OSError, match="no worker has been up"):
        many.generate("a", PARAMS)


def test_a_fault_in_a_step_fails_its_call_and_says_where(pair, steps):
    one, many = pair()
    steps.failures.append(MemoryError("no room"))
    with pytest.raises(MemoryError, match="no room\nIn a worker"):
        many.generate("a", PARAMS)
    assert many.generate("a", PARAMS) == one.generate("a", PARAMS)


def test_a_stream_that_is_dropped_frees_its_worker(pair, steps):
    _, many = pair()
    steps.hold(2)
    stream = many.stream("a", replace(PARAMS, max_tokens=400))
    next(stream)
    steps.await_held()
    [remote] = busy(many)
    stream.close()
    wait_until(lambda: remote.client._thread.inbox)
    steps.release()
    assert many.stats().blocks_used == 0
    assert (many.stats().steps, busy(many)) == (3, [])


@pytest.mark.parametrize("deaths", [1, 2])
def test_a_worker_that_dies_as_it_first_loads_gets_one_more_try(
    near_workers, make_llm, monkeypatch, deaths
):
    errors, load = [WorkerLostError("no memory")] * deaths, NearRemote.open

    def dying(remote, life):
        if errors:
            raise errors.pop()
        return load(remote, life)

    monkeypatch.setattr(NearRemote, "open", dying)
    with (
        pytest.raises(OSError, match=r"died as it loaded.*no memory")
        if deaths > 1
        else nullcontext()
    ):
        assert make_llm(ray="local").generate("a", PARAMS)
