"""Replies in each family's format, read with no model."""

import itertools

import pytest
from formats import (
    FAMILIES,
    HI,
    NOTATIONS,
    TOOLS,
    VOCAB,
    checked,
    functions,
    read_reply,
    tokenizer_of,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfork.text.reader import chat_prompt
from kvfork.text.replies.choice import parser_of
from kvfork.text.tokenizer import Tokenizer
from kvfork.text.tools import tool_use

CALL = ("weather", {"city": "75001", "days": 2})
every_family = pytest.mark.parametrize("name", NOTATIONS)


def prompt_of(name, messages=HI, tools=TOOLS, choice="auto", parallel=True, **options):
    tokenizer = Tokenizer(tokenizer_of(name), VOCAB)
    return chat_prompt(
        tokenizer, messages, {"tools": tools, **options}, tool_use(tools, choice, parallel)
    )


def read(name, text, reason="stop", **options):
    prompt = prompt_of(name, **options)
    return read_reply(prompt, prompt.tokenizer.encode(text, start=False), reason)


def identify(number, _):
    return f"{number:09}"


def thought(name):
    return NOTATIONS[name].thought and NOTATIONS[name].thought % "Hm, é.\n\nSo."


@every_family
@pytest.mark.parametrize("calls", [False, True])
def test_a_reply_is_read_and_renders_to_the_same_text(name, calls):
    family = NOTATIONS[name]
    text = thought(name) + (family.call if calls else family.answer % "Sunny 🌞")
    message = read(name, text)
    assert message["content"] == ("" if calls else "Sunny 🌞")
    assert message.get("reasoning_content") == ("Hm, é.\n\nSo." if family.thought else None)
    assert functions(message) == [CALL] * calls
    tokenizer, options = prompt_of(name).tokenizer, {"tools": TOOLS}
    if name not in FAMILIES:  # Its template is only a stub.
        return
    sent_back = tokenizer.render([*HI, message], options | {"add_generation_prompt": False})
    assert sent_back == tokenizer.render(HI, options) + text + "<end>"


@pytest.mark.parametrize("name", ["qwen3", "smollm3", "qwen3.5", "gemma4"])
def test_content_and_several_calls(name):
    call = NOTATIONS[name].call
    text = f"{thought(name)}Let me see.\n{call}\n{call}\n"
    message = read(name, text)
    assert (message["content"], functions(message)) == ("Let me see.", [CALL, CALL])
    assert len({call["id"] for call in message["tool_calls"]}) == 2
    assert functions(read(name, text, parallel=False)) == [CALL]
    assert read(name, f"{thought(name)}{call}\nDone.")["content"] == "Done."

    broken = call.replace("</function>", "").replace("2}", "2,}")
    message = read(name, f"{thought(name)}{broken}\n{call}")
    assert (message["content"], functions(message)) == (broken, [CALL])
    odd = read(name, thought(name) + call.replace("75001", call[call.rindex("<") :]))
    assert functions(odd) == [("weather", {"city": call[call.rindex("<") :], "days": 2})]


@every_family
def test_what_is_no_whole_call_of_an_offered_tool_is_content(name):
    call = NOTATIONS[name].call
    for text, options in (
        (call[: call.index("days")], {"reason": "length"}),
        (call[: call.index("days")], {}),
        (call.replace("weather", "climate"), {}),
        (
            call.replace("</function>", "")
            .replace("2}", "2,}")
            .replace("2)", "2;)")
            .replace("2</arg_value>", "2"),
            {},
        ),
        (call, {"choice": "none"}),
        (call, {"tools": None}),
    ):
        message = read(name, thought(name) + text, **options)
        assert "tool_calls" not in message
        if name == "gpt-oss":
            assert message["content"].startswith("to=functions.")
            assert text.partition("<|message|>")[2].removesuffix("<|call|>") in message["content"]
        else:
            assert message["content"] == text
        assert prompt_of(name, [*HI, message, *HI]).tokens


@pytest.mark.parametrize(
    "arguments", ['{"a": NaN}', '{"a": 1e999}', '{"a": "\\ud800"}', "[" * 5000, "[]"]
)
def test_arguments_that_could_not_be_sent_on(arguments):
    text = f'<tool_call>{{"name": "ping", "arguments": {arguments}}}</tool_call>'
    prompt = prompt_of("qwen3")
    assert prompt.message_of(prompt.tokenizer.encode(text, start=False))["content"] == text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama3", "<|python_tag|>" + NOTATIONS["llama3"].call),
        ("qwen3", NOTATIONS["qwen3"].call.removesuffix("</tool_call>")),
        ("gemma4", '<|tool_call>call:weather{ <|"|>city<|"|>: "75001", days : 2}<tool_call|>'),
        (
            "gpt-oss",
            "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
            '{"city":"75001","days":2}',
        ),
    ],
)
def test_other_ways_that_models_write_a_call(name, text):
    message = read(name, text)
    assert (message["content"], functions(message)) == ("", [CALL])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "  true\n", "  true\n"),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"$ref": "#/$defs/code"}, "7", "7"),
        ({"$ref": "#/properties/a"}, "[1]", [1]),
        ({"type": "object"}, '{"b": "</parameter>"}', {"b": "</parameter>"}),
    ],
)
def test_a_bare_value_gets_its_type_from_the_schema(schema, text, value):
    parameters = {"properties": {"a": schema}, "$defs": {"code": {"enum": ["7", "8"]}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    call = (
        f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    )
    assert functions(read("qwen3.5", f"</think>{call}", tools=tools)) == [("f", {"a": value})]


def test_reasoning_is_only_where_a_reply_begins():
    for text in (" a <think>b</think> ", '{"name": "ping"}', "\n\n<thin"):
        for name in ("qwen3", "llama3", "gemma4", "gpt-oss"):
            assert read(name, text) == {"role": "assistant", "content": text}
    assert read("qwen3", "<think>\nHm", "length")["reasoning_content"] == "Hm"
    for begun, content in (("<think>\nHm", "b"), ("Well", "a</think>b")):
        messages = [*HI, {"role": "assistant", "content": begun}]
        message = read("qwen3", "a</think>b", messages=messages, continue_final_message=True)
        assert message["content"] == content


@every_family
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_the_pieces_add_up_however_the_text_is_cut(name, data):
    family, prompt = NOTATIONS[name], prompt_of(name)
    whole = [family.call, thought(name), family.answer % "a", *prompt.form.tokens, "\n", " ", "{"]
    fragment = st.builds(lambda s, a, b: s[a:b], st.sampled_from(whole), *[st.integers(0, 99)] * 2)
    text = "".join(data.draw(st.lists(st.sampled_from(whole) | fragment, max_size=8)))
    cuts = data.draw(st.lists(st.integers(0, len(text))) | st.just(range(len(text))))
    cut_off, bounds = data.draw(st.booleans()), [0, *sorted(cuts), len(text)]
    one, many = (parser_of(prompt.form, prompt.use, prompt.stage, identify) for _ in range(2))
    expected = one.push(text, ended=True, cut_off=cut_off)
    events = [event for a, b in itertools.pairwise(bounds) for event in many.push(text[a:b])]
    events += many.push("", ended=True, cut_off=cut_off)
    assert checked(events) == checked(expected)


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_allowed_tools_are_called(mode, flat):
    def choice(*names):
        tools = [{"name": name} if flat else {"function": {"name": name}} for name in names]
        fields = {"mode": mode, "tools": [{"type": "function"} | tool for tool in tools]}
        return {"type": "allowed_tools"} | (fields if flat else {"allowed_tools": fields})

    use, call = tool_use(TOOLS, choice("ping")), NOTATIONS["qwen3"].call
    assert (list(use.tools), use.required, use.parallel) == (["ping"], mode == "required", True)
    assert read("qwen3", call, choice=choice("ping"))["content"] == call
    assert functions(read("qwen3", call, choice=choice("ping", "weather"))) == [CALL]
    for bad in (choice("pong"), {"type": "allowed_tools"}):
        with pytest.raises(ValueError, match=r"^tool_choice"):
            tool_use(TOOLS, bad)


def test_a_name_that_a_notation_could_not_spell_is_refused():
    with pytest.raises(ValueError, match=r"^tools: .*'f\(x\)'"):
        prompt_of("lfm2", tools=[{"function": {"name": "f(x)"}}])
