"""A schema's parts: checked, spelt as draft 2020-12 does, and with their references followed."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any
from urllib.parse import urldefrag, urljoin

from kvfork.structured.bounds import EXCLUSIVE
from kvfork.structured.schema import Schema, pointed_at

KINDS = ("null", "boolean", "number", "string", "array", "object")
UNREAD = ("$dynamicRef", "$recursiveRef", "disallow", "divisibleBy", "extends")
_ONE = (
    "additionalProperties", "contains", "else", "if", "items", "not", "propertyNames", "then",
    "unevaluatedItems", "unevaluatedProperties",
)  # fmt: skip
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_MAPS = ("dependentSchemas", "patternProperties", "properties")
_COUNTED = ("Contains", "Items", "Length", "Properties")
_NO_ID = "file:///schema"  # Only a base for relative references to be joined to.


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _map_of(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(check, value.values()))


_CHECKS: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(_ONE, _is_schema),
    **dict.fromkeys(_LISTS, lambda value: isinstance(value, list) and all(map(_is_schema, value))),
    **dict.fromkeys(_MAPS, _map_of(_is_schema)),
    **dict.fromkeys([*EXCLUSIVE, *EXCLUSIVE.values()], _is_number),
    **dict.fromkeys(["$ref", "format", "pattern"], lambda value: isinstance(value, str)),
    **dict.fromkeys(
        [end + what for end in ("min", "max") for what in _COUNTED],
        lambda value: _is_number(value) and value >= 0 and value == int(value),
    ),
    **dict.fromkeys(["const", *UNREAD], lambda _: True),
    "dependencies": _map_of(lambda value: _is_schema(value) or _is_names(value)),
    "dependentRequired": _map_of(_is_names),
    "enum": lambda value: isinstance(value, list),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    "required": _is_names,
    "type": _is_names,
    "uniqueItems": lambda value: isinstance(value, bool),
}


class Document:
    """It changes the schema, which must be fresh from a parser."""

    def __init__(self, root: Any) -> None:
        self._named: dict[str, Any] = {_NO_ID: root}
        self._bases: dict[int, str] = {}  # By a part's `id`.
        self._copies: dict[int, Schema] = {}
        self._read(root, _NO_ID)

    def target(self, node: Schema) -> Any:
        """Where its "$ref" leads. None if that is to no schema within this one."""
        base, fragment = _joined(self._bases[id(node)], node["$ref"])
        if fragment and not fragment.startswith("/"):
            return self._named.get(f"{base}#{fragment}")
        found = pointed_at(self._named.get(base), f"#{fragment}")
        if isinstance(found, dict) and id(found) not in self._bases:
            # It is under no keyword, and perhaps within a constant, which must not change.
            if id(found) not in self._copies:
                self._copies[id(found)] = deepcopy(found)
                self._read(self._copies[id(found)], base)
            return self._copies[id(found)]
        return found if _is_schema(found) else None

    def simplest(self, node: Any) -> Any:
        """True if it restricts nothing, and its target if it only refers to one."""
        if isinstance(node, bool) or not (keywords := node.keys() & _CHECKS):
            return node is not False
        target = self.target(node) if keywords == {"$ref"} else None
        return node if target is None else target

    def _read(self, node: Any, base: str) -> None:
        if not isinstance(node, dict) or id(node) in self._bases:
            return
        if isinstance(name := node.get("$id"), str):
            base, fragment = _joined(base, name)
            self._named.setdefault(f"{base}#{fragment}" if fragment else base, node)
        for anchor in filter(None, map(node.get, ("$anchor", "$dynamicAnchor"))):
            self._named.setdefault(f"{base}#{anchor}", node)
        self._bases[id(node)] = base
        _modernise(node)
        children = [node.get(keyword) for keyword in _ONE]
        children += [child for keyword in _LISTS for child in node.get(keyword, ())]
        for keyword in (*_MAPS, "dependencies", "$defs", "definitions"):
            children += node[keyword].values() if isinstance(node.get(keyword), dict) else ()
        for child in children:
            self._read(child, base)


def _joined(base: str, reference: str) -> tuple[str, str]:
    address, fragment = urldefrag(reference)
    return urljoin(base, address) if address else base, fragment


def _modernise(node: Schema) -> None:
    if isinstance(node.get("items"), list) and "prefixItems" not in node:
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems")
        if node["items"] is None:
            del node["items"]
    for exclusive, inclusive in EXCLUSIVE.items():
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and inclusive in node:
            node[exclusive] = node.pop(inclusive)
    if isinstance(node.get("type"), str):
        node["type"] = [node["type"]]
    for keyword, value in node.items():
        if keyword in _CHECKS and not _CHECKS[keyword](value):
            raise ValueError(f'the schema\'s "{keyword}" is not valid: {value!r:.100}')
    if unknown := set(node.get("type", ())) - {*KINDS, "integer"}:
        raise ValueError(f"Invalid type: {min(unknown):.100}")
