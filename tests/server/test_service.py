import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest
from tiny import prompt_of

from kvfork import SamplingParams
from kvfork.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client, of completions.

LONG = {"prompt": "ab", "max_tokens": 500, "ignore_eos": True}


def test_a_key_guards_all_but_health(serve):
    served = serve(api_key="key")
    assert served.fetch("/health")[0] == 200
    for path in ("/v1/models", "/metrics", "/openapi.json"):
        assert served.fetch(path, Authorization="Bearer key")[0] == 200
        for wrong in ({}, {"Authorization": "Bearer kéy"}, {"Authorization": "key"}):
            assert served.fetch(path, **wrong)[0] == 401
    assert served.complete("a").choices
    with pytest.raises(openai.AuthenticationError):
        served.client.with_options(api_key="no").completions.create(model="tiny", prompt="a")


def test_limits(serve, before_step):
    served = serve(max_body_size=2000, max_n=4, max_prompts=3, max_samples=8, max_queue=2)
    assert len(served.complete(["a", "b"], n=4).choices) == 8
    for prompts, fields in ((1, {"n": 5}), (1, {"best_of": 5}), (4, {}), (3, {"n": 3})):
        with pytest.raises(openai.BadRequestError, match="limit is"):
            served.complete(["a"] * prompts, **fields)
    body = json.dumps({"prompt": "a", "user": "u" * 2000}).encode()
    assert served.fetch("/v1/completions", body)[0] == 413
    assert served.fetch("/v1/completions", iter([body[:1500], body[1500:]]))[0] == 413

    before_step(lambda _: time.sleep(0.05))
    with (
        closing(served.send("/v1/completions", LONG)),
        closing(served.send("/v1/completions", LONG)),
    ):
        served.await_metrics(requests_running=2)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            served.complete("a")
        assert served.fetch("/health")[0] == 200
    served.await_metrics(requests_running=0)
    assert served.complete("a", max_tokens=1).choices


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_stops_a_request_queued_or_running(serve, before_step, stream):
    served = serve({"num_blocks": 32})
    before_step(lambda _: time.sleep(0.05))
    body = LONG | {"n": 4, "stream": stream, "max_tokens": 200}
    with closing(served.send("/v1/completions", body | {"prompt": prompt_of(300)})):
        served.await_metrics(requests_running=1)
        with closing(served.send("/v1/completions", body | {"prompt": prompt_of(301)})):
            served.await_metrics(requests_running=1, queue_length=1)
        served.await_metrics(requests_running=1, queue_length=0)
    now = served.await_metrics(requests_running=0, queue_length=0, blocks_used=0)
    assert now["tokens_computed_total"] < 300 + 4 * 199
    assert now["time_to_first_token_seconds_count"] == 1


@pytest.mark.parametrize("engine", [{"max_batch_tokens": 16}, {"num_blocks": 32}])
@pytest.mark.parametrize("hog", [{"n": 1000}, {"prompt": ["ab"] * 1000}])
def test_a_huge_request_starves_nobody(serve, before_step, engine, hog):
    served, steps = serve(engine), []
    marked = prompt_of(15)

    def count(batch):
        steps.append(batch)
        time.sleep(0.005)

    before_step(count)
    with closing(served.send("/v1/completions", LONG | hog)):
        while len(steps) < 20:
            served.metrics()
        before = len(steps)
        assert served.complete(marked, n=2, max_tokens=8).usage.completion_tokens == 16
        assert len(steps) - before < 200  # One sample of the huge request takes 500.


@pytest.mark.parametrize("engine", [{}, {"prefix_cache": False}, {"share": False}])
def test_a_crowd_gets_the_answers_that_each_gets_alone(serve, alone, engine):
    served = serve({"num_blocks": 24, "max_batch_tokens": 32, **engine})
    requests = [
        (prompt_of(10 + 7 * i), {"n": [1, 3, 40, 8][i % 4], "seed": i, "max_tokens": 5 + i})
        for i in range(16)
    ]

    def ask(request):
        prompt, fields = request
        choices = served.complete(prompt, logprobs=0, echo=fields["n"] == 3, **fields).choices
        return [choice.logprobs.token_logprobs[-fields["max_tokens"] :] for choice in choices]

    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(ask, requests))
    for (prompt, fields), answer in zip(requests, answers, strict=True):
        [result] = alone.generate([prompt], SamplingParams(ignore_eos=True, **fields))
        assert answer == [output.token_logprobs for output in result.outputs]
    assert served.metrics()["blocks_used"] == 0


def test_a_reader_that_does_not_read_holds_up_nobody(serve):
    served = serve()
    body = LONG | {"n": 32, "max_tokens": 200, "stream": True, "logprobs": 20}  # About 7 MB.
    with closing(served.send("/v1/completions", body)) as slow:
        served.await_metrics(tokens_computed_total=2 + 32 * 199, blocks_used=0)
        assert served.complete("a").usage.completion_tokens == 16
        assert slow.getresponse().read().count(b"data: ") == 32 * 200 + 1


def test_a_failed_step_fails_only_its_requests(serve, before_step, alone):
    served, fail = serve({"num_blocks": 32}), []
    fields = {"seed": 0, "max_tokens": 4, "ignore_eos": True}
    [expected] = alone.generate([prompt_of(301)], SamplingParams(**fields))

    def hook(_):
        time.sleep(0.05)
        if fail:
            raise fail.pop()

    before_step(hook)
    stream = served.complete(prompt_of(300), max_tokens=200, stream=True)
    next(stream)
    with ThreadPoolExecutor(1) as pool:
        queued = pool.submit(served.complete, prompt_of(301), **fields)
        served.await_metrics(requests_running=1, queue_length=1)
        fail.append(MemoryError("no room"))
        with pytest.raises(openai.APIError, match="no room"):
            list(stream)
        assert queued.result().choices[0].text == expected.outputs[0].text
    fail.append(RuntimeError("broken"))
    with pytest.raises(openai.InternalServerError, match="broken"):
        served.complete("a")
    assert served.complete("a", max_tokens=1).choices


def test_metrics(serve, before_step):
    served = serve()
    for _ in range(2):
        served.complete(prompt_of(40), n=4, max_tokens=3)
    expected = {
        "blocks_capacity": 2048,
        "blocks_used": 0,
        "blocks_cached": 2,
        "cow_copies_total": 6,
        "preemptions_total": 0,
        "prefix_hit_tokens_total": 32,
        "time_to_first_token_seconds_count": 2,
    }
    assert expected.items() <= served.metrics().items()
    before_step(lambda _: time.sleep(0.05))
    with served.complete(prompt_of(32), n=4, max_tokens=400, stream=True) as stream:
        next(stream)
        assert served.metrics()["blocks_saved"] == 3 * 2


def test_the_command_takes_a_key_from_the_environment_and_drains_on_sigterm(tiny_model):
    command = [sys.executable, "-m", "kvfork", "serve", tiny_model, "--port=0", "--threads=1"]
    environment = os.environ | {"KVFORK_API_KEY": "secret"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            url = next(m[0] for line in server.stderr if (m := re.search(r"http://\S+", line)))
            client = openai.OpenAI(base_url=url, api_key="secret", max_retries=0)
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="no").models.list()
            stream = client.completions.create(
                model=tiny_model, prompt="a", stream=True, extra_body=LONG | {"n": 4}
            )
            next(stream)
            server.send_signal(signal.SIGTERM)
            assert sum(chunk.choices[0].finish_reason == "length" for chunk in stream) == 4
            assert server.wait(60) == 0
        finally:
            server.kill()


def test_the_command_refuses_in_one_line(capsys, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        for flag, cause in (
            (f"--port={busy.getsockname()[1]}", "already in use"),
            ("--port=70000", "port must be"),
            ("--api-key=", "key is empty"),
            ("--max-queue=0", "max_queue"),
            ("--max-body-size=big", "max_body_size"),
        ):
            assert main(["serve", flag]) == 1
            [line] = capsys.readouterr().err.splitlines()
            assert cause in line
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["serve"]) == 1
    assert capsys.readouterr().err.endswith("the extra kvfork[server]\n")
