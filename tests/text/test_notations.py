"""What is peculiar to a notation, and how a call streams."""

import json

import pytest
from formats import HI, NOTATIONS, TOOLS, VOCAB, functions, read_reply, streamed, tokenizer_of

from kvfork.outputs import Output
from kvfork.text.reader import Reader, chat_prompt
from kvfork.text.replies.choice import parser_of
from kvfork.text.replies.cursor import Cursor
from kvfork.text.replies.events import Arguments, CallBegun, CallEnded, Content
from kvfork.text.tokenizer import Tokenizer
from kvfork.text.tools import tool_use

CALL, PING = ("weather", {"city": "75001", "days": 2}), ("ping", {})
every_notation = pytest.mark.parametrize("name", NOTATIONS)


def prepared(name, text, *choice):
    tokenizer = Tokenizer(tokenizer_of(name), VOCAB)
    prompt = chat_prompt(tokenizer, HI, {"tools": TOOLS}, tool_use(TOOLS, *choice))
    return prompt, tokenizer.encode(text, start=False)


def read(name, text, reason="stop", *choice):
    message = read_reply(*prepared(name, text, *choice), reason)
    return message.get("reasoning_content", ""), message["content"], functions(message)


def thought(name):
    return NOTATIONS[name].thought and NOTATIONS[name].thought % "Hm."


@every_notation
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_long_string_streams_as_it_is_drawn(name, choice):
    text = thought(name) + NOTATIONS[name].call.replace("75001", "é-" * 20)
    reads = streamed(*prepared(name, text, choice))
    pieces = [event.text for some in reads for event in some if isinstance(event, Arguments)]
    assert "".join(pieces) == json.dumps(CALL[1] | {"city": "é-" * 20}, ensure_ascii=False)
    assert max(piece.count("é") for piece in pieces) == 1


@every_notation
def test_a_call_that_breaks_is_taken_back_only_if_it_was_shown(name):
    call = NOTATIONS[name].call
    prompt, tokens = prepared(name, thought(name) + call[: call.index("days")])
    events = [event for some in streamed(prompt, tokens, "length") for event in some]
    assert events[-2] == CallEnded(None)
    assert "75001" in events[-1].text
    text = prompt.tokenizer.decode(tokens)
    rest = {"index": 0, "token_logprobs": [], "top_logprobs": [], "finish_reason": "length"}
    whole = Output(text=text, token_ids=tokens, **rest)
    assert [e for e in Reader(prompt).read(whole) if isinstance(e, CallBegun | Content)] == [
        events[-1]
    ]


def test_later_calls_give_no_events_unless_they_may_be_parallel():
    reads = streamed(*prepared("qwen3", NOTATIONS["qwen3"].call * 2, "auto", False))
    assert not any(reads[len(reads) // 2 :])


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("ministral3", "[THINK]5 less 1[/THINK]4", ("5 less 1", "4", [])),
        ("ministral3", "So[TOOL_CALLS]ping[ARGS]{}[TOOL_CALLS]ping{}", ("", "So", [PING] * 2)),
        ("ministral3", '[TOOL_CALLS] [{"arguments": "{}", "name": "ping"}]', ("", "", [PING])),
        ("mistral-nemo", '[TOOL_CALLS][{"name": "ping", "id": "a"}, {"name": "pong"}]',
         ("", ', {"name": "pong"}]', [PING])),
        ("lfm2", "<|tool_call_start|>[ping(), weather(city='75001', days=+2,)]<|tool_call_end|>So",
         ("", "So", [PING, CALL])),
        ("lfm2", '<|tool_call_start|>[{"name": "ping"}]<|tool_call_end|>', ("", "", [PING])),
        ("olmo3", "<function_calls>ping()\nping()\n</function_calls>", ("", "", [PING] * 2)),
        ("glm4.7", "</think><tool_call>ping</tool_call>", ("", "", [PING])),
        ("granite3.3", '<tool_call>[{"name": "ping", "arguments": {}}]', ("", "", [PING])),
        ("phi4-mini", 'functools[{"name": "ping"}, {"name": "ping"}]', ("", "", [PING] * 2)),
        ("deepseek", "</think>" + NOTATIONS["qwen3"].call, ("", "", [CALL])),
        ("qwen3.5", "</think>So\n<function=ping>\n</function>\n</tool_call>", ("", "So", [PING])),
        ("qwen3.5", "</think>" + "<function=ping></function>\n" * 2, ("", "", [PING] * 2)),
        ("qwen3.5", "</think>Use <function=pong>.", ("", "Use <function=pong>.", [])),
        ("llama3", "; ".join([NOTATIONS["llama3"].call] * 2) + ";", ("", "", [CALL] * 2)),
        ("llama3", NOTATIONS["llama3"].call + "; so", ("", NOTATIONS["llama3"].call + "; so", [])),
        ("llama-pythonic", "[ping] is a link", ("", "[ping] is a link", [])),
        ("gemma4", "<|channel>thought\nHm<channel|><|channel>thought\n<channel|>4",
         ("Hm", "4", [])),
        ("gemma4", "<|channel>thought<channel|>4<channel|>", ("", "4", [])),
    ],
)  # fmt: skip
def test_ways_to_write_a_reply(name, text, expected):
    assert read(name, text) == expected


@pytest.mark.parametrize(
    ("written", "value"),
    [
        (r"""'it\'s "\x41\101\u00e9\U0001f31e\ud83c\udf1e"\n'""", 'it\'s "AAé🌞🌞"\n'),
        (r"'it's C:\users\d \ud800'", r"it's C:\users\d \ud800"),
        ('"""a "b"\nc"""', 'a "b"\nc'),
        ("""[True, null, (1, .5,), {'k': -1e2, 3: ""}]""",
         [True, None, [1, 0.5], {"k": -100, "3": ""}]),
        ("1 + 1", None), ("open('f')", None), ("nan", None), ("1e999", None), ("{1}", None),
    ],
)  # fmt: skip
def test_a_python_value_is_a_literal(written, value):
    calls = read("olmo3", f"<function_calls>ping(a={written})</function_calls>")[2]
    assert calls == [("ping", {"a": value})] * (value is not None)


def test_json_streams_in_one_spelling():
    arguments = r'{ "a" :[1E2,-0, "\u00e9\ud83c\udf1e\/\n"],"b":{},"a":[] }'
    text = f'<tool_call>{{"name":"ping","arguments":{arguments}}}</tool_call>'
    assert read("qwen3", text)[2] == [("ping", {"a": [], "b": {}})]
    unique = text.replace('"a":', '"c":')
    assert read("qwen3", unique)[2][0][1]["a"] == [100, 0, "é🌞/\n"]


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gemma4", "glm4.7", "ministral3"])
def test_a_call_within_the_reasoning_counts_only_if_it_ends_the_reply(name):
    call, (opening, closing) = NOTATIONS[name].call, NOTATIONS[name].thought.split("%s")
    assert read(name, f"{opening}Hm.\n{call}\n{call}\n") == ("Hm.", "", [CALL] * 2)
    assert read(name, f"{opening}Hm.{call}{closing}") == ("Hm.", "", [CALL])
    assert read(name, f"{opening}Hm.{call}", "length") == (f"Hm.{call}", "", [])
    assert read(name, f"{opening}{call} Or not.") == (f"{call} Or not.", "", [])
    assert read(name, f"{opening}{call}{closing}No.") == (call, "No.", [])
    assert read(name, f"{opening}{call}{closing}{call}") == (call, "", [CALL])


@every_notation
@pytest.mark.parametrize("size", [7, None], ids=["streamed", "whole"])
def test_work_is_linear_in_the_length_of_a_reply(name, size, monkeypatch):
    prompt, _ = prepared(name, "")
    opening = NOTATIONS[name].call.partition("75001")[0]
    taken, take, add = [], Cursor.take, Cursor.add
    monkeypatch.setattr(Cursor, "take", lambda *a: taken.append(len(t := take(*a))) or t)
    monkeypatch.setattr(Cursor, "add", lambda c, *a, **k: taken.append(c.unread) or add(c, *a, **k))
    for text in (opening * 60, thought(name) + opening * 60, opening + " " * 1000):
        parser, step = parser_of(prompt.form, prompt.use, prompt.stage, "".format), size or 10**6
        for at in range(0, len(text), step):
            parser.push(text[at : at + step])
        parser.push("", ended=True)
        assert sum(taken) < 14 * len(text)
        taken.clear()
