"""The Responses API, through the official client and against its types."""

import json
import math
from typing import Literal

import openai
import pytest
from chat_apis import ARGUMENTS, FLAT, KEY, events, reply_of, respond
from formats import FAMILIES, HI, script
from pydantic import BaseModel
from tiny import CONTEXT

from kvfork import SamplingParams

PATH = "/v1/responses"


class Verdict(BaseModel):
    label: Literal["yes", "no"]


def gist(response):
    items = [{k: v for k, v in item.items() if k != "id"} for item in response["output"]]
    usage = {k: v for k, v in response["usage"].items() if k != "input_tokens_details"}
    return response["status"], items, usage


def streamed(served, **body):
    """Its events must build, in order, what the last of them has."""
    found = events(served, PATH, {"input": "hi", **body})
    assert [one["sequence_number"] for one in found] == list(range(len(found)))
    assert [one["type"] for one in found[:2]] == ["response.created", "response.in_progress"]
    response, rest = found[-1]["response"], found[2:-1]
    assert [one["output_index"] for one in rest] == sorted(one["output_index"] for one in rest)
    for index, item in enumerate(response["output"]):
        own = [one for one in rest if one["output_index"] == index]
        assert (own[0]["item"]["status"], own[-1]["item"]) == ("in_progress", item)
        [part] = item.get("content") or [{"text": item["arguments"]}]
        assert "".join(one.get("delta", "") for one in own) == part["text"]
        deltas = [one for one in own if "delta" in one]
        assert [p for one in deltas for p in one.get("logprobs", ())] == part.get("logprobs", [])
    return response, found


def test_text_with_logprobs_and_usage(served, alone):
    fields = {"seed": 0, "top_logprobs": 2, "allowed_token_ids": list(range(70, 90))}
    [result] = alone.chat(HI, SamplingParams(max_tokens=6, **fields))
    response, [output] = respond(served, max_output_tokens=6, **fields), result.outputs
    assert gist(streamed(served, max_output_tokens=6, **fields)[0]) == gist(response)
    [part] = response["output"][0]["content"]
    assert part["text"] == output.text
    assert [one["logprob"] for one in part["logprobs"]] == output.token_logprobs
    assert {len(one["top_logprobs"]) for one in part["logprobs"]} == {2}
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    usage, given = response["usage"], len(result.prompt_token_ids)
    assert (usage["input_tokens"], usage["total_tokens"]) == (given, given + 6)
    assert served.client.responses.input_tokens.count(input="hi").input_tokens == given


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gemma4", "gpt-oss"])
def test_reasoning_and_then_an_answer_or_a_call(family_server, monkeypatch, name):
    served = family_server(name)
    asked = {"tools": FLAT, "include": ["message.output_text.logprobs"], "seed": 0}
    script(monkeypatch, served.llm.tokenizer, reply_of(name, "It rains."))
    response = respond(served, **asked)
    assert gist(streamed(served, **asked)[0]) == gist(response)
    thought, [answer] = response["output"][0], response["output"][1]["content"]
    assert (thought["type"], thought["content"][0]["text"]) == ("reasoning", "Hm, é.")
    assert answer["text"] == "".join(one["token"] for one in answer["logprobs"]) == "It rains."
    usage = response["usage"]
    assert 7 <= usage["output_tokens_details"]["reasoning_tokens"] <= usage["output_tokens"] - 10

    script(monkeypatch, served.llm.tokenizer, reply_of(name))
    del asked["include"]
    response, (again, found) = respond(served, **asked), streamed(served, **asked)
    assert gist(again) == gist(response)
    call = response["output"][1]
    assert (call["name"], json.loads(call["arguments"])) == ("weather", ARGUMENTS)
    assert sum(one["type"].endswith("arguments.delta") for one in found) > 2


@pytest.mark.parametrize("logprobs", [0, 1])
def test_a_call_that_is_cut_off_is_never_a_whole_one(family_server, monkeypatch, logprobs):
    served, body = family_server("qwen3"), {"tools": FLAT, "top_logprobs": logprobs}
    said = "So.\n" + FAMILIES["qwen3"].call
    script(monkeypatch, served.llm.tokenizer, said)
    body["max_output_tokens"] = len(served.llm.tokenizer.encode(said, add_special_tokens=False)) - 3
    [message] = respond(served, **body)["output"]
    before, call, after = streamed(served, **body)[0]["output"]
    assert (call["status"], call["arguments"]) == ("incomplete", '{"city": "75001", "days": ')
    assert message["content"][0]["text"] == "".join(
        m["content"][0]["text"] for m in (before, after)
    )


def test_the_clients_helpers(family_server, monkeypatch):
    served, seeded = family_server("plain"), {"model": "tiny", "extra_body": {"seed": 0}}
    responses = served.client.responses
    parsed = responses.parse(input="hi", text_format=Verdict, **seeded)
    with responses.stream(input="hi", text_format=Verdict, **seeded) as stream:
        assert stream.get_final_response().output_parsed == parsed.output_parsed
    assert parsed.output_parsed.label in ("yes", "no")
    forced = {"tool_choice": {"type": "function", "name": "Verdict"}, **seeded}
    tools = [openai.pydantic_function_tool(Verdict)]
    with responses.stream(input="hi", tools=tools, **forced) as stream:
        [call] = stream.get_final_response().output
    assert isinstance(call.parsed_arguments, Verdict)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "ok"}
    script(monkeypatch, served.llm.tokenizer, "Done.")
    for earlier in ([call, *parsed.output], [one.model_dump() for one in (call, *parsed.output)]):
        assert responses.create(input=[*HI, *earlier, result], **seeded).output_text == "Done."


def test_a_limit_past_the_context_is_an_upper_bound(served):
    response = respond(served, "x" * (CONTEXT - 40), max_output_tokens=32_000, ignore_eos=True)
    assert response["usage"]["total_tokens"] == CONTEXT


def test_a_failure_ends_the_stream_with_an_error(serve, steps):
    served = serve()
    steps.failures.append(RuntimeError("broken"))
    failed, error = events(served, PATH, {"input": "hi"})[-2:]
    assert (failed["response"]["status"], error["code"]) == ("failed", "server_error")
    steps.failures.append(RuntimeError("broken"))
    with pytest.raises(openai.APIError, match="broken"):
        list(served.client.responses.create(model="tiny", input="hi", stream=True))
    assert served.metrics()["stored_responses"] == 0


def user(*parts):
    return {"input": [{"role": "user", "content": list(parts)}]}


IMAGE = {"type": "input_image", "image_url": "data:,"}
REFUSED = [
    ({"tools": [{"type": "web_search"}]}, "tools", "'web_search' is not supported"),
    ({"tools": [{"type": "function", "function": {}}]}, "tools", "at the top"),
    ({"tools": [{"type": "function"}]}, "tools", '"name"'),
    ({"tool_choice": {"type": "file_search"}}, "tool_choice", "'file_search' is not supported"),
    ({"tool_choice": "required"}, "tool_choice", "no tools"),
    (user(IMAGE), "input[0].content[0]", "'input_image' is not supported"),
    (user({"type": "input_file"}), "input[0].content[0]", "'input_file' is not supported"),
    (
        {"input": [{"type": "function_call_output", "call_id": "a", "output": [IMAGE]}]},
        "input[0].output[0]",
        "'input_image' is not supported",
    ),
    ({"input": [{"type": "web_search_call"}]}, "input[0]", "'web_search_call' is not supported"),
    ({"input": [{"type": []}]}, "input[0].type", "message"),
    ({"input": [3]}, "input[0]", "must be an object"),
    ({"input": []}, "input", "no message"),
    ({"input": HI * 40_000}, "input", "the limit is 32768"),
    ({"input": "x" * CONTEXT}, "input", "maximum context length"),
    ({"input": "\ud800"}, "input", "surrogate"),
    ({"background": True}, "background", "not supported"),
    ({"conversation": "c"}, "conversation", "not supported"),
    ({"n": 2}, "n", "not supported"),
    ({"text": {"format": {"type": "json_schema"}}}, "text.format", "schema"),
    ({"text": {"format": {"type": "json_schema", "schema": {"type": 3}}}}, "text.format", "type"),
    ({"tools": [{"name": "f", "parameters": {"default": math.inf}}]}, "tools", "Out of range"),
    ({"text": {"format": {"type": "json_schema", "name": math.nan}}}, "text", "Out of range"),
    ({"top_logprobs": 21}, "top_logprobs", "limit"),
]


def test_what_is_not_supported_is_refused_by_name(served):
    for fields, param, cause in REFUSED:
        status, text = served.fetch(PATH, {"input": "hi"} | fields, **KEY)
        error = json.loads(text)["error"]
        assert (status, error["param"]) == (400, param), text
        assert cause in error["message"]
        assert param in error["message"]
