"""Pausing, aborting, sleeping and stopping, beside requests that run."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from steps import wait_until
from tiny import prompt_of

from kvfork import SamplingParams

BODY = {"prompt": prompt_of(40), "max_tokens": 30, "ignore_eos": True, "seed": 1, "logprobs": 0}
BODY |= {"return_token_ids": True, "return_weight_versions": True}


def choice_of(connection):
    return json.loads(connection.getresponse().read())["choices"][0]


@contextmanager
def interrupted(served, steps, action, body=BODY):
    """A request's connection, after an action that met the request a few tokens in."""
    inbox = served.llm.client._thread.inbox
    steps.hold(after=3)
    with closing(served.send("/v1/completions", body)) as connection, ThreadPoolExecutor() as pool:
        steps.await_held()
        before, done = len(inbox), pool.submit(action)
        wait_until(lambda: len(inbox) > before or done.done())
        steps.release()
        done.result()
        yield connection


@pytest.mark.parametrize("running", ["keep", "recompute"])
def test_a_choice_says_which_weights_drew_its_tokens(serve, steps, trained, running):
    served = serve(admin=True)
    [old] = served.post("/v1/completions", **BODY)["choices"]
    with interrupted(served, steps, lambda: served.remote.pause(running)) as connection:
        assert served.get("/is_paused") == {"is_paused": True}
        with pytest.raises(ValueError, match="paused"):
            served.remote.load_weights(trained())
        assert served.remote.load_weights(trained(), 7, running) == 7
        served.remote.resume()
        choice = choice_of(connection)
    cut = choice["weight_versions"][0]["end"]
    assert choice["weight_versions"] == [
        {"version": "0", "start": 0, "end": cut},
        {"version": "7", "start": cut, "end": 30},
    ]
    was, now = (one["logprobs"]["token_logprobs"] for one in (old, choice))
    assert (now[:cut] == was[:cut], now[cut] == was[cut]) == (True, False)


@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        ("/pause", {}, "abort"),
        ("/pause?mode=wait", {}, "length"),
        ("/sleep", {}, "abort"),
        ("/abort_requests", {}, "abort"),
        ("/abort_requests", {"request_ids": ["cmpl-mine"]}, "abort"),
        ("/abort_requests", {"request_ids": ["cmpl-other"]}, "length"),
        ("/reset_prefix_cache", {}, "length"),
    ],
)
def test_a_running_request_keeps_what_it_drew(serve, steps, alone, path, body, reason):
    served = serve(admin=True)
    params = SamplingParams(max_tokens=30, ignore_eos=True, seed=1)
    whole = alone.generate([BODY["prompt"]], params)[0].outputs[0].token_ids
    named = BODY | {"request_id": "mine"}
    with interrupted(served, steps, lambda: served.post(path, **body), named) as connection:
        choice = choice_of(connection)
    assert choice["finish_reason"] == reason
    assert choice["token_ids"] == (whole[:4] if reason == "abort" else whole)


def test_admin_routes_answer_while_paused_requests_fill_the_queue(serve):
    served = serve(admin=True, max_queue=1)
    served.remote.pause()
    with closing(served.send("/v1/completions", BODY)) as connection:
        served.await_metrics(queue_length=1)
        assert served.fetch("/v1/completions", BODY)[0] == 429
        served.remote.resume()
        assert choice_of(connection)["finish_reason"] == "length"


@pytest.mark.parametrize("scored", [{}, {"prompt_logprobs": 0}])
def test_a_paused_server_stops_and_answers_what_waits(serve, scored):
    served = serve(admin=True, shutdown_timeout=60)
    served.remote.pause()
    chat = {"messages": [{"role": "user", "content": "hi"}]}
    with closing(served.send("/v1/chat/completions", chat | scored)) as connection:
        served.await_metrics(queue_length=1)
        served.stop()
        choice = choice_of(connection)
    assert (choice["finish_reason"], choice["message"]["content"]) == ("abort", "")


def test_resetting_empties_the_prefix_cache(serve):
    served = serve(admin=True)
    served.post("/v1/completions", **BODY)
    served.post("/pause?mode=keep&clear_cache=false")
    assert served.metrics()["blocks_cached"]
    assert served.post("/reset_prefix_cache") == {"success": True}
    assert not served.metrics()["blocks_cached"]
    assert served.refusal("/pause?mode=soon", {})[1].startswith("mode: ")


def test_a_deep_sleep_needs_new_weights(serve, trained, assert_serves):
    served, model = serve(admin=True), trained(r=2)
    served.remote.load_weights(model)
    assert served.post("/sleep?level=2") == {"status": "sleeping", "level": 2}
    assert served.post("/wake_up?tags=weights") == {"status": "sleeping", "tags": ["weights"]}
    assert served.get("/is_paused")["is_paused"]
    assert served.post("/wake_up?tags=kv_cache")["status"] == "awake"
    assert served.get("/is_sleeping") == {"is_sleeping": False}
    status, message = served.refusal("/v1/completions", BODY)
    assert (status, "released" in message) == (503, True)
    served.remote.load_weights(model)
    assert_serves(served, model)
