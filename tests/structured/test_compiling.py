"""What a grammar admits, what is refused, and what is kept. No model runs here."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import jsonschema
import pytest
from tiny import VOCAB, tiny_tokenizer

from kvfork import SamplingParams
from kvfork import StructuredOutputsParams as Grammar
from kvfork.structured import compiler as module
from kvfork.structured.compiler import KEPT_GRAMMARS, GrammarCompiler
from kvfork.structured.schema import OLD_COMPILER
from kvfork.text.tokenizer import Tokenizer

TOKENIZER = Tokenizer(tiny_tokenizer(), VOCAB)
INTEGER = {"type": "integer"}


@pytest.fixture
def compiler():
    return GrammarCompiler(TOKENIZER)


def admits(compiler, grammar, text):
    tokens = TOKENIZER.encode(text, start=False)
    taken, matcher = compiler.compile(grammar).follow(tokens)
    return taken == len(tokens) and matcher.accepting


def nested(depth, inner):
    for _ in range(depth):
        inner = {"items": inner}
    return inner


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"x-guidance": {"lenient": True, "key_separator": "="}}, '{"a":1}', '{"a"=1}'),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "const": 1}, "1", "2"),
        ({"prefixItems": [INTEGER], "additionalItems": True}, "[1]", '["a"]'),
        ({"type": "integer", "maximum": 2**63 - 1}, "5", str(2**63)),
        ({"type": "string", "pattern": r"^\W$"}, '"-"', '"é"'),
        ({"type": "string", "maxLength": 2.0}, '"é日"', '"abc"'),
        ({"required": ["a"], "minProperties": 2}, '{"a":1,"b":2}', '{"a":1,"a":2}'),
        ({"items": {"$ref": "#"}, "type": "array", "uniqueItems": False}, "[[],[[]]]", "[[1]]"),
    ],
)
def test_no_schema_is_loosened(compiler, schema, good, bad):
    judge = jsonschema.Draft202012Validator(schema)
    assert judge.is_valid(json.loads(good))
    assert admits(compiler, Grammar(json=schema), good)
    assert not admits(compiler, Grammar(json=schema), bad)


def test_a_name_cannot_be_spelt_otherwise_to_escape_its_schema(compiler):
    grammar = Grammar(json={"properties": {"a\n": INTEGER}})
    assert admits(compiler, grammar, r'{"a\n":1}')
    assert not admits(compiler, grammar, r'{"a\u000a":"b"}')


def test_old_drafts_keywords_hold_across_an_applicator(compiler):
    pair = Grammar(json={"items": [INTEGER], "allOf": [{}], "additionalItems": False})
    above = Grammar(json={"minimum": 1, "allOf": [INTEGER], "exclusiveMinimum": True})
    assert [admits(compiler, pair, text) for text in ("[1]", "[1,2]")] == [True, False]
    assert [admits(compiler, above, text) for text in ("2", "1")] == [True, False]


@pytest.mark.parametrize("pattern", [r"\d", r"\D", r"\w", r"\W", r"[^\s]", r"\S", r"[^\W\d]"])
def test_a_class_matches_nothing_that_python_would_not(compiler, pattern):
    grammar = Grammar(regex=pattern)
    for character in "a1 -_\n":
        assert admits(compiler, grammar, character) == bool(re.match(pattern, character))
    for character in "é²٣\u0301\x1c\xa0日‿":
        assert re.match(pattern, character) or not admits(compiler, grammar, character)


@pytest.mark.parametrize(
    "grammar",
    [Grammar(json_object=True), Grammar(grammar='start: %json {"type": "object"} // %json')],
)
def test_whitespace_is_bounded(compiler, grammar):
    indent = None if OLD_COMPILER else 4
    assert admits(compiler, grammar, json.dumps({"a": [1, {"b": None}]}, indent=indent))
    for text in ('{"a":[1,  2]}', "{\n\n}", "{  }", "{\n" + " " * 21 + "}", " {}", "{} "):
        assert not admits(compiler, grammar, text)


def test_grammars(compiler):
    framed = Grammar(regex="[0-9]", within=f"start: /[a-z]*/ {compiler.literal('<end>!')} @shape")
    assert [admits(compiler, framed, text) for text in ("so<end>!1", "so1")] == [True, False]
    assert admits(compiler, Grammar(grammar='root ::= "a" [0-9]+'), "a12")
    assert admits(compiler, Grammar(grammar='start: "%json {" /%json/'), "%json {%json")
    assert admits(compiler, Grammar(choice=['"\\\n\x7f😀', "a<end>"]), '"\\\n\x7f😀')


CHAIN = {f"d{i}": nested(90, {"$ref": f"#/$defs/d{i + 1}"}) for i in range(80)} | {"d80": {}}
REFUSED = [
    ({}, "got none"),
    ({"regex": "a", "json_object": True}, "regex and json_object"),
    ({"choice": []}, "empty"),
    ({"choice": "yes"}, "list of texts"),
    ({"json": "{"}, "not valid"),
    ({"json": {"const": float("nan")}}, "not valid"),
    ({"json": "[]"}, "an object"),
    ({"json": 5}, "Pydantic"),
    ({"json": {"type": "text"}}, "Invalid type"),
    ({"json": {"description": "a" * 200_000}}, "limit is 200,000"),
    ({"json": nested(100, {})}, "limit of 100"),
    ({"json": "[" * 100_000}, "limit of 100"),
    ({"json": {"$defs": CHAIN, "$ref": "#/$defs/d0"}}, "limit of 1000"),
    ({"json": {"properties": dict.fromkeys(map(str, range(1001)), True)}}, "limit of 1000"),
    ({"json": {"$ref": "other.json"}}, "nothing is ever fetched"),
    ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
    ({"json": {"type": "array", "items": {"$ref": "#"}, "minItems": 1}}, "cannot be satisfied"),
    ({"json": {"type": "array", "not": {"uniqueItems": True}}}, "uniqueItems"),
    ({"json": {"x": {"minProperties": 2}, "$ref": "#/x"}}, "minProperties"),
    ({"json": {"dependencies": {"a": 1}}}, "dependencies"),
    ({"json": {"oneOf": [INTEGER, INTEGER], "x-guidance": {"lenient": True}}}, "oneOf"),
    ({"json": {"patternProperties": dict.fromkeys("abcdefg", True)}}, "patternProperties"),
    ({"json": {"enum": [[2**53 + 1]]}}, "enum"),
    ({"json": {"multipleOf": 0.1}}, "multipleOf"),
    ({"json": {"properties": {"a": {"pattern": r"(a)\1"}}}}, '"pattern" cannot'),
    ({"json": {"items": {"$dynamicRef": "#a"}}}, "dynamicRef"),
    ({"regex": "(a"}, "unclosed group"),
    ({"regex": "(?=a)a"}, "look-around"),
    ({"regex": "a[b&&c]"}, "cannot be satisfied"),
    ({"regex": ""}, "only the empty text"),
    ({"regex": "a?" * 5001}, "limit is 10,000"),
    ({"regex": "a{5000}"}, "limit of 4,096"),
    ({"grammar": "start: missing"}, "missing"),
    ({"grammar": "root ::= ("}, "GBNF"),
    ({"grammar": 'start: %json {"not": {}}'}, '"not"'),
    ({"grammar": "".join(f'r{i}: "a" r{i + 1}\n' for i in range(9000))}, "limit of 1000"),
]


@pytest.mark.parametrize(("given", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_a_bad_grammar_is_refused_with_its_cause(compiler, given, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        compiler.compile(Grammar(**given))


def test_a_grammar_is_plain_data_of_its_own():
    schema = {"enum": [1]}
    grammar = Grammar(json=schema)
    schema["enum"].append(2)
    saved = json.loads(json.dumps(asdict(SamplingParams(structured_outputs=grammar))))
    assert Grammar(**saved["structured_outputs"]) == grammar == Grammar(json='{"enum": [1]}')


def test_the_latest_grammars_are_kept_until_they_are_worn(compiler):
    used, unused = compiler.compile(Grammar(regex="a")), compiler.compile(Grammar(regex="b"))
    for number in range(KEPT_GRAMMARS):
        compiler.compile(Grammar(regex=str(number)))
        assert compiler.compile(Grammar(regex="a")) is used
    assert compiler.compile(Grammar(regex="b")) is not unused
    used.wear.failed = True
    assert compiler.compile(Grammar(regex="a")) is not used


def test_a_slow_grammar_is_compiled_once_and_holds_up_no_other(compiler, monkeypatch):
    entered, leave, compiled, real = threading.Event(), threading.Event(), [], module.lark_of

    def slow(params, vocabulary):
        compiled.append(params.regex)
        if params.regex == "slow":
            entered.set()
            assert leave.wait(30)
        return real(params, vocabulary)

    monkeypatch.setattr(module, "lark_of", slow)
    with ThreadPoolExecutor(3) as pool:
        waiting = [pool.submit(compiler.compile, Grammar(regex="slow")) for _ in range(3)]
        assert entered.wait(30)
        compiler.compile(Grammar(regex="quick"))
        leave.set()
    assert len({id(one.result()) for one in waiting}) == 1
    assert compiled == ["slow", "quick"]
