"""A JSON schema made safe for llguidance: what it would loosen is tightened, or refused."""

import json
import re
from collections import Counter
from importlib.metadata import version
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher
from packaging.version import Version

from kvfork.structured import bounds, string_formats
from kvfork.structured.patterns import narrowed, with_last_line_break

# The compiler follows names by recursion, and an overflow of its stack ends the process. Each name
# is entered once, so the depths at which they are used add up to a bound.
MAX_REFERENCE_DEPTH = 1000
MAX_PROPERTIES = 1000  # Of one object. The compiler's time grows with the square.
_WHITESPACE = r" |\n( {0,20}|\t{1,5})"  # Between JSON's tokens: a space, or a new, indented line.
# As vLLM requires it. It repeats whitespace without end, and allows any escape in a name.
OLD_COMPILER = Version(version("llguidance")) < Version("1.9.1")
_OLD_MAX_ITEMS = 1_000_000  # It makes room for each, and ends the process if it cannot.

# A schema with one of these has to be rewritten first.
UNSUPPORTED = frozenset({
    "$dynamicRef", "$recursiveRef", "contains", "dependencies", "dependentRequired",
    "dependentSchemas", "disallow", "divisibleBy", "else", "extends", "if", "maxContains",
    "minContains", "not", "propertyNames", "then", "unevaluatedItems", "unevaluatedProperties",
    "uniqueItems",
})  # fmt: skip
# An old `$schema` would have newer keywords ignored, and `x-guidance` can turn any check off.
_DROPPED = ("$schema", "x-guidance", "contentSchema", "deprecated")
_APPLICATORS = ("$ref", "allOf", "anyOf", "const", "enum", "oneOf")

Schema = dict[str, Any]


def tighten(schema: Any, compact: bool = False) -> Schema:
    """It changes `schema`, which must be fresh from a parser."""
    if isinstance(schema, bool):
        schema = {"allOf": [schema]}
    if not isinstance(schema, dict):
        raise ValueError(f"a JSON schema is an object, not {type(schema).__name__}")
    todo = [(schema, schema, 1)]
    nodes: dict[int, Schema] = {}  # By `id`, as are the targets of their references.
    targets: dict[int, Any] = {}
    depths = Counter[tuple[int, str]]()
    escapes = 'nrbtf\\"u'
    while todo:
        node, root, depth = todo.pop()
        if not isinstance(node, dict) or id(node) in nodes:
            continue
        nodes[id(node)] = node
        root = node if "$id" in node else root
        _tighten_one(node)
        if isinstance(reference := node.get("$ref"), str):
            depths[id(root), reference] = max(depths[id(root), reference], depth)
            targets[id(node)] = pointed_at(root, reference)
            todo.append((targets[id(node)], root, 1))
        todo += [(child, root, depth + 1) for child in _children(node)]
        todo += [(child, root, 1) for child in _values(node, "$defs", "definitions")]
        # Spelt with \u, such a name would pass for another property, and so escape its schema.
        if any(re.search(r"[\x00-\x1f\x7f]", name) for name in _names(node)):
            closed = node.get("additionalProperties") is False and not node.get("patternProperties")
            if OLD_COMPILER and not closed:
                raise ValueError("a control character in a property's name needs llguidance 1.9.1")
            escapes = escapes.removesuffix("u")
    bounds.exclude_whole_bounds(nodes.values())
    if depths.total() > MAX_REFERENCE_DEPTH:
        raise ValueError(
            f'through "$ref", the schema may nest past the limit of {MAX_REFERENCE_DEPTH}'
        )
    if targets and id(schema) not in _finite(nodes, targets):
        raise ValueError('the grammar cannot be satisfied: a "$ref" requires itself without end')
    return {**schema, "x-guidance": _spacing(compact) | {"json_allowed_escapes": escapes}}


def problem_of(tight: Schema) -> str:
    """Why llguidance refuses what `tighten` returned. Empty if it does not."""
    failed, messages = LLMatcher.validate_grammar_with_warnings(
        json.dumps({"grammars": [{"json_schema": tight}]})
    )
    return messages[0] if failed else ""


def _spacing(compact: bool) -> Schema:
    if compact:
        return {"whitespace_flexible": False}
    if OLD_COMPILER:
        return _spacing(True) | {"item_separator": f",({_WHITESPACE})?", "key_separator": ": ?"}
    return {"whitespace_pattern": _WHITESPACE}


def _finite(nodes: dict[int, Schema], targets: dict[int, Any]) -> set[int]:
    """The schemas that need not nest for ever. The compiler does not notice those that must."""
    endless = set(nodes)

    def ends(node: Schema) -> bool:
        needed = [targets.get(id(node)), *_items(node, "allOf")]
        if node.get("type") == "object" and isinstance(named := node.get("properties"), dict):
            needed += [named.get(str(name)) for name in _items(node, "required")]
        if node.get("type") == "array" and node.get("minItems"):
            needed += _items(node, "prefixItems")[:1] or [node.get("items")]
        choices = [[one] for one in needed] + [_items(node, "anyOf"), _items(node, "oneOf")]
        return not any(some and endless.issuperset(map(id, some)) for some in choices)

    left = list(nodes)[::-1]  # Children first.
    while True:
        for key in left:
            if ends(nodes[key]):
                endless.remove(key)
        if len(endless) == len(left):
            return nodes.keys() - endless
        left = [key for key in left if key in endless]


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
    if (rules := string_formats.rules_of(node)) is not None:
        del node["format"]
        if rules:
            node["allOf"] = [*_items(node, "allOf"), rules]
    if patterns := _keys(node, "patternProperties"):
        _tighten_patterns(node, patterns)
    if len(set(_names(node))) > MAX_PROPERTIES:
        raise ValueError(f'an object has more "properties" than the limit of {MAX_PROPERTIES}')
    bounds.tighten_numbers(node)
    for keyword in ("minItems", "maxItems"):
        if OLD_COMPILER and isinstance(count := node.get(keyword), int) and count > _OLD_MAX_ITEMS:
            raise ValueError(f'"{keyword}" past {_OLD_MAX_ITEMS:,} needs llguidance 1.9.1')
    least, named = node.get("minProperties"), len(set(map(str, _items(node, "required"))))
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


def _tighten_patterns(node: Schema, patterns: list[str]) -> None:
    """Where engines differ over whether a key matches, its value has to fit either way."""
    rest = node.get("additionalProperties", True)
    widened = patterns if rest is False else list(map(with_last_line_break, patterns))
    can_widen = rest in (True, {}) and len(set(widened)) == len(patterns)
    if list(map(narrowed, patterns)) != patterns or (widened != patterns and not can_widen):
        raise ValueError('the schema\'s "patternProperties" cannot be enforced as they are')
    node["patternProperties"] = dict(zip(widened, node["patternProperties"].values(), strict=True))


def _children(node: Schema) -> list[Any]:
    return [
        node.get("additionalProperties"),
        node.get("items"),
        *_items(node, "allOf", "anyOf", "oneOf", "prefixItems"),
        *_values(node, "patternProperties", "properties"),
    ]


def _items(node: Schema, *keywords: str) -> list[Any]:
    """What is malformed is left for the compiler to name."""
    return [one for some in map(node.get, keywords) if isinstance(some, list) for one in some]


def _values(node: Schema, *keywords: str) -> list[Any]:
    maps = [some for some in map(node.get, keywords) if isinstance(some, dict)]
    return [one for some in maps for one in some.values()]


def _keys(node: Schema, keyword: str) -> list[str]:
    return list(node[keyword]) if isinstance(node.get(keyword), dict) else []


def _names(node: Schema) -> list[str]:
    return [*_keys(node, "properties"), *map(str, _items(node, "required"))]


def pointed_at(root: Any, reference: str) -> Any:
    """What a pointer leads to, which may be under no keyword. None if it is no such pointer."""
    if reference != "#" and not reference.startswith("#/"):
        return None
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(found, list):
            found = {str(at): item for at, item in enumerate(found)}
        key = step.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, dict) else None
    return found


def _quoted(keyword: str) -> str:
    return f'"{keyword}"'
