"""An array with "uniqueItems" repeats no item, takes any order, and meets no dead end."""

import json
import random

import pytest
from jsonschema import Draft202012Validator as Judge
from schema_walks import WORDS, after, compiled, drawable, drawn

from kvfork.structured.masks import has


def set_of(items):
    return {"type": "array", "items": items, "uniqueItems": True}


INTEGERS = set_of({"type": "integer"})


@pytest.mark.parametrize(
    "items",
    [
        {},
        {"type": "integer", "minimum": -1, "maximum": 11},
        {"type": "number", "minimum": 0, "maximum": 1},
        {"type": ["boolean", "null"]},
        {"type": "string", "pattern": "^[ab]{0,2}$"},
        {"enum": ["a", "ab", "abé", 1, [1]]},
        {"type": "object", "propertyNames": {"const": "a"}, "additionalProperties": {"const": 1}},
        set_of({"enum": [1, 11]}),
    ],
)
def test_no_walk_repeats_an_item_or_gets_stuck(items):
    schema = {"type": "object", "properties": {"a": set_of(items) | {"minItems": 2}}}
    schema |= {"required": ["a"], "additionalProperties": False}
    texts = drawn(compiled(schema), random.Random(0), 20)
    assert len(texts) > 3
    assert [text for text in texts if not Judge(schema).is_valid(json.loads(text))] == []


def test_items_are_compared_by_their_values():
    start = compiled(set_of({}))
    assert drawable(start, [11, 1, True, "1", [1, 1], 1.5, "a,]", 'a"', "a", {"a": 1}])
    for text in ("[1,1.0]", "[0,-0]", "[10,1e1]", "[[1, 2],[1,2]]", r'["\n","\u000a"]'):
        assert not after(start, text)
    assert not drawable(start, [{"a": 1, "b": 2}, {"b": 2, "a": 1}])


def test_a_token_that_holds_a_whole_repetition_is_masked_and_refused():
    token, start = WORDS.index("[1,1]"), compiled(INTEGERS)
    assert not has(start.mask, token)
    assert start.follow([token])[0] == 0
    assert has(compiled(INTEGERS | {"uniqueItems": False}).mask, token)


def test_other_arrays_and_free_text_may_repeat():
    schema = {"properties": {"set": INTEGERS, "list": {"type": "array"}}}
    start = compiled(schema, within='start: /[^=]*/ "=" @shape')
    assert after(start, '{"set":[1,1]}={"set":[1],"list":[1,1],"more":[1,1]}').accepting
    assert not after(start, '={"set":[1,1]}')
