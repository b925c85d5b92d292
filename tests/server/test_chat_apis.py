"""What the three chat APIs have in common."""

import json

import pytest
from chat_apis import ARGUMENTS, CUSTOM, FLAT, KEY, reply_of, respond, whole
from formats import HI, PING, WEATHER, script, tokenizer_of
from tiny import save_tiny

from kvfork import SamplingParams
from kvfork.frontends.openai.settings import ServerSettings
from kvfork.frontends.server.defaults import notice

CHAT = "/v1/chat/completions"
CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    *HI,
    {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "rain"},
    {"role": "user", "content": "So?"},
]
ITEMS = [
    *HI,
    {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}], "summary": []},
    {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
    {
        "type": "function_call",
        "call_id": "c1",
        "name": "weather",
        "arguments": json.dumps(ARGUMENTS),
    },
    {"type": "function_call_output", "call_id": "c1", "output": "rain"},
    MESSAGES[-1],
]
SAID = [
    {"type": "thinking", "thinking": "Hm.", "signature": ""},
    {"type": "text", "text": "Wait."},
    {"type": "tool_use", "id": "c1", "name": "weather", "input": ARGUMENTS},
]
RESULT = [
    {"type": "tool_result", "tool_use_id": "c1", "content": "rain"},
    {"type": "text", "text": "So?"},
]
TURNS = [*HI, {"role": "assistant", "content": SAID}, {"role": "user", "content": RESULT}]


def chat(served, **body):
    status, text = served.fetch(CHAT, {"messages": HI, "return_token_ids": True} | body, **KEY)
    assert status == 200, text
    return json.loads(text)


@pytest.mark.parametrize("forced", [False, True])
@pytest.mark.parametrize("name", ["qwen3", "gemma4"])
def test_a_seeded_conversation_gives_the_same_tokens_everywhere(
    serve, make_llm, chat_model, name, forced
):
    engine = {"model": chat_model, "tokenizer": tokenizer_of(name)}
    # This one prints a tool whole.
    engine["chat_template"] = "{{ tools | tojson }}" + engine["tokenizer"].chat_template
    served, drawing = serve(engine), {"seed": 7, "temperature": 0.9, "top_k": 50}
    choice, ids = "required" if forced else "auto", drawing | {"return_token_ids": True}
    [result] = make_llm(**engine).chat(
        MESSAGES, SamplingParams(max_tokens=30, **drawing), tools=[WEATHER], tool_choice=choice
    )
    first = chat(
        served, messages=MESSAGES, tools=[WEATHER], tool_choice=choice, max_tokens=30, **ids
    )
    asked = {"instructions": "Be brief.", "tools": FLAT[:1], "tool_choice": choice, **ids}
    second = respond(served, ITEMS, max_output_tokens=30, **asked)
    asked = {"system": "Be brief.", "messages": TURNS, "tools": CUSTOM, "max_tokens": 30, **ids}
    asked["tool_choice"] = {"type": "any" if forced else "auto"}
    third = whole(served, "/v1/messages", asked)
    for reply in first | first["choices"][0], second, third:
        assert reply["prompt_token_ids"] == result.prompt_token_ids
        assert reply["token_ids"] == result.outputs[0].token_ids
    assert third["usage"]["cache_read_input_tokens"] > len(result.prompt_token_ids) - 17


@pytest.mark.parametrize(("seed", "distinct"), [(None, 6), (0, 1)])
def test_only_a_seed_repeats_a_calls_id(family_server, monkeypatch, seed, distinct):
    served, ids = family_server("qwen3"), set()
    script(monkeypatch, served.llm.tokenizer, reply_of("qwen3"))
    for _ in range(2):
        [choice] = chat(served, tools=[WEATHER], seed=seed)["choices"]
        ids.add(choice["message"]["tool_calls"][0]["id"])
        ids.add(respond(served, tools=FLAT[:1], seed=seed)["output"][1]["call_id"])
        asked = {"messages": HI, "tools": CUSTOM, "max_tokens": 200, "seed": seed}
        ids.add(whole(served, "/v1/messages", asked)["content"][1]["id"])
    assert len(ids) == distinct


def test_fields_that_change_no_result_are_taken(family_server):
    served, seeded = family_server("qwen3"), {"seed": 0, "max_tokens": 5, "tools": [WEATHER]}
    hints = {"cache_control": {"type": "ephemeral"}}
    part = {"type": "text", "text": "hi", "prompt_cache_breakpoint": {"mode": "explicit"}, **hints}
    plain = chat(served, messages=[*HI, {"role": "assistant", "content": ""}, *HI], **seeded)
    hinted = chat(
        served,
        messages=[
            {"role": "user", "content": [part], **hints},
            {"role": "assistant", "content": None},
            *HI,
        ],
        **seeded | {"tools": [WEATHER | hints]},
        verbosity="low",
        priority=3,
        prompt_logprobs=0,
    )
    assert hinted["choices"] == plain["choices"]
    assert len(hinted["prompt_logprobs"]) == len(plain["prompt_token_ids"])


def test_allowed_tools_and_an_earlier_call_that_is_malformed(family_server):
    served = family_server("plain")
    broken = CALL | {"function": {"name": "weather", "arguments": '{"city": "Os'}}
    messages = [*HI, {"role": "assistant", "tool_calls": [broken]}, MESSAGES[3]]
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "ping"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    reply = chat(served, messages=messages, tools=[WEATHER, PING], tool_choice=choice, seed=0)
    assert [c["function"]["name"] for c in reply["choices"][0]["message"]["tool_calls"]] == ["ping"]
    choice = {"type": "allowed_tools", "mode": "required", "tools": [FLAT[1]]}
    assert [one["name"] for one in respond(served, tools=FLAT, tool_choice=choice)["output"]] == [
        "ping"
    ]


def test_a_tool_that_cannot_be_enforced_is_named(served):
    schema = {"type": "object", "properties": {"a": {"type": "string", "pattern": r"(a)\1"}}}
    tool = {"type": "function", "name": "twice", "parameters": schema}
    assert respond(served, tools=[tool], max_output_tokens=1)["output"]
    status, message = served.refusal(
        "/v1/responses", {"input": "a", "tools": [tool | {"strict": True}]}
    )
    assert (status, message.startswith("tools: twice:"), "pattern" in message) == (400, True, True)


def test_an_unknown_route_lists_the_routes(served):
    status, message = served.refusal("/v1/v1/messages", {})
    assert status == 404
    for route in "POST /v1/messages,", "POST /v1/responses,", "DELETE /v1/responses/{id}", CHAT:
        assert route in message
    assert "/pause" not in message
    status, text = served.fetch("/messages", {}, **{"anthropic-version": "2023-06-01"})
    assert (status, json.loads(text)["error"]["type"]) == (404, "not_found_error")
    assert "/v1/responses" in json.loads(served.fetch("/openapi.json")[1])["paths"]


def test_a_models_own_sampling_defaults(serve, make_llm, tmp_path):
    model, config = save_tiny(tmp_path), {"temperature": 0.5, "top_k": 3, "max_new_tokens": 9}
    (tmp_path / "generation_config.json").write_text(json.dumps(config | {"top_p": 1.0}))
    llm, seeded = make_llm(model), {"seed": 0, "ignore_eos": True}

    def expected(**params):
        return llm.chat(HI, SamplingParams(**seeded, **params))[0].outputs[0].token_ids

    served, own = (
        serve({"model": model}, generation_config="auto"),
        {"temperature": 0.5, "top_k": 3},
    )
    assert chat(served, **seeded)["choices"][0]["token_ids"] == expected(max_tokens=9, **own)
    response = respond(served, top_k=0, max_output_tokens=20, return_token_ids=True, **seeded)
    assert response["token_ids"] == expected(max_tokens=20, temperature=0.5)
    asked = {"messages": HI, "max_tokens": 20, "temperature": 1, "return_token_ids": True, **seeded}
    assert whole(served, "/v1/messages", asked)["token_ids"] == expected(max_tokens=20, top_k=3)
    reply = chat(serve({"model": model}), max_tokens=20, **seeded)
    assert reply["choices"][0]["token_ids"] == expected(max_tokens=20)

    listed = "temperature=0.5, top_k=3, max_tokens=9"
    assert f"({listed}) are not in use" in notice(llm.client, ServerSettings())
    other = make_llm().client
    assert notice(other, ServerSettings()) is None
    assert "top_k=3" in notice(other, ServerSettings(generation_config=str(tmp_path)))
    with pytest.raises(ValueError, match="generation_config must be"):
        notice(other, ServerSettings(generation_config="atuo"))
    (tmp_path / "generation_config.json").write_text('{"top_p": "high"}')
    with pytest.raises(ValueError, match="generation config's top_p"):
        notice(other, ServerSettings(generation_config=str(tmp_path)))
