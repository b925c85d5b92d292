import asyncio
import json
import re
from dataclasses import asdict, replace
from typing import Literal

import jsonschema
import pytest
from formats import FAMILIES, HI, PING, TOOLS, WEATHER, functions, script, tokenizer_of
from pydantic import BaseModel, Field
from tiny import BOS, EOS, tiny_tokenizer
from tokenizers import processors

from kvfork import AsyncLLM, SamplingParams, StructuredOutputsParams

every_family = pytest.mark.parametrize("name", FAMILIES)
# A random model would never spell out the end of its reasoning.
family_with_tokens = pytest.mark.parametrize("name", [n for n in FAMILIES if n != "smollm3"])


class Place(BaseModel, extra="forbid"):
    code: str = Field(pattern="^[a-c]{2}$")


class Trip(BaseModel):
    to: Place
    by: Literal["bus", "7"]
    nights: int = Field(1, ge=1, le=9)
    paid: bool


class Note(BaseModel):
    text: str = Field(max_length=3)
    urgent: bool = False


def tool_of(model, **more):
    function = {"name": model.__name__.lower(), "parameters": model.model_json_schema(), **more}
    return {"type": "function", "function": function}


CONSTRAINED = [tool_of(Trip), tool_of(Note), PING]


def hurried(llm, **params):
    """A random model that soon ends its reasoning, its strings and its turn."""
    words = ("</think>", "<channel|>", "<|end|>", '<|"|>', "<end>", "<think>", "<|channel>")
    vocab = llm.tokenizer.get_vocab()
    bias = {vocab[word]: 10 for word in words if word in vocab}
    return SamplingParams(
        **{"n": 12, "seed": 0, "max_tokens": 300, "temperature": 2.5, "logit_bias": bias} | params
    )


def assert_fit(message, tools):
    schemas = {t["function"]["name"]: t["function"].get("parameters", {"const": {}}) for t in tools}
    for name, arguments in functions(message):
        jsonschema.validate(arguments, schemas[name])


def finished(result):
    """All but a few, which never ended their reasoning."""
    messages = [output.message for output in result.outputs if output.finish_reason == "stop"]
    assert len(messages) >= 0.7 * len(result.outputs)
    return messages


@family_with_tokens
@pytest.mark.grid(3)
def test_a_required_call_fits_its_schema(make_llm, chat_model, name):
    llm = make_llm(chat_model, tokenizer=tokenizer_of(name))
    [result] = llm.chat(HI, hurried(llm, n=24), tools=CONSTRAINED, tool_choice="required")
    for message in finished(result):
        assert (message["content"], bool(message["tool_calls"])) == ("", True)
        assert_fit(message, CONSTRAINED)
    assert {n for m in finished(result) for n, _ in functions(m)} == {"trip", "note", "ping"}
    json.dumps(asdict(result))

    named = {"type": "function", "function": {"name": "trip"}}
    [result] = llm.chat(HI, hurried(llm), tools=CONSTRAINED, tool_choice=named)
    assert {tuple(n for n, _ in functions(m)) for m in finished(result)} == {("trip",)}
    assert (
        llm.chat(HI, hurried(llm), tools=CONSTRAINED, tool_choice="trip")[0].outputs
        == result.outputs
    )


@every_family
def test_the_grammar_takes_the_familys_own_way_of_writing(make_llm, chat_model, name, monkeypatch):
    """A sample that is told to say what its grammar forbids raises."""
    family, llm = FAMILIES[name], make_llm(chat_model, tokenizer=tokenizer_of(name))
    thought = family.thought and family.thought % "Hm."
    strict = [{"function": WEATHER["function"] | {"strict": True}}, PING]
    odd = {"function": {"name": "odd", "parameters": {"not": {}}}}

    def say(text, grammar=None, **options):
        script(monkeypatch, llm.tokenizer, thought + text)
        return (
            llm.chat(HI, SamplingParams(structured_outputs=grammar), **options)[0]
            .outputs[0]
            .message
        )

    expected = say(family.call, tools=TOOLS)
    assert functions(expected) == [("weather", {"city": "75001", "days": 2})]
    assert say(family.call, tools=TOOLS, tool_choice="required") == expected
    assert say(family.call, tools=strict) == expected
    assert functions(say(family.call, tools=[*strict, odd])) == functions(expected)
    assert say(family.answer % "No < need.", tools=strict)["content"] == "No < need."
    with pytest.raises(ValueError, match="refused token"):
        say(family.call.replace("2", "0"), tools=strict)

    grammar, text = StructuredOutputsParams(json_object=True), '{"name": "we"}'
    assert say(family.answer % text, grammar, tools=TOOLS)["content"] == text
    tag = "<|python_tag|>" * (name == "llama3")
    assert say(tag + family.call, grammar, tools=TOOLS) == expected


@family_with_tokens
def test_a_grammar_holds_after_the_reasoning(make_llm, chat_model, name):
    llm = make_llm(chat_model, tokenizer=tokenizer_of(name))
    params = hurried(llm, structured_outputs=StructuredOutputsParams(regex="[a-c]{3}"))
    [result] = llm.chat(HI, params)
    assert all(re.fullmatch("[a-c]{3}", message["content"]) for message in finished(result))
    thinks = any(len(output.token_ids) > 4 for output in result.outputs)
    assert thinks == bool(FAMILIES[name].thought)
    streamed = [delta.text for delta in llm.stream(HI, params) if delta.index == 0]
    assert "".join(streamed) == result.outputs[0].text


def test_a_tool_loop_on_coroutines(make_llm, chat_model, monkeypatch):
    def weather(city: str, days: int = 1):
        """The forecast.

        Args:
            city: Where.
            days: For how long.
        """

    llm, family = (
        make_llm(chat_model, AsyncLLM, tokenizer=tokenizer_of("gemma4")),
        FAMILIES["gemma4"],
    )
    script(monkeypatch, llm.tokenizer, family.thought % "Hm." + family.call)
    for skip in (True, False):
        params = SamplingParams(n=2, stop=["<x", "2}x"], skip_special_tokens=skip)
        [first] = asyncio.run(llm.chat(HI, params, tools=[weather]))
        messages = [output.message for output in first.outputs]
        assert functions(messages[0]) == [("weather", {"city": "75001", "days": 2})]
        assert messages[0]["tool_calls"][0]["id"] != messages[1]["tool_calls"][0]["id"]
    answer = {"role": "tool", "content": {"sky": "blue"}}
    [second] = asyncio.run(llm.chat([*HI, messages[0], answer], tools=[weather]))
    said = first.prompt_token_ids + first.outputs[0].token_ids
    assert second.prompt_token_ids[: len(said)] == said
    [cut] = asyncio.run(llm.chat(HI, replace(params, stop="days"), tools=[weather]))
    assert functions(cut.outputs[0].message) == functions(messages[0])
    assert asyncio.run(llm.generate("a"))[0].outputs[0].message is None


@pytest.mark.parametrize("name", ["gemma4", "gpt-oss"])
def test_a_branch_takes_the_result_of_its_call(make_llm, chat_model, name):
    family = FAMILIES[name]
    # As these families' templates do, it names the result by the call before it.
    result = "{{ loop.previtem.tool_calls[0].function.name if m.role == 'tool' }}{{ m.content }}"
    template = family.template.replace("{% else %}{{ m.content }}", "{% else %}" + result)
    llm = make_llm(chat_model, tokenizer=tokenizer_of(name), chat_template=template)
    branch = llm.branch(HI, tools=TOOLS)
    before = llm.tokenizer.decode(branch.token_ids) + family.call
    branch.append(family.call)
    branch.append_messages([{"role": "tool", "content": "=sun"}])
    assert llm.tokenizer.decode(branch.token_ids) == before + "<end>tool:weather=sun<end>assistant:"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "x"}}}, "'weather', 'ping'"),
        ({"tools": WEATHER}, "must be a list"),
        ({"tools": [PING, {"function": {}}]}, "tool 1"),
        ({"tools": [PING, {"name": "ping", "parameters": {"type": "object"}}]}, "two are named"),
        (
            {"tools": [{"function": {"name": "f", "parameters": {"not": {}}}}], "tool_choice": "f"},
            '"not"',
        ),
    ],
)
def test_bad_tools_are_refused_by_name(make_llm, options, named):
    with pytest.raises((TypeError, ValueError), match=named):
        make_llm().chat(HI, **options)


def test_content_is_text_or_its_parts(make_llm):
    llm, params = make_llm(), SamplingParams(max_tokens=1)
    parts = [{"role": "user", "content": [{"type": "text", "text": text} for text in "ab"]}]
    expected = llm.branch([{"role": "user", "content": "a\nb"}]).token_ids
    assert llm.chat(parts, params)[0].prompt_token_ids == llm.branch(parts).token_ids == expected
    image = {"type": "image_url"}
    bad = [{"content": c} for c in (None, 7, {"text": "a"}, [], [image], [{"type": "text"}], b"a")]
    for fields in (*bad, {"content": "", "tool_calls": [{}]}):
        with pytest.raises(ValueError, match="message 1 "):
            llm.chat([*HI, {"role": "user", **fields}], params)
    with pytest.raises(ValueError, match="not int"):
        llm.branch(HI).append_messages([{"role": "user", "content": 7}])


def test_a_prompt_has_one_bos_and_no_eos(make_llm):
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    llm = make_llm(tokenizer=tokenizer)
    text = tokenizer.apply_chat_template(HI, tokenize=False, add_generation_prompt=True)
    [result] = llm.generate(text, SamplingParams(max_tokens=1))
    assert result.prompt_token_ids == llm.branch(text).token_ids == llm.branch(HI).token_ids
    assert tokenizer.decode(llm.branch("a</s>b").token_ids) == "<s>a</s>b"
