"""A server on loopback, and what it says over HTTP."""

import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from http.client import HTTPConnection

from release.commands import ENGINE

COMMON = {
    "model": "tiny", "n": 2, "best_of": 2, "seed": 1, "max_tokens": 4, "temperature": 0.9,
    "top_p": 0.95, "stop": ["q"], "logit_bias": {"5": 1}, "presence_penalty": 0.1,
    "frequency_penalty": 0.2, "top_k": -1, "min_p": 0.01, "ignore_eos": True, "min_tokens": 1,
    "repetition_penalty": 1.1, "stop_token_ids": [30], "include_stop_str_in_output": True,
    "user": "someone", "stream": False,
}  # fmt: skip
COMPLETION = COMMON | {"prompt": ["one", "two"], "logprobs": 1, "echo": True, "suffix": ""}
CHAT = COMMON | {
    "messages": [
        {"role": "developer", "content": "be brief."},
        {"role": "user", "content": [{"type": "text", "text": "why?"}], "name": "someone"},
    ],
    "max_completion_tokens": 4, "logprobs": True, "top_logprobs": 1,
    "continue_final_message": False, "chat_template_kwargs": {"unused": 1}, "metadata": {"a": "b"},
    "store": False, "service_tier": "auto", "safety_identifier": "someone", "tools": [],
    "parallel_tool_calls": True, "prompt_cache_key": "key", "response_format": {"type": "text"},
}  # fmt: skip
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
LATER_REQUESTS = {  # d6d826a had none of these.
    "tokenize": ("/tokenize", {"messages": CHAT["messages"], "return_token_strs": True}),
    "detokenize": ("/detokenize", {"tokens": [0, 5, 9]}),
    "shape": (
        "/v1/chat/completions",
        CHAT | {"structured_outputs": {"regex": "[a-f]{3}"}, "return_token_ids": True},
    ),
}
REQUESTS = LATER_REQUESTS | {
    "completion": ("/v1/completions", COMPLETION),
    "completion defaults": ("/v1/completions", {"prompt": [0, 5, 9], "seed": 2}),
    "chat": ("/v1/chat/completions", CHAT),
    "models": ("/v1/models", None),
    "model": ("/v1/models/tiny", None),
    "health": ("/health", None),
    "other model": ("/v1/completions", {"prompt": "one", "model": "other"}),
    "unknown field": ("/v1/completions", {"prompt": "one", "colour": "red"}),
}


@contextmanager
def serving(model):
    """Yields the port."""
    flags = ["--port=0", "--served-model-name=tiny", "--no-prefix-cache", *ENGINE]
    command = [sys.executable, "-m", "kvfork", "serve", model, *flags]
    environment = {name: value for name, value in os.environ.items() if name != "KVFORK_API_KEY"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            said = ""
            while not (ready := re.search(r"serving tiny on http://127\.0\.0\.1:(\d+)", said)):
                line = server.stderr.readline()
                assert line, f"the server did not start: {said}"
                said += line
            yield int(ready[1])
        finally:
            server.kill()


def ask(port, path, body=None):
    connection = HTTPConnection("127.0.0.1", port, timeout=120)
    try:
        method, sent = ("GET", None) if body is None else ("POST", json.dumps(body))
        connection.request(method, path, sent, {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def reply(port, name):
    """With None for what differs from run to run, and for the wording of an error."""
    status, text = ask(port, *REQUESTS[name])
    body = json.loads(text, object_hook=lambda one: one | dict.fromkeys(one.keys() & {"created"}))
    if "choices" in body:
        body["id"] = body["id"].split("-")[0]
    if "error" in body:
        body["error"]["message"] = None
    return {"status": status, "body": body}


def streamed_chat(port):
    _, text = ask(port, "/v1/chat/completions", CHAT | STREAMED)
    *events, end = re.findall(r"^data: (.*)$", text, re.MULTILINE)
    chunks, choices = [json.loads(event) for event in events], {}
    for part in (part for chunk in chunks for part in chunk["choices"]):
        choice = choices.setdefault(
            part["index"], {"content": "", "role": part["delta"].get("role")}
        )
        choice["content"] += part["delta"].get("content") or ""
        choice["finish_reason"] = part["finish_reason"]
    last = chunks[-1]
    return {"object": last["object"], "choices": choices, "usage": last["usage"], "end": end}


def fields(port):
    """For each route and method, the fields of its body with their defaults."""
    api = json.loads(ask(port, "/openapi.json")[1])
    routes = {}
    for path, methods in api["paths"].items():
        for method, operation in methods.items():
            routes[f"{method} {path}"] = defaults = {}
            if "requestBody" in operation:
                schema = operation["requestBody"]["content"]["application/json"]["schema"]
                if "$ref" in schema:
                    schema = api["components"]["schemas"][schema["$ref"].split("/")[-1]]
                defaults |= {name: one.get("default") for name, one in schema["properties"].items()}
    return routes


def metrics(port):
    return dict(re.findall(r"^# TYPE (\S+) (\S+)$", ask(port, "/metrics")[1], re.MULTILINE))
