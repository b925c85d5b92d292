"""Tools and grammars, through the official client."""

import json
import re
from typing import Literal

import openai
import pytest
from formats import FAMILIES, HI, TOOLS, script
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel, Field
from tiny import END_OF_TURN

from kvfork import SamplingParams, StructuredOutputsParams

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client, of completions.


class Verdict(BaseModel):
    label: Literal["yes", "no"]
    score: int = Field(ge=0, le=9)


def gist(choice):
    message = choice.message
    calls = [
        (c.id, c.type, c.function.name, c.function.arguments) for c in message.tool_calls or ()
    ]
    return choice.finish_reason, message.content, getattr(message, "reasoning_content", None), calls


def streamed(served, **fields):
    """As the client's own accumulator puts the chunks together."""
    state = ChatCompletionStreamState()
    for chunk in served.client.chat.completions.create(model="tiny", stream=True, **fields):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
    return state.current_completion_snapshot


@pytest.mark.parametrize("name", ["qwen3", "smollm3", "qwen3.5", "llama3", "gemma4", "gpt-oss"])
def test_a_tool_loop_streamed_and_not(family_server, monkeypatch, name):
    served, family = family_server(name), FAMILIES[name]
    thought, tokenizer = family.thought and family.thought % "Hm.", served.llm.tokenizer
    broken = family.call.replace("weather", "climate")
    replies = family.call, family.answer % "Sun 🌞", broken, family.answer % ""
    script(monkeypatch, tokenizer, *(thought + reply for reply in replies))
    fields = {"messages": HI, "tools": TOOLS, "n": 4, "seed": 0}

    whole = ChatCompletion.model_validate_json(served.fetch("/v1/chat/completions", fields)[1])
    rebuilt = streamed(served, **fields)
    assert list(map(gist, rebuilt.choices)) == list(map(gist, whole.choices))
    called, answered, malformed, silent = map(gist, whole.choices)
    reasoning = "Hm." if thought else None
    assert called[:3] == ("tool_calls", None, reasoning)
    assert called[3][0][1:] == ("function", "weather", '{"city": "75001", "days": 2}')
    assert (answered, silent) == (("stop", "Sun 🌞", reasoning, []), ("stop", "", reasoning, []))
    assert (malformed[0], "75001" in malformed[1], malformed[3]) == ("stop", True, [])

    for message in (whole.choices[0].message, rebuilt.choices[0].message):
        result = {"role": "tool", "tool_call_id": called[3][0][0], "content": "sun"}
        again = served.chat([*HI, message, result], tools=TOOLS, return_token_ids=True)
        prompt = tokenizer.decode(again.prompt_token_ids)
        assert f"assistant:{family.opening}{thought}{family.call}<end>tool:sun<end>" in prompt


def test_several_calls_and_one(family_server, monkeypatch):
    served, call = family_server("qwen3"), FAMILIES["qwen3"].call
    script(monkeypatch, served.llm.tokenizer, f"So:\n{call}\n{call}")
    for fields, count in (
        ({}, 2),
        ({"parallel_tool_calls": False}, 1),
        ({"tool_choice": "none"}, 0),
    ):
        [choice] = streamed(served, messages=HI, tools=TOOLS, **fields).choices
        assert len(choice.message.tool_calls or ()) == count
        assert choice.message.content == ("So:" if count else f"So:\n{call}\n{call}")
    [cut] = streamed(served, messages=HI, tools=TOOLS, max_tokens=9).choices
    assert (cut.finish_reason, cut.message.tool_calls) == ("length", None)
    assert cut.message.content.startswith("So:\n<tool_call>\n{")


@pytest.mark.parametrize("flag", [False, True])
def test_reasoning_stays_in_the_content_unless_asked_for(family_server, monkeypatch, flag):
    served, text = family_server("qwen3", parse_reasoning=flag), "<think>\nHm.\n</think>\n\nNo."
    script(monkeypatch, served.llm.tokenizer, text)

    def reply(**fields):
        return gist(served.chat(max_tokens=99, ignore_eos=False, **fields).choices[0])[1:3]

    assert reply() == (("No.", "Hm.") if flag else (text, None))
    assert reply(include_reasoning=True) == reply(reasoning_effort="high") == ("No.", "Hm.")
    assert reply(include_reasoning=False) == ("No.", None)
    tokens = served.chat(reasoning_effort="none", return_token_ids=True).prompt_token_ids
    assert "no thinking" in served.llm.tokenizer.decode(tokens)


def test_the_clients_parse_and_its_stream_helper(served):
    completions = served.client.chat.completions
    fields = {"model": "tiny", "messages": HI, "n": 3, "seed": 1}
    whole = completions.parse(response_format=Verdict, **fields)
    assert {type(choice.message.parsed) for choice in whole.choices} == {Verdict}
    with completions.stream(response_format=Verdict, **fields) as stream:
        rebuilt = stream.get_final_completion()
    assert [c.message.parsed for c in rebuilt.choices] == [c.message.parsed for c in whole.choices]

    fields |= {"tools": [openai.pydantic_function_tool(Verdict)], "tool_choice": "required"}
    whole = completions.parse(**fields)
    parsed = [choice.message.tool_calls[0].function.parsed_arguments for choice in whole.choices]
    assert set(map(type, parsed)) == {Verdict}
    with completions.stream(**fields) as stream:
        done = [event for event in stream if event.type == "tool_calls.function.arguments.done"]
    assert sorted(str(event.parsed_arguments) for event in done) == sorted(map(str, parsed))
    assert served.chat([*HI, whole.choices[0].message, {"role": "tool", "content": "1"}]).choices


@pytest.mark.parametrize(
    ("fields", "grammar"),
    [
        ({"response_format": {"type": "json_object"}}, {"json_object": True}),
        ({"structured_outputs": {"regex": "[a-c]{3}", "json": None}}, {"regex": "[a-c]{3}"}),
        ({"structured_outputs": {"choice": ["x", "yé"]}}, {"choice": ["x", "yé"]}),
        ({"structured_outputs": {"json": '{"type": "boolean"}'}}, {"json": {"type": "boolean"}}),
        ({"structured_outputs": {"grammar": 'start: "a"+'}}, {"grammar": 'start: "a"+'}),
    ],
)
def test_both_routes_take_a_grammar(served, alone, fields, grammar):
    common = {"n": 3, "seed": 2, "max_tokens": 9, "ignore_eos": False}
    params = SamplingParams(**common, structured_outputs=StructuredOutputsParams(**grammar))
    texts = [choice.text for choice in served.complete("a", **common, **fields).choices]
    assert texts == [output.text for output in alone.generate("a", params)[0].outputs]
    texts = [choice.message.content for choice in served.chat(**common, **fields).choices]
    assert texts == [output.text for output in alone.chat(HI, params)[0].outputs]


@pytest.mark.parametrize(
    ("fields", "param", "named"),
    [
        ({"response_format": {"type": "xml"}}, "response_format", "xml"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs", "compiled"),
        ({"structured_outputs": {"json": {"not": {}}}}, "structured_outputs", '"not"'),
        ({"structured_outputs": {"within": "x"}}, "structured_outputs", "within"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice", "any"),
        (
            {"tools": [{"function": {"name": "f", "strict": True, "parameters": {"if": 1}}}]},
            "tools",
            '"if"',
        ),
        ({"add_generation_prompt": True, "continue_final_message": True}, "messages", "continue"),
    ],
)
def test_a_refusal_names_its_field(served, fields, param, named):
    with pytest.raises(openai.BadRequestError, match=named) as caught:
        served.chat(**fields)
    assert caught.value.param == param


def test_token_ids_in_and_out(served, alone):
    params = SamplingParams(n=2, seed=0, max_tokens=6, ignore_eos=True)
    fields = {"n": 2, "seed": 0, "max_tokens": 6, "return_token_ids": True}
    [expected] = alone.chat(HI, params)
    prompt, drawn = expected.prompt_token_ids, [output.token_ids for output in expected.outputs]
    whole, chunks = served.chat(**fields), list(served.chat(stream=True, **fields))
    assert whole.prompt_token_ids == chunks[0].prompt_token_ids == prompt
    assert [choice.token_ids for choice in whole.choices] == drawn
    pieces = [chunk.choices[0].to_dict() for chunk in chunks]
    assert [t for one in pieces if one["index"] for t in one.get("token_ids", ())] == drawn[1]
    choices = served.complete(prompt, **fields).choices
    assert [(c.prompt_token_ids, c.token_ids) for c in choices] == [(prompt, one) for one in drawn]

    def post(path, **body):
        status, text = served.fetch(path, body)
        return json.loads(text) if status == 200 else status

    counted = {"count": len(prompt), "max_model_len": 512, "tokens": prompt, "token_strs": None}
    assert post("/tokenize", messages=HI) == counted
    text = post("/detokenize", tokens=prompt)["prompt"]
    assert (text, post("/tokenize", prompt=text)) == ("<s>user:\nhi<end>\n\nassistant:\n", counted)
    for bos, pieces in ((True, ["<s>", "ab"]), (False, ["ab"])):
        options = {"add_special_tokens": bos, "return_token_strs": True}
        assert post("/tokenize", prompt="ab", **options)["token_strs"] == pieces
    assert post("/tokenize", prompt="")["count"] == 0
    assert post("/tokenize") == post("/detokenize", tokens=[999]) == 400


def test_fields_as_vllm_takes_them(served):
    message = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}]}
    answer = served.chat([message], add_generation_prompt=False, return_token_ids=True)
    assert served.llm.tokenizer.decode(answer.prompt_token_ids) == "<s>user:\na<end>\n\n"
    assert served.complete("a", logprobs=False).choices[0].logprobs is None
    fields = {"allowed_token_ids": [END_OF_TURN], "max_tokens": 2, "skip_special_tokens": False}
    assert served.chat(**fields).choices[0].message.content == "<end><end>"
    assert served.complete("a", logprobs=0, **fields).choices[0].logprobs.text_offset == [0, 5]


def test_too_long_in_the_words_that_clients_know(served):
    for ask in (
        lambda: served.complete([5] * 513),
        lambda: served.complete("x" * 100_000),
        lambda: served.chat(max_tokens=None, min_tokens=512),
        lambda: served.chat([{"role": "user", "content": "x" * 600}]),
    ):
        with pytest.raises(openai.BadRequestError) as caught:
            ask()
        assert caught.value.code == "context_length_exceeded"
        assert re.match(
            "This model's maximum context length is 512 tokens", caught.value.body["message"]
        )
