"""A JSON schema made safe for llguidance: what it would loosen is tightened, or refused."""

import re
from typing import Any
from urllib.parse import unquote

from kvfork.sampling.patterns import narrowed

MAX_REFERENCES = 256  # Distinct targets of `$ref`, which the compiler follows by recursion.
_WHITESPACE = r" |\n( {0,20}|\t{1,5})"  # Between JSON's tokens: a space, or a new, indented line.
_EXACT = 2**53 - 1  # The compiler holds numbers as float64.

UNSUPPORTED = frozenset({
    "$dynamicRef", "$recursiveRef", "contains", "dependencies", "dependentRequired",
    "dependentSchemas", "disallow", "divisibleBy", "else", "extends", "if", "maxContains",
    "minContains", "not", "propertyNames", "then", "unevaluatedItems", "unevaluatedProperties",
    "uniqueItems",
})  # fmt: skip
# An old `$schema` would have newer keywords ignored, and `x-guidance` can turn any check off.
_DROPPED = ("$schema", "x-guidance", "contentSchema", "deprecated")
_APPLICATORS = ("$ref", "allOf", "anyOf", "const", "enum", "oneOf")
_ONE = ("additionalProperties", "items")
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_MAPS = ("$defs", "definitions", "patternProperties", "properties")
_COUNTS = ("maxItems", "maxLength", "maxProperties", "minItems", "minLength", "minProperties")
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}

Schema = dict[str, Any]


def tighten(schema: Any) -> Schema:
    """It changes `schema`, which must be fresh from a parser."""
    if isinstance(schema, bool):
        schema = {"allOf": [schema]}
    if not isinstance(schema, dict):
        raise ValueError(f"a JSON schema is an object, not {type(schema).__name__}")
    todo, seen = [(schema, schema)], set[int]()
    references: set[tuple[int, str]] = set()
    escapes = 'nrbtf\\"u'
    while todo:
        node, root = todo.pop()
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen.add(id(node))
        root = node if "$id" in node else root
        _tighten_one(node)
        children = _children(node)
        if isinstance(reference := node.get("$ref"), str):
            references.add((id(root), reference))
            children.append(_target(root, reference))
        todo += [(child, root) for child in children]
        # Spelt with \u, such a name would pass for another property, and so escape its schema.
        if any(re.search(r"[\x00-\x1f\x7f]", name) for name in _names(node)):
            escapes = escapes.removesuffix("u")
    if len(references) > MAX_REFERENCES:
        raise ValueError(f'"$ref" has {len(references)} targets, and the limit is {MAX_REFERENCES}')
    options = {"whitespace_pattern": _WHITESPACE, "json_allowed_escapes": escapes}
    return {**schema, "x-guidance": options}


def _tighten_one(node: Schema) -> None:
    for keyword in _DROPPED:
        node.pop(keyword, None)
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    if node.get("propertyNames") in (True, {}, {"type": "string"}):
        del node["propertyNames"]
    if refused := sorted(UNSUPPORTED.intersection(node)):
        raise ValueError(f"the schema's {', '.join(map(_quoted, refused))} cannot be enforced")
    rest = node.pop("additionalItems", True)
    if isinstance(node.get("items"), list):  # A tuple, as drafts before 2020 spell it.
        if "prefixItems" in node:
            raise ValueError('beside "prefixItems", "items" must be one schema')
        node["prefixItems"], node["items"] = node["items"], rest
    if isinstance(node.get("pattern"), str):
        node["pattern"] = narrowed(node["pattern"])
    _tighten_numbers(node)
    required, least = node.get("required"), node.get("minProperties")
    named = len(set(map(str, required))) if isinstance(required, list) else 0
    if isinstance(least, int) and least > named + 1:
        raise ValueError(
            'the schema\'s "minProperties" cannot be enforced past one more than are "required": '
            "a key might be repeated"
        )
    # Keywords on either side of an applicator are compiled apart, though some depend on others.
    keywords = list(node)
    plain = {at for at, keyword in enumerate(keywords) if keyword not in _APPLICATORS}
    anchor = keywords.index("properties") if "properties" in node else 0
    for at in sorted(range(len(keywords)), key=lambda at: anchor if at in plain else at):
        node[keywords[at]] = node.pop(keywords[at])


def _tighten_numbers(node: Schema) -> None:
    for keyword in _COUNTS:
        if isinstance(count := node.get(keyword), float) and count.is_integer():
            node[keyword] = int(count)
    for keyword, outwards in _BOUNDS.items():
        if isinstance(bound := node.get(keyword), int | float) and bound * outwards > _EXACT:
            node[keyword] = _EXACT * outwards
    for keyword in ("const", "enum", "multipleOf", *_BOUNDS):
        if _is_inexact(node.get(keyword)):
            raise ValueError(f'the schema\'s "{keyword}" cannot be enforced from 2**53 on')


def _is_inexact(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_inexact, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) > _EXACT


def _children(node: Schema) -> list[Any]:
    """What is malformed is left for the compiler to name."""
    children = [node.get(keyword) for keyword in _ONE]
    for keyword in _LISTS:
        children += node[keyword] if isinstance(node.get(keyword), list) else ()
    for keyword in _MAPS:
        children += node[keyword].values() if isinstance(node.get(keyword), dict) else ()
    return children


def _names(node: Schema) -> list[str]:
    parts = [node.get("properties"), node.get("required")]
    return [str(name) for part in parts if isinstance(part, dict | list) for name in part]


def _target(root: Schema, reference: str) -> Any:
    """What a pointer leads to, which may be under no keyword. None if it is no such pointer."""
    found: Any = root
    for step in unquote(reference.partition("#")[2]).split("/")[1:]:
        if isinstance(found, list):
            found = {str(at): item for at, item in enumerate(found)}
        key = step.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, dict) else None
    return found


def _quoted(keyword: str) -> str:
    return f'"{keyword}"'
