"""Requests to the Responses and Messages APIs, whose every reply must fit the client's types."""

import json
import re
from functools import cache

from formats import FAMILIES, PING, WEATHER
from pydantic import TypeAdapter

FLAT = [{"type": "function", **tool["function"]} for tool in (WEATHER, PING)]
CUSTOM = [
    {
        "name": "weather",
        "description": "The forecast.",
        "input_schema": WEATHER["function"]["parameters"],
    }
]
KEY = {"Authorization": "Bearer key"}
ARGUMENTS = {"city": "75001", "days": 2}


def reply_of(name, answer=None):
    """With some reasoning, and then the answer or else a call."""
    family = FAMILIES[name]
    thought = family.thought and family.thought % "Hm, é."
    return thought + (family.call if answer is None else family.answer % answer)


@cache
def _types(path):
    if path == "/v1/responses":
        from openai.types.responses import Response, ResponseStreamEvent

        return TypeAdapter(Response), TypeAdapter(ResponseStreamEvent)
    from anthropic.types import Message, RawMessageStreamEvent

    return TypeAdapter(Message), TypeAdapter(RawMessageStreamEvent)


def whole(served, path, body, **headers):
    status, text = served.fetch(path, body, **headers or KEY)
    assert status == 200, text
    _types(path)[0].validate_json(text, strict=True)
    return json.loads(text)


def events(served, path, body):
    status, text = served.fetch(path, body | {"stream": True}, **KEY)
    assert status == 200, text
    found = re.findall(r"event: (.*)\ndata: (.*)\n\n", text)
    assert sum(len(name + data) + 16 for name, data in found) == len(text)
    for name, data in found:
        if (name, path) != ("error", "/v1/messages"):
            assert _types(path)[1].validate_json(data, strict=True).type == name
    return [json.loads(data) for _, data in found]


def respond(served, input="hi", **fields):
    return whole(served, "/v1/responses", {"input": input, **fields})
