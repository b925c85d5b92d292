import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import openai
import pytest
from steps import wait_until
from tiny import CONTEXT, prompt_of, save_tiny

from kvfork import SamplingParams, plan
from kvfork.frontends.cli import main
from kvfork.text.tokenizer import Tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client, of completions.

LONG = {"prompt": "ab", "max_tokens": 500, "ignore_eos": True}
POLICIES = {"cow+prefix": {}, "cow": {"prefix_cache": False}, "unshared": {"share": False}}


HI = [{"role": "user", "content": "hi"}]
ROUTES = {
    "/v1/completions": LONG,
    "/v1/responses": {"input": "hi", "ignore_eos": True},
    "/v1/messages": {"messages": HI, "max_tokens": 500, "ignore_eos": True},
}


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


def test_limits(serve, steps):
    served = serve(max_body_size=2000, max_n=4, max_prompts=3, max_samples=8, max_queue=2)
    assert len(served.complete(["a", "b"], n=4).choices) == 8
    for prompts, fields in ((1, {"n": 5}), (1, {"best_of": 5}), (4, {}), (3, {"n": 3})):
        with pytest.raises(openai.BadRequestError, match="limit is"):
            served.complete(["a"] * prompts, **fields)
    body = json.dumps({"prompt": "a", "user": "u" * 2000}).encode()
    for path in *ROUTES, "/v1/messages/count_tokens":
        assert served.fetch(path, body)[0] == 413
        assert served.fetch(path, iter([body[:1500], body[1500:]]))[0] == 413

    steps.hold()
    with served.arriving(steps, [LONG, LONG]):
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            served.complete("a")
        assert {served.fetch(path, body)[0] for path, body in ROUTES.items()} == {429}
        assert served.fetch("/health")[0] == 200
    steps.release()
    served.await_metrics(requests_running=0)
    wait_until(lambda: served.fetch("/v1/completions", {"prompt": "a"})[0] == 200)


@pytest.mark.parametrize(
    ("path", "rest"), [("/v1/completions", b""), *((path, b" ") for path in ROUTES)]
)
def test_a_body_that_stalls_or_trickles_loses_its_place(serve, path, rest):
    served = serve(max_queue=1, body_timeout=0.2)
    with socket.create_connection(("127.0.0.1", served.port), timeout=60) as client:
        client.sendall(
            f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: 9999\r\n\r\n{{".encode()
        )
        while not select.select([client], [], [], 0.05)[0]:
            client.sendall(rest)
        assert client.recv(12) == b"HTTP/1.1 408"
    wait_until(lambda: served.fetch("/v1/completions", {"prompt": "a"})[0] == 200)


def test_a_client_that_never_reads_its_stream_loses_its_place(serve):
    served = serve(max_queue=1, body_timeout=0.1)
    body = {"prompt": "a", "n": 64, "max_tokens": 500, "logprobs": 20, "ignore_eos": True}
    with closing(served.send("/v1/completions", body | {"stream": True})):
        served.await_metrics(time_to_first_token_seconds_count=1)
        wait_until(lambda: served.fetch("/v1/completions", {"prompt": "a"})[0] == 200)
        served.await_metrics(blocks_used=0)


def test_a_response_that_is_never_read_loses_its_place(serve, tmp_path):
    model = save_tiny(tmp_path, max_position_embeddings=4096)
    served = serve({"model": model}, max_queue=1, body_timeout=0.1, max_logprobs=100)
    body = ROUTES["/v1/responses"] | {"top_logprobs": 100, "stream": True}
    with closing(served.send("/v1/responses", body)):
        served.await_metrics(time_to_first_token_seconds_count=1)
        wait_until(lambda: served.fetch("/v1/completions", {"prompt": "a"})[0] == 200)
        wait_until(lambda: not served.llm.stats().blocks_used)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
def test_hanging_up_on_a_chat_keeps_nothing(serve, steps, path, stream):
    served = serve()
    steps.hold(after=3)
    with closing(served.send(path, ROUTES[path] | {"stream": stream})) as connection:
        steps.await_held()
        served.posting("cancel", connection.close)
    steps.release()
    wait_until(lambda: not served.llm.stats().blocks_used)
    assert (len(steps), served.metrics()["stored_responses"]) == (4, 0)


def test_checking_a_requests_prompts_stops_at_a_hang_up(serve, monkeypatch):
    served, encode, seen = serve(max_queue=1), Tokenizer.encode, []

    def slowly(*given, **options):
        seen.append(time.sleep(0.05))
        return encode(*given, **options)

    monkeypatch.setattr(Tokenizer, "encode", slowly)
    with closing(served.send("/v1/completions", {"prompt": ["a"] * 2048})):
        wait_until(lambda: seen)
    wait_until(lambda: served.fetch("/v1/completions", {"prompt": "a"})[0] == 200)
    assert len(seen) < 1000


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_stops_a_request_queued_or_running(serve, steps, stream):
    served, body = serve({"num_blocks": 32}), LONG | {"n": 4, "stream": stream, "max_tokens": 200}
    steps.hold(after=2)
    bodies = [body | {"prompt": prompt_of(length)} for length in (300, 301)]
    with served.arriving(steps, bodies) as (running, queued):
        now = served.metrics_after_step(steps)
        assert (now["requests_running"], now["queue_length"]) == (1, 1)
        served.posting("cancel", queued.close)
        now = served.metrics_after_step(steps)
        assert (now["requests_running"], now["queue_length"]) == (1, 0)
        served.posting("cancel", running.close)
    steps.release()
    now = served.await_metrics(requests_running=0, time_to_first_token_seconds_count=1)
    assert (now["blocks_used"], now["tokens_computed_total"]) == (0, 300 + 4 * 4)


@pytest.mark.parametrize("engine", [{"max_batch_tokens": 16}, {"num_blocks": 32}])
@pytest.mark.parametrize("hog", [{"n": 1000}, {"prompt": ["ab"] * 1000}])
def test_a_huge_request_starves_nobody(serve, steps, engine, hog):
    served, short = serve(engine), {"prompt": prompt_of(15), "n": 2, "max_tokens": 8}
    steps.hold(after=20)
    with served.arriving(steps, [LONG | hog, LONG | short]) as (_, connection):
        steps.advance(12)  # It takes 8 alone, and one sample of the huge request 500.
        assert json.load(connection.getresponse())["usage"]["completion_tokens"] == 16
    steps.release()


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(("num_blocks", "budget"), [(2048, 64), (40, 64), (24, 16)])
def test_the_planner_predicts_the_server(serve, steps, tiny_model, policy, num_blocks, budget):
    pool = {"block_size": 4, "num_blocks": num_blocks, "max_batch_tokens": budget}
    served, common = serve(pool | POLICIES[policy]), prompt_of(9)
    # The step before which it arrives, prompt tokens after the common ones, output length, n.
    grammars = [(0, 15, 30, 40), (3, 50, 25, 3), (3, 1, 5, 1), (9, 3, 30, 2), (20, 10, 12, 6)]
    trace = []
    with ExitStack() as stack:
        steps.hold()
        for arrival, own, length, n in grammars:
            if arrival > len(steps) + 1:
                steps.advance(arrival - len(steps) - 1)
            prompt = common + prompt_of(own, arrival)
            body = LONG | {"prompt": prompt, "max_tokens": length, "n": n, "seed": arrival}
            body["temperature"] = 2  # The planner takes it that no samples draw a block alike.
            trace.append(
                {"time": arrival, "prompt_length": len(prompt), "output_length": length, "n": n}
                | {"hash_ids": prompt}
            )
            stack.enter_context(served.arriving(steps, [body]))
        steps.release()
        served.await_metrics(requests_running=0, queue_length=0)
    stats = served.llm.stats()
    result = plan(trace, tiny_model, policy=policy, hash_block_size=1, step_ms=1000, **pool)
    planned = result["runs"][0]["policies"][policy]

    assert (stats.preemptions > 0) == (num_blocks < 2048)
    assert (planned["peak_blocks"], planned["steps"]) == (stats.peak_blocks_used, len(steps))
    for name in ("cow_copies", "preemptions", "tokens_computed", "prefix_hit_tokens"):
        assert planned[name] == getattr(stats, name), name


def test_large_requests_in_a_tight_pool_compute_little_twice(serve, steps, tmp_path):
    model = save_tiny(tmp_path, max_position_embeddings=2048)
    served, body = serve({"model": model, "num_blocks": 256}), LONG | {"n": 16, "max_tokens": 64}
    steps.hold()
    with served.arriving(steps, [body | {"prompt": prompt_of(1200, i)} for i in range(8)]) as sent:
        steps.release()
        assert [connection.getresponse().status for connection in sent] == [200] * 8
    assert served.llm.stats().tokens_computed <= 1.2 * 8 * (1200 + 16 * 63)


def test_a_huge_chat_is_refused_before_it_is_all_tokenised(served, monkeypatch):
    tokenizer, lengths = served.llm.tokenizer, []
    encode = tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **more: lengths.append(len(text)) or encode(text, **more)
    )
    messages = [{"role": "user", "content": "word " * 190}] * 16_000
    status, text = served.fetch("/v1/chat/completions", {"messages": messages})
    assert (status, json.loads(text)["error"]["code"]) == (400, "context_length_exceeded")
    assert 0 < sum(lengths) <= 8 * CONTEXT


@pytest.mark.parametrize("stream", [False, True])
def test_a_huge_answer_is_written_in_pieces_off_the_event_loop(served, monkeypatch, stream):
    dumps, pieces = json.dumps, []

    def noted(*arguments, **options):
        text = dumps(*arguments, **options)
        if '"text_offset"' in text:
            pieces.append((len(text), threading.current_thread().name))
        return text

    monkeypatch.setattr(json, "dumps", noted)
    body = {"prompt": prompt_of(20), "n": 256, "echo": True, "logprobs": 20, "max_tokens": 1}
    status, text = served.fetch("/v1/completions", body | {"stream": stream})
    assert (status, len(pieces)) == (200, 256)
    assert all(size < len(text) / 200 and "worker" in thread for size, thread in pieces)


@pytest.mark.slow
@pytest.mark.parametrize("engine", POLICIES.values())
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


@pytest.mark.slow
def test_a_reader_that_does_not_read_holds_up_nobody(serve):
    served = serve()
    body = LONG | {"n": 32, "max_tokens": 200, "stream": True, "logprobs": 20}  # About 7 MB.
    with closing(served.send("/v1/completions", body)) as slow:
        served.await_metrics(tokens_computed_total=2 + 32 * 199, blocks_used=0)
        assert served.complete("a").usage.completion_tokens == 16
        assert slow.getresponse().read().count(b"data: ") == 32 * 200 + 1


def test_a_failed_step_fails_only_its_requests(serve, steps, alone):
    served, fields = serve({"num_blocks": 32}), {"seed": 0, "max_tokens": 4, "ignore_eos": True}
    [expected] = alone.generate([prompt_of(301)], SamplingParams(**fields))
    bodies = [LONG | {"prompt": prompt_of(300), "max_tokens": 200, "stream": True}]
    steps.hold(after=2)
    with served.arriving(steps, [*bodies, fields | {"prompt": prompt_of(301)}]) as (one, queued):
        steps.advance()
        steps.failures.append(MemoryError("no room"))
        steps.release()
        assert b"no room" in one.getresponse().read().split(b"data: ")[-1]
        assert json.load(queued.getresponse())["choices"][0]["text"] == expected.outputs[0].text
    steps.failures.append(RuntimeError("broken"))
    with pytest.raises(openai.InternalServerError, match="broken"):
        served.complete("a")
    assert served.complete("a", max_tokens=1).choices


def test_metrics(serve, steps):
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
    steps.hold()
    with served.arriving(steps, [LONG | {"prompt": prompt_of(32), "n": 4, "max_tokens": 9}]):
        assert served.metrics_after_step(steps)["blocks_saved"] == 3 * 2
    steps.release()


@pytest.mark.slow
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
