"""Anthropic's Messages API, through the official client and against its types."""

import json
from typing import Literal

import anthropic
import pytest
from anthropic.types import ErrorResponse, ModelInfo
from chat_apis import ARGUMENTS, CUSTOM, events, reply_of, whole
from formats import FAMILIES, HI, script
from pydantic import BaseModel
from tiny import CONTEXT

PATH = "/v1/messages"
ASKED = {"model": "tiny", "max_tokens": 200, "messages": HI}


class Verdict(BaseModel):
    label: Literal["yes", "no"]


def both_ways(served, **fields):
    """The message, which the client's stream must build too."""
    fields = {"seed": 0} | fields
    message, found = whole(served, PATH, ASKED | fields), events(served, PATH, ASKED | fields)
    assert [one["type"] for one in (found[0], found[-1])] == ["message_start", "message_stop"]
    with served.anthropic.messages.stream(**ASKED, extra_body=fields) as stream:
        built = stream.get_final_message().model_dump(exclude_none=True)
    for name in ("content", "stop_reason", "stop_sequence"):
        assert built.get(name) == message[name]
    assert built["usage"]["output_tokens"] == message["usage"]["output_tokens"]
    return message


def prompt_of(served, **fields):
    asked = ASKED | {"max_tokens": 1, "return_token_ids": True} | fields
    return served.llm.tokenizer.decode(whole(served, PATH, asked)["prompt_token_ids"])


@pytest.mark.parametrize("name", ["qwen3", "gpt-oss"])
def test_thinking_and_then_a_call_or_an_answer(family_server, monkeypatch, name):
    served = family_server(name)
    script(monkeypatch, served.llm.tokenizer, reply_of(name))
    message = both_ways(served, tools=CUSTOM, thinking={"type": "enabled", "budget_tokens": 99})
    thinking, call = message["content"]
    assert (thinking["thinking"], call["name"], call["input"]) == ("Hm, é.", "weather", ARGUMENTS)
    assert (message["stop_reason"], bool(thinking["signature"])) == ("tool_use", True)
    found = events(served, PATH, ASKED | {"tools": CUSTOM})
    assert sum("partial_json" in one.get("delta", ()) for one in found) > 2

    script(monkeypatch, served.llm.tokenizer, reply_of(name, "Wet, é. Very."))
    message = both_ways(served, stop_sequences=["é."])
    assert [block.get("thinking") or block["text"] for block in message["content"]] == [
        "Hm, é.",
        "Wet, ",
    ]
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", "é.")
    message = both_ways(served, thinking={"type": "disabled"})
    assert message["content"] == [{"type": "text", "text": "Wet, é. Very."}]
    assert message["stop_reason"] == "end_turn"
    assert "no thinking" in prompt_of(served, thinking={"type": "disabled"})


def test_nobody_is_told_to_run_a_streamed_call_that_broke(family_server, monkeypatch):
    served, call = family_server("qwen3"), FAMILIES["qwen3"].call
    script(monkeypatch, served.llm.tokenizer, f"{call}\n{call.replace('2}', '2,,')}")
    found = events(served, PATH, ASKED | {"tools": CUSTOM})
    assert found[-2]["delta"]["stop_reason"] == "end_turn"


def test_usage_counts_cache_reads_apart(serve):
    served, asked = serve(), {"model": "tiny", "messages": HI, "system": "be brief " * 9}
    first, second = (served.anthropic.messages.create(max_tokens=2, **asked) for _ in range(2))
    count = served.anthropic.messages.count_tokens(**asked).input_tokens
    assert (first.usage.input_tokens, first.usage.cache_read_input_tokens) == (count, 0)
    read = second.usage.cache_read_input_tokens
    assert (read, second.usage.input_tokens) == ((count - 1) // 16 * 16, count - read)
    start = events(served, PATH, asked | {"max_tokens": 2})[0]
    assert start["message"]["usage"]["cache_read_input_tokens"] == read
    other = whole(served, PATH, asked | {"max_tokens": 2, "metadata": {"user_id": "b"}})
    assert other["usage"]["cache_read_input_tokens"] == 0
    long = [{"role": "user", "content": "x" * (CONTEXT + 9)}]
    assert (
        served.anthropic.messages.count_tokens(model="tiny", messages=long).input_tokens > CONTEXT
    )


def test_why_it_stopped(served):
    assert both_ways(served, max_tokens=3, ignore_eos=True, seed=0)["stop_reason"] == "max_tokens"
    long = {"messages": [{"role": "user", "content": "x" * (CONTEXT - 40)}], "ignore_eos": True}
    assert whole(served, PATH, ASKED | long)["stop_reason"] == "model_context_window_exceeded"


def test_blocks_become_messages(family_server):
    served, cached = family_server("plain"), {"cache_control": {"type": "ephemeral"}}
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cch=1;"},
        {"type": "text", "text": "One.", **cached},
        {"type": "text", "text": "Two."},
    ]
    call = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {}}
    failed = {"type": "tool_result", "tool_use_id": "toolu_1", "is_error": True, **cached}
    messages = [
        *HI,
        {"role": "user", "content": [{"type": "text", "text": "there"}]},
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, call]},
        {"role": "user", "content": [failed | {"content": system[2:]}, system[1]]},
        {"role": "assistant", "content": "Well,"},
    ]
    assert prompt_of(served, system=system, messages=messages, tools=[CUSTOM[0] | cached]) == (
        "<s>tool weather\nsystem:One.\nTwo.<end>user:hi\nthere<end>assistant:<tool_call>\n"
        '{"name": "weather", "arguments": {}}\n</tool_call><end>'
        "tool:Error: Two.<end>user:One.<end>assistant:Well,"
    )


@pytest.mark.parametrize("stream", [False, True])
def test_the_clients_tool_runner(family_server, stream):
    served, votes = family_server("plain"), []

    @anthropic.beta_tool
    def vote(yes: bool) -> str:
        """Votes."""
        votes.append(yes)
        return "counted"

    forced = {"tools": [vote], "tool_choice": {"type": "tool", "name": "vote"}, "stream": stream}
    served.anthropic.beta.messages.tool_runner(
        **ASKED, **forced, max_iterations=2, extra_body={"seed": 0}
    ).until_done()
    assert list(map(type, votes)) == [bool, bool]


def test_the_clients_helpers(family_server, monkeypatch):
    served, seeded = family_server("plain"), ASKED | {"extra_body": {"seed": 0}}
    messages = served.anthropic.messages
    parsed = messages.parse(output_format=Verdict, **seeded)
    with messages.stream(output_format=Verdict, **seeded) as stream:
        assert stream.get_final_message().parsed_output == parsed.parsed_output
    assert parsed.parsed_output.label in ("yes", "no")
    tool = {"name": "judge", "input_schema": Verdict.model_json_schema()}
    for choice in (
        {"type": "any", "disable_parallel_tool_use": True},
        {"type": "tool", "name": "judge"},
    ):
        [call] = messages.create(tools=[tool], tool_choice=choice, **seeded).content
        Verdict(**call.input)
    script(monkeypatch, served.llm.tokenizer, "Done.")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "ok"}
    said = {"role": "assistant", "content": [*parsed.content, call]}
    seeded["messages"] = [*HI, said, {"role": "user", "content": [result]}]
    assert served.anthropic.beta.messages.create(**seeded).content[0].text == "Done."
    [model] = served.anthropic.models.list()
    assert ModelInfo.model_validate(model.to_dict()).id == "tiny"


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


IMAGE = {"type": "image", "source": {}}
REFUSED = [
    ({"max_tokens": None}, 400, "max_tokens: Field required"),
    (user(IMAGE), 400, "messages[0].content[0]: a block of type 'image' is not supported"),
    (user({"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}), 400, "'image'"),
    (user({"type": "tool_use", "id": "a", "name": "b", "input": {}}), 400, "has a tool_use"),
    ({"system": [IMAGE]}, 400, "system[0]: a block of type 'image'"),
    ({"tools": [{"type": "web_search_20250305"}]}, 400, "'web_search_20250305' is not supported"),
    ({"tools": [{"name": "a"}]}, 400, "input_schema"),
    ({"tools": CUSTOM, "tool_choice": {"type": "tool", "name": "auto"}}, 400, "tool_choice must"),
    ({"mcp_servers": [{}]}, 400, "mcp_servers is not supported"),
    (
        {"output_format": {"type": "json_schema", "schema": {"type": 3}}},
        400,
        "output_config.format",
    ),
    ({"messages": [{"role": "assistant", "content": ""}]}, 400, "is empty"),
    ({"system": "x" * CONTEXT}, 400, "prompt is too long"),
    ({"model": "other"}, 404, "'other'"),
    ({"system": "a" * 5000}, 413, "limit of 4000 bytes"),
]


def test_errors_are_in_anthropics_form(serve, steps):
    served = serve(api_key="key", max_body_size=4000)
    for fields, expected, cause in REFUSED:
        status, text = served.fetch(PATH, ASKED | fields, **{"x-api-key": "key"})
        assert (status, cause in json.loads(text)["error"]["message"]) == (expected, True), text
        if status != 413:  # The client has no type for it.
            ErrorResponse.model_validate_json(text, strict=True)
    with pytest.raises(anthropic.AuthenticationError) as refused:
        served.anthropic.with_options(api_key="no").messages.create(**ASKED)
    assert refused.value.body["error"]["type"] == "authentication_error"
    steps.failures.append(RuntimeError("broken"))
    with pytest.raises(anthropic.APIStatusError, match="broken"):
        list(served.anthropic.messages.create(**ASKED, stream=True))
