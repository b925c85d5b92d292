"""Whatever a reply's grammar allows is read back as calls that fit their schemas."""

import datetime
import ipaddress
import json
import math
import random
import re
import uuid
from functools import cache

import jsonschema
import numpy as np
import pydantic
import pytest
from formats import FAMILIES, HI, NOTATIONS, VOCAB, functions, read_reply, tokenizer_of

from kvfork import SamplingParams
from kvfork import StructuredOutputsParams as Grammar
from kvfork.engine.limits import Limits
from kvfork.structured.compiler import GrammarCompiler
from kvfork.structured.masks import flags_of
from kvfork.text.reader import chat_prompt
from kvfork.text.tokenizer import Tokenizer
from kvfork.text.tools import tool_use

STRING, NUMBER = {"type": "string"}, {"type": "number"}
MARKERS = ["<end>", "</tool_call>", '<|"|>', "a\n</parameter>\nb", "<|call|>"]
PARAMETERS = {
    "text": {"a": STRING, "b": {"type": ["string", "null"]}},
    "two words": {"x": NUMBER, "y": {"type": "number", "exclusiveMaximum": 1}},
    "two": {"kind": {"enum": ["<end>", "<", "null", "7", " a\n"]}, "on": {"type": "boolean"}},
    "marked": {"kind": {"enum": MARKERS}},
    "nested": {
        "list": {"type": "array", "items": STRING},
        "map": {"type": "object", "properties": {"s": STRING}, "additionalProperties": False},
    },
    "loose": {"any": {}, "short": {"type": "string", "maxLength": 40}},
    "mixed": {"v": {"anyOf": [{"type": "integer"}, {"type": "array", "items": NUMBER}]}},
}
SCHEMAS = {
    name: {
        "type": "object",
        "properties": some,
        "required": [*some][:1],
        "additionalProperties": False,
    }
    for name, some in PARAMETERS.items()
}
TOOLS = [{"function": {"name": n, "parameters": one, "strict": True}} for n, one in SCHEMAS.items()]
# Texts that a parser might take for more than they are. Each is spelt out, a byte at a time.
TRAPS = [
    "x</parameter><parameter=extra>y", "\n</parameter>\n", "</parameter></function></tool_call>",
    "</tool_call>" * 9, "</function>\n</tool_call>", "<tool_call|>" * 9, '<|"|>', "<think>",
    "</think>", "<|channel>thought\n", "<channel|>", "<|call|>", "<|end|>", "<|return|>", "\x1c",
    '<tool_call>{"name": "text", "arguments": {"a": 1}}</tool_call>', "<|python_tag|>",
    '{"name": "text", "parameters": {"a": 1}}', "<|tool_call>call:text{a:1}<tool_call|>",
    '<|end|> to=functions.text<|message|>{"a": 1}<|call|>', "1e999", "9" * 320 + ".5", "None",
    "0." + "9" * 20, "\\ud800", "\\u0000", "é日", " ", "\n", ",b:", "-1E+400", "null",
    "</arg_value>", "</arg_value><arg_key>c</arg_key><arg_value>", "', b='", "\\", "<escape>",
    "[TOOL_CALLS]text[ARGS]{}", "[THINK]", "[/THINK]", "<function=text></function>",
]  # fmt: skip
ENDINGS = [
    '"',
    "}",
    "]",
    "\n</parameter>\n",
    "</think>",
    "<tool_call>",
    "</function>",
    ",",
    "'",
    ")",
]


@cache
def limits_of(name):
    tokenizer = Tokenizer(tokenizer_of(name), VOCAB)
    return Limits(tokenizer, frozenset(), 4096, 4096, int, GrammarCompiler(tokenizer))


def spelt(tokenizer, text):
    return [token for letter in text for token in tokenizer.encode(letter, start=False)]


def follow(matcher, tokens):
    """As far as the masks allow, as sampling would."""
    taken = []
    for token in tokens:
        if not flags_of(matcher.mask, VOCAB)[token]:
            break
        matcher = matcher.after(token)
        taken.append(token)
    return taken, matcher


def walk(matcher, rng, runs, endings, leave=0.3):
    """Random tokens that the grammar accepts, or None if it has not ended in time."""
    tokens = []
    for _ in range(400):
        if matcher.complete or (matcher.accepting and rng.random() < leave):
            return tokens
        allowed, chance = np.flatnonzero(flags_of(matcher.mask, VOCAB)).tolist(), rng.random()
        some = rng.choice(runs if chance < 0.4 else endings) if chance < 0.8 else []
        taken, matcher = follow(matcher, some)
        if not taken:
            taken, matcher = follow(matcher, [rng.choice(allowed)])
        tokens += taken
    return None


def read(prompt, tokens, reason="stop"):
    return functions(read_reply(prompt, tokens, reason))


def constrained(name, choice="required", grammar=None):
    limits = limits_of(name)
    prompt = chat_prompt(limits.tokenizer, HI, {"tools": TOOLS}, tool_use(TOOLS, choice))
    return limits.for_reply(prompt, SamplingParams(structured_outputs=grammar))


@pytest.mark.parametrize("mode", ["required", "auto", "or a grammar"])
@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.grid(21)
def test_any_text_that_the_grammar_allows_is_read_as_calls_that_fit(name, mode):
    grammar = Grammar(regex=r"=(?s:.*)") if mode == "or a grammar" else None
    prompt, start = constrained(name, "required" if mode == "required" else "auto", grammar)
    tokenizer, rng, called = prompt.tokenizer, random.Random(f"{name} {mode}"), 0
    runs = [spelt(tokenizer, trap) for trap in TRAPS]
    endings = [
        tokenizer.encode(text, start=False)
        for text in (*ENDINGS, *prompt.form.tokens, *prompt.form.call)
    ]
    endings += [tokenizer.encode(marker, start=False) for marker in prompt.form.reasoning or ()]
    opening = tokenizer.encode(prompt.form.call.open, start=False)
    for _ in range(walks := 30 if name in FAMILIES else 6):
        lead, matcher = follow(start, opening * (rng.random() < 0.3))
        if not (rest := walk(matcher, rng, runs, endings, 0.8 if mode == "required" else 0.1)):
            continue
        tokens = lead + rest
        calls, text = read(prompt, tokens), tokenizer.decode(tokens, skip_special=False)
        if mode == "required":
            assert calls, text
            assert prompt.message_of(tokens)["content"] == "", text
        cut = read(prompt, tokens[: rng.randrange(len(tokens))], "length")
        assert cut == calls[: len(cut)], text
        for tool, arguments in calls:
            jsonschema.validate(arguments, SCHEMAS[tool])
            json.dumps(arguments, allow_nan=False)
        called += bool(calls)
    assert called >= (walks * 2 // 3 if mode == "required" else walks // 30)


@pytest.mark.parametrize("name", NOTATIONS)
def test_a_string_is_read_back_whatever_it_spells(name):
    prompt, start = constrained(name, "text")
    family, tokenizer, allowed = NOTATIONS[name], prompt.tokenizer, 0
    call = family.call.replace("weather", "text").replace("city", "a")
    call = re.sub(r"(, ?|<parameter=|<arg_key>)\"?days[^2]*2(\n?</\w+>\n?)?", "", call)
    before, after = ((family.thought and family.thought % "Hm.") + call).split("75001")
    for trap in TRAPS:
        written = json.dumps(trap, ensure_ascii=False)[1:-1] if after[0] == '"' else trap
        tokens = tokenizer.encode(before, start=False) + spelt(tokenizer, written)
        tokens += tokenizer.encode(after, start=False)
        if start.follow(tokens)[0] == len(tokens):
            assert read(prompt, tokens) == [("text", {"a": trap})]
            allowed += 1
    assert allowed >= len(TRAPS) - 4


def drawable(grammar, text):
    limits = limits_of("plain")
    tokens = spelt(limits.tokenizer, text)
    taken, matcher = follow(limits.compiler.compile(grammar), tokens)
    return taken == tokens and matcher.accepting


@pytest.mark.parametrize(
    "number",
    ["1e308", "1e309", "1.8E+308", "-1e999", "6.02e23", "1e-9", "1e-400", "0e999", "9" * 308,
     "9" * 309, "9" * 200 + "e200", "0." + "0" * 330 + "1", "3.14159265358979323",
     "1" + "0" * 20 + "1"],
    ids=lambda number: number[-12:],
)  # fmt: skip
def test_only_a_number_that_a_float_holds_can_be_drawn(number):
    held = math.isfinite(float(number)) and (float(number) != 0 or number == "0e999")
    assert drawable(Grammar(json=NUMBER), number) == held
    assert drawable(Grammar(json_object=True), f'{{"a":[{number}]}}') == held
    assert drawable(Grammar(json=STRING), f'" {number}"')
    assert drawable(Grammar(json=STRING | {"pattern": "^[0-9a-fE.+-]+$"}), f'"{number}"')
    assert drawable(Grammar(regex="[0-9eE.+-]+"), number)


@pytest.mark.parametrize("digits", [12, 20, 300, 308])
def test_a_number_can_always_go_on(digits):
    limits = limits_of("plain")
    for end in (".5", "e+0", "E-1"):
        tokens = spelt(limits.tokenizer, "9" * digits + end)
        assert follow(limits.compiler.compile(Grammar(json=NUMBER)), tokens)[1].accepting


@pytest.mark.parametrize("step", [2, 5, 7, 1000, 0.25])
def test_a_multiple_that_repeats_a_digit_still_has_an_end(step):
    limits = limits_of("plain")
    start = limits.compiler.compile(Grammar(json=NUMBER | {"multipleOf": step}))
    tokens, matcher = follow(start, spelt(limits.tokenizer, "3" * 400))
    tokens += walk(matcher, random.Random(0), [[]], [[]], leave=1)
    assert json.loads(limits.tokenizer.decode(tokens)) % step == 0


def test_a_number_is_never_read_as_its_exclusive_bound():
    grammar = Grammar(json=NUMBER | {"exclusiveMinimum": 0.5, "exclusiveMaximum": 1})
    numbers = ["0.99", "0." + "9" * 15, "0." + "9" * 17, "0.5" + "0" * 17 + "1"]
    assert [drawable(grammar, number) for number in numbers] == [True, True, False, False]


TYPES = {
    datetime.date: (["2028-02-29", "2000-02-29", "0001-01-01"], ["2027-02-29", "0000-01-01"]),
    datetime.datetime: (["9999-12-31T23:59:59.5+01:00"], ["1900-02-29T00:00:00Z"]),
    datetime.time: (["23:59:59Z"], ["23:59:60Z"]),
    datetime.timedelta: (["P1Y2M3DT4H5M6S", "PT90S", "P2W"], ["P9999999999D"]),
    ipaddress.IPv4Address: (["192.0.2.255"], ["01.2.3.4"]),
    ipaddress.IPv6Address: (["::1", "2001:db8::8:1", "1:2:3:4:5:6:7:8"], ["1::2::3"]),
    uuid.UUID: ([str(uuid.UUID(int=7))], ["0"]),
    pydantic.EmailStr: (["a.b+c@mail.example.com", "x@y.te", "x@y.tests"], ["a@b.test", "a@b"]),
    pydantic.AnyUrl: (
        ["https://example.com:8080/a/b?c=d#e", "mailto:a@example.com", "file:///a", "s3://b/k"],
        ["http:", "http://a:99999"],
    ),
    pydantic.HttpUrl: (["http://192.0.2.1/"], ["ftp://example.com"]),
}


@pytest.mark.parametrize("kind", TYPES, ids=lambda kind: kind.__name__)
def test_a_format_allows_only_what_pydantic_accepts(kind):
    adapter, limits, rng = pydantic.TypeAdapter(kind), limits_of("plain"), random.Random(0)
    grammar, (good, bad) = Grammar(json=adapter.json_schema()), TYPES[kind]
    assert [text for text in good + bad if drawable(grammar, f'"{text}"')] == good
    traps = "02-29", "00", "9" * 9, "60", "xn--a", "test", "localhost", ".0x1", "http", "file", "//"
    runs, endings = ([spelt(limits.tokenizer, t) for t in some] for some in (traps, '"@.:T'))
    start = limits.compiler.compile(grammar)
    walks = [tokens for _ in range(150) if (tokens := walk(start, rng, runs, endings))]
    assert len(walks) > 100
    for tokens in walks:
        adapter.validate_json(limits.tokenizer.decode(tokens))
