"""A branch's reply is read as `chat` reads one, however many calls it took."""

import asyncio
import json

import pytest
from formats import FAMILIES, HI, PING, TOOLS, WEATHER, functions, script, tokenizer_of
from jsonschema import validate

from kvfork import AsyncLLM, SamplingParams, StructuredOutputsParams
from kvfork.structured.matcher import Matcher
from kvfork.text.tokenizer import Tokenizer

CITY = {"type": "string", "enum": ["Oslo", "Léon"]}
SCHEMA = {"type": "object", "properties": {"city": CITY}, "required": ["city"]}
SHORT = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
CALLED = [("weather", {"city": "75001", "days": 2})]


@pytest.fixture
def llm_of(make_llm, chat_model):
    return lambda name, **more: make_llm(chat_model, tokenizer=tokenizer_of(name), **more)


def said(name, thought="Hm, é."):
    family = FAMILIES[name]
    return (family.thought and family.thought % thought) + family.call


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "llama3", "gemma4", "gpt-oss"])
def test_extend_and_chat_on_a_branch_give_the_message_of_chat(llm_of, monkeypatch, name):
    llm, family = llm_of(name), FAMILIES[name]
    script(monkeypatch, llm.tokenizer, said(name))
    expected = llm.chat(HI, tools=TOOLS)[0].outputs[0].message
    branch = llm.branch(HI, tools=TOOLS)
    assert functions(expected) == CALLED
    assert llm.chat(branch)[0].outputs[0].message == expected
    assert llm.extend(branch)[0].message == expected
    branch.append_messages([{"role": "tool", "tool_call_id": "a" * 9, "content": "rain"}])
    script(monkeypatch, llm.tokenizer, said(name).replace(family.call, family.answer % "Wet."))
    assert llm.extend(branch)[0].message["content"] == "Wet."


@pytest.mark.parametrize("name", ["qwen3", "gemma4"])
def test_a_message_is_of_the_whole_reply_wherever_that_was_cut(llm_of, monkeypatch, name):
    llm = llm_of(name)
    tokens = llm.tokenizer.encode(said(name), add_special_tokens=False)
    script(monkeypatch, llm.tokenizer, said(name))
    expected = llm.chat(HI, tools=TOOLS)[0].outputs[0].message
    branch = llm.branch(HI, tools=TOOLS)
    branch.append(tokens)
    script(monkeypatch, llm.tokenizer, "")
    assert llm.chat(branch)[0].outputs[0].message == llm.extend(branch)[0].message == expected


def test_a_reply_drawn_a_token_at_a_time_is_the_same_and_is_read_once(llm_of, monkeypatch):
    llm, decode, sizes = llm_of("qwen3"), Tokenizer.decode, []
    at_once, stepped = (llm.branch(HI, tools=TOOLS) for _ in range(2))
    [expected] = llm.extend(at_once, SamplingParams(max_tokens=300, seed=0, ignore_eos=True))
    monkeypatch.setattr(
        Tokenizer, "decode", lambda *a, **k: sizes.append(len(a[1])) or decode(*a, **k)
    )
    for _ in range(300):
        [output] = llm.extend(stepped, SamplingParams(max_tokens=1, seed=0, ignore_eos=True))
    assert output.message == expected.message
    assert sum(sizes) < 300 * 100


@pytest.mark.parametrize("choice", ["required", "weather"])
@pytest.mark.parametrize("name", ["plain", "gemma4"])
def test_forks_are_forced_to_call_on_shared_tokens(llm_of, name, choice):
    llm = llm_of(name)
    root = llm.branch(HI, tools=[SHORT], chat_template_kwargs={"enable_thinking": False})
    params = SamplingParams(max_tokens=200, seed=0, logit_bias=bias_against_thinking(llm))
    forks, options = root.fork(4), {"tool_choice": choice, "parallel_tool_calls": False}
    outputs = llm.extend(forks, params, **options)
    for output in outputs:
        [(called, arguments)] = functions(output.message)
        validate(arguments, SCHEMA)
        assert called == "weather"
    drawn = sum(len(output.token_ids) for output in outputs)
    assert llm.stats().tokens_computed < len(root.token_ids) + drawn
    [same] = llm.chat(root, SamplingParams(**vars(params) | {"n": 4}), **options)
    assert [one.token_ids for one in same.outputs] == [one.token_ids for one in outputs]


def bias_against_thinking(llm):
    return {token: -100 for text, token in llm.tokenizer.get_vocab().items() if "channel" in text}


def test_a_forced_call_goes_on_where_it_was_cut_off(llm_of, monkeypatch):
    llm, follow, followed = llm_of("plain"), Matcher.follow, []
    at_once, stepped = (llm.branch(HI, tools=[SHORT]) for _ in range(2))
    [expected] = llm.extend(at_once, SamplingParams(seed=1), tool_choice="weather")
    monkeypatch.setattr(Matcher, "follow", lambda m, t: followed.extend(t) or follow(m, t))
    params = SamplingParams(seed=1, max_tokens=3)
    while (output := llm.extend(stepped, params, tool_choice="weather")[0]).finish_reason != "stop":
        pass
    assert (stepped.token_ids, output.message) == (at_once.token_ids, expected.message)
    assert len(followed) <= 2 * len(expected.token_ids)
    stepped.rewind(20)
    [again] = llm.chat(stepped, SamplingParams(seed=2), tool_choice="weather")
    assert len(functions(again.outputs[0].message)) == 1


def test_a_call_is_forced_after_text_that_the_branch_has(llm_of):
    llm = llm_of("plain")
    branch = llm.branch(HI, tools=[SHORT])
    branch.append("Let me look.")
    [output] = llm.extend(branch, SamplingParams(seed=0), tool_choice="weather")
    assert (output.message["content"], len(functions(output.message))) == ("Let me look.", 1)


def test_a_strict_tool_holds_on_a_branch_and_stop_strings_still_count(llm_of):
    llm = llm_of("qwen3")
    strict = {"type": "function", "function": SHORT["function"] | {"strict": True}}
    calling, talking = llm.branch(HI, tools=[strict]).fork(2)
    calling.append("<tool_call>")
    [output] = llm.extend(calling, SamplingParams(seed=0), parallel_tool_calls=False)
    validate(functions(output.message)[0][1], SCHEMA)
    letter = llm.tokenizer.encode("x", add_special_tokens=False)
    [output] = llm.extend(talking, SamplingParams(stop="xxx", allowed_token_ids=letter))
    assert (output.stop_reason, output.message["content"]) == ("xxx", "")


def test_chat_takes_branches_beside_conversations_and_leaves_them_as_they_are(llm_of):
    llm, params = llm_of("qwen3"), SamplingParams(max_tokens=8, n=2, seed=0)
    branch, other = llm.branch(HI, tools=TOOLS), [{"role": "user", "content": "yo"}]
    before, expected = branch.token_ids, llm.chat([HI, other], params, tools=TOOLS)
    results = llm.chat([branch, other], params, tools=TOOLS)
    assert [one.outputs for one in results] == [one.outputs for one in expected]
    assert branch.token_ids == before


def test_a_shape_holds_for_a_branchs_answer_in_chat(llm_of):
    llm = llm_of("qwen3.5")
    branch = llm.branch(HI)
    branch.append("So.\n</think>\n\n")
    params = SamplingParams(structured_outputs=StructuredOutputsParams(json=SCHEMA), seed=0)
    message = llm.chat(branch, params)[0].outputs[0].message
    validate(json.loads(message["content"]), SCHEMA)
    assert message["reasoning_content"] == "So."


def test_what_cannot_hold_is_refused_by_name(llm_of, monkeypatch):
    llm, digits = llm_of("qwen3"), StructuredOutputsParams(regex=r"\d+")
    text, chat = llm.branch("abc", tools=TOOLS), llm.branch(HI, tools=[WEATHER])
    assert llm.extend(text, SamplingParams(max_tokens=2))[0].message is None
    shaped = SamplingParams(structured_outputs=digits)
    for call, cause in (
        (lambda: llm.extend(text, tool_choice="required"), "did not begin with a conversation"),
        (lambda: llm.chat(text), "did not begin with a conversation"),
        (lambda: llm.extend(llm.branch(HI), tool_choice="required"), "there are no tools"),
        (lambda: llm.extend(chat, tool_choice="ping"), "name one of the tools"),
        (lambda: llm.extend(chat, shaped, tool_choice="required"), "or structured_outputs"),
        (lambda: llm.chat(chat, tools=[PING]), "keeps its own tools"),
    ):
        with pytest.raises(ValueError, match=cause):
            call()
    script(monkeypatch, llm.tokenizer, "Bye.")
    assert llm.extend(chat)[0].message["content"] == "Bye."
    with pytest.raises(ValueError, match="append_messages"):
        llm.chat(chat)


def test_a_notation_that_is_not_known_gives_text_and_no_message(make_llm):
    template = (
        "{% for m in messages %}{{ m.content }}{% endfor %}{% if tools %}<|tool_x|>{% endif %}"
    )
    llm, params = make_llm(chat_template=template), SamplingParams(max_tokens=2)
    branch = llm.branch(HI, tools=TOOLS)
    assert llm.extend(branch, params, tool_choice="none")[0].message["role"] == "assistant"
    assert llm.extend(branch, params)[0].message is None
    for call in llm.chat, llm.extend:
        with pytest.raises(ValueError, match="notation for calls"):
            call(branch, params, tool_choice="required")


def test_async(llm_of):
    llm, params = llm_of("plain", kind=AsyncLLM), SamplingParams(seed=0)

    async def both(branch):
        [result] = await llm.chat(branch, params, tool_choice="weather")
        [output] = await llm.extend(branch.fork(), params, tool_choice="weather")
        return result.outputs[0], output

    one, other = asyncio.run(both(llm.branch(HI, tools=[SHORT])))
    assert one == other
    assert len(functions(one.message)) == 1
