"""Schemas that llguidance refuses: their usual values can be drawn, and no invalid one."""

import ipaddress
import itertools
import json
import random
import re
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import pydantic
import pytest
from jsonschema import Draft202012Validator as Judge
from schema_walks import after, appendable, compiled, drawable, drawn

from kvfork.structured import grammar
from kvfork.structured.rewriting import budget

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
UNREAD = STRING | {"pattern": r"(a)\1"}


def tagged(tag, **more):
    return {"type": "object", "properties": {"k": {"const": tag}, **more}}


CASES = [
    ({"anyOf": [UNREAD, INTEGER]}, [1], ["ab"]),
    ({"anyOf": [tagged("a", v=UNREAD), tagged("b")]}, [{"k": "b"}], [{"k": "a", "v": "ab"}]),
    ({"anyOf": [{"not": {}}, STRING]}, ["a"], [1]),
    ({"oneOf": [INTEGER, {"minimum": 2}]}, [1, "a"], [2]),
    ({"oneOf": [tagged("a"), tagged("b")]}, [{"k": "a"}, {"k": "b"}], [{}]),
    ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"b": 1}], [{"a": 1, "b": 1}, 1]),
    ({"not": {"enum": ["a", 1, [1]]}}, ["ab", "", 0.5, 2, [2], [1, 1]], ["a", 1, [1]]),
    ({"not": {"pattern": r"\d"}}, ["é"], ["a1", "٣"]),
    ({"not": {"anyOf": [UNREAD, INTEGER]}}, [None], ["aa", 1]),
    (
        {"if": tagged("a"), "then": {"required": ["x"]}, "else": {"required": ["y"]}},
        [{"k": "a", "x": 1}, {"k": "b", "y": 1}],
        [{"k": "a", "y": 1}, {"k": "b", "x": 1}],
    ),
    ({"dependentRequired": {"a": ["b"]}}, [{"b": 1}, {"a": 1, "b": 1}], [{"a": 1}]),
    ({"dependencies": {"a": {"maxProperties": 1}}}, [{"a": 1}, {"b": 1}], [{"a": 1, "b": 1}]),
    ({"propertyNames": {"enum": ["a", "b"]}}, [{}, {"a": 1, "b": 2}], [{"c": 1}]),
    ({"propertyNames": {"maxLength": 2, "pattern": "^a"}}, [{"ab": 1}], [{"abc": 1}, {"b": 1}]),
    (
        {"patternProperties": {"a": INTEGER, "b": {"minimum": 2}}, "additionalProperties": STRING},
        [{"ab": 2, "a": 1, "b": [], "c": ""}],
        [{"ab": 1}, {"ab": ""}, {"c": 1}],
    ),
    ({"properties": {"a": {}, "b": {}}, "minProperties": 2}, [{"b": 1, "c": 1}], [{"a": 1}]),
    ({"contains": INTEGER, "maxContains": 1}, [[1], ["a", 1, "b"]], [[], [1, 2]]),
    (
        {"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": INTEGER},
        [{"a": "", "b": 1}],
        [{"b": ""}],
    ),
    ({"allOf": [{"prefixItems": [{}]}], "unevaluatedItems": False}, [[1]], [[1, 2]]),
    ({"enum": [[1], []], "unevaluatedItems": False}, [[]], [[1]]),
    ({"$defs": {"a": {"$anchor": "a"} | STRING}, "not": {"$ref": "#a"}}, [1], ["a"]),
    ({"exclusiveMinimum": 0, "maximum": 0.5}, [0.5, 0.001], [0]),
    ({"allOf": [{"minimum": -1.5}, {"exclusiveMaximum": -1}]}, [-1.01], [-1]),
    *(
        (STRING | {"pattern": pattern}, good, bad)
        for pattern, good, bad in [
            (r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d).{8,}$", ["1234abcD"], ["1234abcd", "1aB"]),
            (r"^(?!-)(?!.*--)[a-z-]{1,63}(?<!-)$", ["a-b"], ["-a", "a--b", "a-"]),
            (r"^(?!\s*$).+", [" 日本"], [" ", "\xa0"]),
            (r"^(?!^[-.]*$)-?(?:\d{0,2}$|(?=[\d.]{1,4}$)\d*\.\d*$)", ["-1.25"], ["-", "12.34"]),
            (r"^((?!ab).)*\bc$", ["ba c"], ["ab c", "ac"]),
        ]
    ),
]


@pytest.mark.parametrize(("schema", "good", "bad"), CASES)
def test_what_fits_can_be_drawn_and_nothing_else(schema, good, bad):
    start = compiled(schema)
    assert [value for value in good + bad if drawable(start, value)] == good


@pytest.mark.parametrize(
    "schema",
    [
        {"not": {"required": ["a/"]}},
        {"properties": {"a/": STRING}},
        {"patternProperties": {"^a/": STRING}},
    ],
)
def test_a_key_cannot_escape_its_schema_by_its_spelling(schema):
    start = compiled(schema)
    for key, fits in {"b": True, r"b\n": True, r"\u0061/": False, r"a\/": False}.items():
        assert bool(after(start, text := f'{{"{key}":1}}')) == fits
        assert appendable(start, text) == fits


@pytest.mark.parametrize(
    ("pattern", "key"), [("^a$", "a\n"), (r"^\d", "٣"), (r"^\S+$", "é"), (r"^\w", "é")]
)
def test_a_key_that_only_some_engines_match_has_a_value_that_fits_either_way(pattern, key):
    for rest in True, INTEGER:
        schema = {"patternProperties": {pattern: STRING}, "additionalProperties": rest}
        assert not drawable(compiled(schema), {key: 1})


class Tip(pydantic.BaseModel, extra="forbid"):
    kind: Literal["tip"] = "tip"


class Fork(pydantic.BaseModel, extra="forbid"):
    kind: Literal["fork"] = "fork"
    left: "Tree"


Tree = Annotated[Tip | Fork, pydantic.Field(discriminator="kind")]
TYPES = [
    (Path, "a/b c"),
    (bytes, "é"),
    (pydantic.SecretStr, "a"),
    (pydantic.Base64Bytes, "YQ=="),
    (pydantic.UUID4, str(UUID(int=7, version=4))),
    (pydantic.IPvAnyNetwork, "172.16.0.0/12"),
    (ipaddress.IPv6Interface, "::1/64"),
    (pydantic.NameEmail, "Ada L <a@example.com>"),
    (Fraction, "-1/3"),
    (re.Pattern, r"^(a|[0-9]+)\.b{2}$"),
    (dict[UUID, bool], {str(UUID(int=7)): True}),
    (dict[Literal["a", "b"], int], {"b": 1}),
    (Tree, {"kind": "fork", "left": {"kind": "tip"}}),
]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("kind", "usual"), TYPES)
def test_pydantic_accepts_what_is_drawn_for_its_types(kind, usual):
    adapter = pydantic.TypeAdapter(kind)
    start = compiled(adapter.json_schema())
    assert drawable(start, usual)
    assert list(map(adapter.validate_json, drawn(start, random.Random(0), 15)))


VALUES = [None, True, 0, 1, 2, -1, 1.5, "", "a", "ab", [], [1], [0, "a"], {}, {"a": 1}, {"b": None}]
PATTERNS = ["^a", "b$", "^[ab]*$", "^(?=.*a)(?!.*b)", r"\d", "^.$", "a(?!b)"]
COUNTS = [
    end + what
    for end in ("min", "max")
    for what in ("imum", "Length", "Items", "Properties", "Contains")
]
SINGLE = "not not if items contains additionalProperties propertyNames".split()  # noqa: SIM905


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1) if rng.random() < 0.9 else rng.random() < 0.7

    leaves = [
        lambda: {"type": rng.choice(["integer", "number", "string", "array", "object"])},
        lambda: {"enum": rng.sample(VALUES, 6)},
        lambda: {"pattern": rng.choice(PATTERNS)},
        lambda: {"required": rng.sample("abc", 1), "multipleOf": 2},
        lambda: {"dependentRequired": {"a": ["b"]}, "uniqueItems": True},
        lambda: {rng.choice([*COUNTS, "exclusiveMinimum"]): rng.randrange(4)},
    ]
    branches = [
        lambda: {rng.choice(SINGLE): inner(), rng.choice(["then", "else"]): inner()},
        lambda: {rng.choice(["allOf", "anyOf", "oneOf", "prefixItems"]): [inner(), inner()]},
        lambda: {rng.choice(["unevaluatedItems", "unevaluatedProperties"]): inner()},
        lambda: {"properties": {"a": inner(), "b": rng.choice([inner(), {"$ref": "#"}])}},
        lambda: {"patternProperties": {rng.choice(PATTERNS): inner()}},
    ]
    parts = [rng.choice(branches + branches[:2] + leaves if depth else leaves)() for _ in range(3)]
    return parts[0] | parts[1] | parts[2]


def test_nothing_invalid_is_drawn_from_random_schemas():
    judged = 0
    for seed in range(100):
        schema = random_schema(rng := random.Random(seed), 2)
        try:
            start = compiled(schema)
        except ValueError:
            continue
        values = [value for value in VALUES if drawable(start, value)]
        values += map(json.loads, drawn(start, rng, 4))
        assert list(itertools.filterfalse(Judge(schema).is_valid, values)) == [], schema
        judged += len(values)
    assert judged > 700


def test_what_llguidance_takes_is_not_rewritten(monkeypatch):
    monkeypatch.delattr(grammar, "rewritten")
    compiled({"oneOf": [INTEGER, {"type": "array", "items": {"$ref": "#"}}], "format": "path"})


def doubling(depth):
    levels = {str(n): {"oneOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(depth)}
    return {"$ref": "#/$defs/0", "$defs": levels | {str(depth): {"not": STRING}}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (doubling(40), "limit of 20,000 steps"),
        ({"dependentRequired": {f"a{n}": [f"b{n}"] for n in range(40)}}, '"dependentRequired"'),
        ({"not": {"$ref": "#"}}, "without end"),
        (STRING | {"pattern": "^(?!.*a.{20}$)"}, '"pattern"'),
        (STRING | {"pattern": "a(?=b)((){9999}){9999}"}, '"pattern"'),
        (INTEGER | {"not": {"multipleOf": 2}}, '"multipleOf"'),
        (STRING | {"not": {"format": "date"}}, '"format"'),
    ],
)
def test_a_schema_past_a_limit_is_refused_by_its_keyword(schema, cause, monkeypatch):
    monkeypatch.setattr(budget, "MAX_STEPS", 20_000)
    with pytest.raises(ValueError, match=cause):
        compiled(schema)
