"""What the formats need to know of a tool's parameters."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kvfork.params import parse_schema
from kvfork.text.tools import Json, Tool

_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_DEFINITIONS = ("$defs", "definitions")
_NOTES = ("title", "description", "default", "examples", "nullable", "$schema", *_DEFINITIONS)
_FIELDS = {"type", "properties", "required", "additionalProperties"}
# With one of these, a member's references may lead elsewhere once it stands alone.
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)|"\$id": "')
# With one of these formats a string is any string, so a family can write it in its own way.
_FREE_FORMATS = ("binary", "directory-path", "file-path", "password", "path")
_NULL, _STRING = {"type": "null"}, {"type": "string"}


@dataclass(frozen=True)
class Member:
    """One value within a tool's arguments."""

    name: str
    given: Any  # Its schema, whose references lead into `root`.
    root: Json
    required: bool = True

    @property
    def schema(self) -> Any:
        """One that stands alone."""
        if not isinstance(self.given, dict) or '"$ref"' not in json.dumps(self.given):
            return self.given
        return self.given | {key: self.root[key] for key in _DEFINITIONS if key in self.root}

    @cached_property
    def rules(self) -> Json:
        """The keywords that restrict it."""
        return _rules(self.given)

    @property
    def nullable(self) -> bool:
        """It is any string or null."""
        if self.rules.keys() == {"anyOf"}:
            return list(map(_rules, _listed(self.rules["anyOf"]))) == [_STRING, _NULL]
        return self.rules == {"type": ["string", "null"]}

    @property
    def impossible(self) -> bool:
        return self.given is False or self.rules == {"not": {}} or self.rules.get("enum") == []

    @property
    def any_string(self) -> bool:
        return self.rules == _STRING or self.nullable

    @property
    def items(self) -> "Member | None":
        """If it is a list of any length, of one kind of item."""
        items = Member("", self.rules.get("items"), self.root)
        is_list = self.rules == {"type": "array", "items": items.given}
        return items if is_list and isinstance(items.given, dict) and not items.impossible else None

    @property
    def strings(self) -> list[str]:
        """If it is one of some strings."""
        values = _listed(self.rules.get("enum"))
        plain = self.rules | _STRING == {"enum": values} | _STRING
        typed = self.rules.get("type", "string") == "string"
        return values if plain and typed and all(isinstance(v, str) for v in values) else []


def arguments_schema(tool: Tool) -> Json:
    """A function takes no argument that it does not name, unless its schema says so."""
    schema: Json = parse_schema(tool.parameters) | {"type": "object"}
    if _names_all(schema) and ("properties" in schema or not tool.parameters):
        schema.setdefault("additionalProperties", False)
    return schema


def members_of(schema: Json, root: Json) -> list[Member] | None:
    """Of an object that is no more than some named values. Otherwise None."""
    properties, required = schema.get("properties", {}), _listed(schema.get("required"))
    closed = properties or schema.get("additionalProperties") is False
    if not (schema.get("type") == "object" and closed and _names_all(schema)):
        return None
    if _OTHER_REFERENCE.search(json.dumps(schema)) or schema.get("additionalProperties"):
        return None
    if not all(re.fullmatch(r"[\w.-]+", name) for name in properties):
        return None
    members = (Member(name, one, root, name in required) for name, one in properties.items())
    return [one for one in members if one.required or not one.impossible]


def _names_all(schema: Json) -> bool:
    properties, required = schema.get("properties", {}), _listed(schema.get("required"))
    if not isinstance(properties, dict) or _rules(schema).keys() - _FIELDS:
        return False
    return all(isinstance(name, str) and name in properties for name in required)


def _rules(schema: object) -> Json:
    if not isinstance(schema, dict):
        return {}
    notes = (*_NOTES, "format") if schema.get("format") in _FREE_FORMATS else _NOTES
    return {keyword: value for keyword, value in schema.items() if keyword not in notes}


def types_of(parameters: Json, key: str) -> set[str]:
    """The JSON types that the schema names for one parameter. It may name none."""
    types: set[str] = set()
    waiting, seen = [_member(parameters.get("properties"), key)], set()
    while waiting:
        if not isinstance(schema := waiting.pop(), dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        named = schema.get("type")
        types.update(one for one in [named, *_listed(named)] if isinstance(one, str))
        types.update(["null"] if schema.get("nullable") else [])
        values = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
        types.update(_NAMES[type(value)] for value in values if type(value) in _NAMES)
        for keyword in ("anyOf", "oneOf", "allOf"):
            waiting += _listed(schema.get(keyword))
        if isinstance(reference := schema.get("$ref"), str):
            target: Any = parameters
            for step in reference.split("/")[1:]:
                target = _member(target, step)
            waiting.append(target)
    return types


def _member(value: object, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
