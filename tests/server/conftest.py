import http.client
import json
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

import openai
import pytest
import torch
from formats import tokenizer_of
from loras import logprobs_under
from prometheus_client.parser import text_string_to_metric_families
from steps import wait_until
from tiny import randomise
from transformers import AutoModelForCausalLM

from kvfork import LLM, AsyncLLM, ServerClient
from kvfork.frontends.openai.settings import ServerSettings
from kvfork.frontends.server.app import create_app
from kvfork.frontends.server.listener import bind, create_server, listen


@dataclass
class Served:
    llm: AsyncLLM
    client: openai.OpenAI
    port: int
    remote: ServerClient
    stop: Callable[[], None]  # As SIGTERM does. It returns once the server has stopped.

    @cached_property
    def anthropic(self):
        from anthropic import Anthropic

        url = f"http://127.0.0.1:{self.port}"
        return Anthropic(base_url=url, api_key="key", max_retries=0, timeout=60)

    def post(self, path, **body):
        return self.remote.request("POST", path, body)

    def get(self, path):
        return self.remote.request("GET", path)

    def refusal(self, path, body, **headers):
        status, text = self.fetch(path, body, **headers)
        return status, json.loads(text)["error"]["message"]

    def complete(self, prompt, **fields):
        """Any field, the API's own or not. Samples run to max_tokens."""
        stream = fields.pop("stream", False)
        return self.client.completions.create(
            model="tiny", prompt=prompt, stream=stream, extra_body={"ignore_eos": True, **fields}
        )

    def chat(self, messages=({"role": "user", "content": "hi"},), **fields):
        stream, extra = fields.pop("stream", False), {"ignore_eos": True, "max_tokens": 6, **fields}
        return self.client.chat.completions.create(
            model="tiny", messages=messages, stream=stream, extra_body=extra
        )

    def send(self, path, body=None, **headers):
        """A connection whose answer has not been read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body) if isinstance(body, dict) else body
        headers["Content-Type"] = "application/json"
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def fetch(self, path, body=None, **headers):
        with closing(self.send(path, body, **headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metrics(self):
        families = text_string_to_metric_families(self.fetch("/metrics")[1])
        return {s.name.removeprefix("kvfork_"): s.value for f in families for s in f.samples}

    def await_metrics(self, **wanted):
        wait_until(lambda: wanted.items() <= self.metrics().items())
        return self.metrics()

    def posting(self, command, action):
        """While a step is held: do something, and wait until it has posted that command."""

        def count():
            inbox = self.llm.client._thread.inbox.copy()
            return sum(f".{command}." in one.__qualname__ for one in inbox)

        before, result = count(), action()
        wait_until(lambda: count() > before)
        return result

    @contextmanager
    def arriving(self, steps, bodies):
        """Connections whose requests arrive in order, all but an idle engine's first during the
        step that is held."""
        with ExitStack() as stack:
            connections = []
            for body in bodies:
                send = partial(self.send, "/v1/completions", body)
                connection = self.posting("submit", send) if steps.held else send()
                connections.append(stack.enter_context(closing(connection)))
                steps.await_held()
            yield connections

    def metrics_after_step(self, steps):
        with ThreadPoolExecutor(1) as pool:
            answer = self.posting("ask", lambda: pool.submit(self.metrics))
            steps.advance()
            return answer.result()


@contextmanager
def serving(llm, **limits):
    settings = ServerSettings(**{"shutdown_timeout": 5} | limits)
    server = create_server(create_app(llm, "tiny", settings), settings)
    with bind("127.0.0.1", 0) as listener:
        url, port = listen(listener), listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()

        def stop():
            server.should_exit = True
            thread.join()

        try:
            with (
                openai.OpenAI(base_url=url, api_key="key", max_retries=0, timeout=60) as client,
                ServerClient(url, settings.admin_key) as remote,
            ):
                yield Served(llm, client, port, remote, stop)
        finally:
            stop()
    assert llm.stats().blocks_used == 0


@pytest.fixture(scope="session")
def served(tiny_model):
    with AsyncLLM(tiny_model, num_blocks=2048, threads=1) as llm, serving(llm) as one:
        yield one


@pytest.fixture(scope="session")
def alone(tiny_model):
    """The library with no sharing, as the oracle for seeded requests."""
    with LLM(tiny_model, num_blocks=2048, threads=1, share=False) as llm:
        yield llm


@pytest.fixture
def serve(make_llm, steps):
    with ExitStack() as stack:
        yield lambda engine=None, **limits: stack.enter_context(
            serving(make_llm(kind=AsyncLLM, threads=1, **engine or {}), **limits)
        )
        steps.release()


@pytest.fixture
def family_server(serve, chat_model):
    return lambda name, **more: serve(
        {"model": chat_model, "tokenizer": tokenizer_of(name)}, **more
    )


@pytest.fixture
def trained(tiny_model):
    """Makes the tiny model with other weights, or with a LoRA of these settings."""

    def make(seed=1, **lora):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_pretrained(tiny_model)
        if not lora:
            randomise(model)
            return model
        from peft import LoraConfig, get_peft_model

        usual = {"target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}
        return get_peft_model(model, LoraConfig(**usual | lora)).eval()

    return make


@pytest.fixture(scope="session")
def assert_serves():
    """That a server's model gives the logprobs of a transformers model."""

    def check(served, model, name="tiny"):
        prompt = list(range(3, 23))
        body = {"model": name, "prompt": prompt, "max_tokens": 3, "logprobs": 0, "seed": 0}
        answer = served.post("/v1/completions", **body, return_token_ids=True, prompt_logprobs=0)
        [choice] = answer["choices"]
        tokens = prompt + choice["token_ids"]
        scored = [one["logprob"] for row in choice["prompt_logprobs"][1:] for one in row.values()]
        expected = logprobs_under(model, tokens)
        assert scored + choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-3)
        assert answer["model"] == name

    return check
