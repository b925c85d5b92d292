"""A server of several workers. tests/workers has the rest."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from chat_apis import events, respond
from families import saved
from near_workers import all_up, busy, computed, kill, remotes
from safetensors.torch import load_file
from steps import wait_until

from kvfork.frontends.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client, of completions.

SHORT = {"max_output_tokens": 9, "ignore_eos": True, "return_token_ids": True, "seed": 0}


@pytest.fixture
def servers(near_workers, serve):
    return lambda engine=None, **limits: [
        serve({"data_parallel_size": size, **(engine or {})}, **limits) for size in (1, 2)
    ]


def test_it_answers_as_one_engine_does(servers):
    one, many = servers()
    for fields in (
        {"prompt": ["abc", "abd"], "n": 40, "logprobs": 2},
        {"prompt": "abc", "n": 2, "best_of": 40},
        {"prompt": "abc", "echo": True, "logprobs": 1, "max_tokens": 0},
    ):
        found, expected = (
            served.complete(**{"max_tokens": 5, "seed": 1} | fields) for served in (many, one)
        )
        assert (found.choices, found.usage) == (expected.choices, expected.usage)
    assert all(computed(many.llm))


@pytest.mark.parametrize("family", ["llama2", "qwen3_5"])
def test_the_forks_of_a_response_meet_on_its_worker(servers, family):
    one, many = servers({"model": saved(family)})

    def talk(served):
        first = respond(served, "stuvwxy" * 40, **SHORT)
        forks = [respond(served, c, previous_response_id=first["id"], **SHORT) for c in "abc"]
        last = respond(served, "z", previous_response_id=forks[1]["id"], **SHORT)
        return [(one["token_ids"], one["usage"]) for one in (first, *forks, last)], last["id"]

    (found, ours), (expected, theirs) = talk(many), talk(one)
    assert found == expected
    assert sorted(computed(many.llm)) == [0, one.llm.stats().tokens_computed]
    kill(many.llm, *remotes(many.llm))
    found, expected = (
        respond(served, "y", previous_response_id=before, **SHORT)["token_ids"]
        for served, before in ((many, ours), (one, theirs))
    )
    assert found == expected


def test_a_stored_stream_outlives_its_worker(servers, steps):
    one, many = servers()

    def stream(served):
        *deltas, last = events(served, "/v1/responses", {"input": "hi", **SHORT})
        after = respond(served, "z", previous_response_id=last["response"]["id"], **SHORT)
        said = [event.get("delta") for event in deltas]
        return said, last["response"]["token_ids"], after["token_ids"], after["usage"]

    expected = stream(one)
    steps.hold(4)
    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(stream, many)
        steps.await_held()
        kill(many.llm, *busy(many.llm), stays_down=True)
        steps.release()
        assert found.result() == expected


def test_a_response_that_was_aborted_goes_on_from_its_own_tokens(servers, steps):
    def talk(served):
        steps.hold(4)
        with ThreadPoolExecutor(2) as pool:
            first = pool.submit(respond, served, **SHORT)
            steps.await_held()
            engine = busy(served.llm)[0].client if served is many else served.llm.client
            aborting = pool.submit(served.llm.client.abort)
            wait_until(lambda: engine._thread.inbox)
            steps.release()
        assert (aborting.result(), len(first.result()["token_ids"])) == (1, 5)
        last = respond(served, "z", previous_response_id=first.result()["id"], **SHORT)
        return last["prompt_token_ids"], last["token_ids"]

    one, many = servers()
    assert talk(many) == talk(one)


def test_health_and_metrics_cover_all_workers(near_workers, serve):
    served = serve({"data_parallel_size": 2})
    served.complete(["abc", "xyz"], max_tokens=3)
    before = served.metrics()
    assert (before["blocks_capacity"], before["tokens_computed_total"]) == (4096, 11)
    assert served.get("/health") == {"status": "ok", "workers": 2, "workers_up": 2}

    kill(served.llm, remotes(served.llm)[0], stays_down=True)
    assert served.get("/health") == {"status": "degraded", "workers": 2, "workers_up": 1}
    assert served.metrics()["tokens_computed_total"] == 11
    text = served.fetch("/metrics")[1]
    for line in 'up{worker="0"} 0', 'up{worker="1"} 1', 'restarts_total{worker="0"} 1':
        assert f"kvfork_worker_{line}" in text

    kill(served.llm, remotes(served.llm)[1], stays_down=True)
    status, text = served.fetch("/health")
    assert (status, json.loads(text)["error"]["message"]) == (503, "no worker is up")
    assert served.metrics()["blocks_capacity"] == 0
    all_up(served.llm)
    assert served.fetch("/health")[0] == 200


def test_admin_routes_reach_all_workers(near_workers, serve, trained, assert_serves, tiny_model):
    served = serve({"data_parallel_size": 2}, admin=True)
    adapter = trained(r=2)
    served.post("/sleep?level=2")
    served.remote.load_weights(load_file(f"{tiny_model}/model.safetensors"))
    served.remote.load_lora("a", adapter)
    served.post("/wake_up")
    for remote in remotes(served.llm):  # Each alone, and the second after it has started again.
        all_up(served.llm)
        kill(served.llm, remote, stays_down=True)
        assert_serves(served, adapter, "a")
    assert served.get("/weight_info")["weight_version"] == "1"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--workers=2"], "--workers needs --ray"),
        (["--ray", "--workers=0"], "--workers must be"),
        (["--ray", "--workers=2", "--data-parallel-size=3"], "not both"),
        (["--data-parallel-size=2", "--device=cuda:1"], "Ray gives each worker a GPU"),
    ],
)
def test_bad_flags(flags, cause, capsys):
    assert main(["serve", "--port=0", *flags]) == 1
    assert cause in capsys.readouterr().err
