"""One way for a value to fit a schema."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from kvfork.structured.rewriting.automaton import Search
from kvfork.structured.rewriting.budget import unenforced
from kvfork.structured.schema import Schema

CONTAINERS = ("array", "object")
COUNTED = {"string": "Length", "array": "Items", "object": "Properties"}


@dataclass(frozen=True)
class Term:
    """A value fits this part of the schema, or does not. Parts are told apart by identity."""

    node: Any = field(compare=False)
    key: int
    fits: bool


Terms = tuple[Term, ...]  # All of them hold. They are expanded only later, so a schema may recur.


def terms(node: Any, fits: bool = True) -> Terms:
    return () if node is fits else (Term(node, id(node), fits),)


def both(first: Terms, second: Terms) -> Terms:
    return tuple(dict.fromkeys(first + second))


class Others(NamedTuple):
    """What one part of the schema says of an object's keys, besides naming them."""

    named: frozenset[str]
    patterns: tuple[tuple[str, Terms], ...]
    rest: Terms  # For the value of a key that is not named, and matches no pattern.


@dataclass(frozen=True)
class Case:
    kind: str
    gap: str = ""  # Why it cannot be enforced.
    spare: bool = False  # It is one of several alternatives, so it may be left out for a gap.
    least: int = 0  # Of its characters, items or properties.
    most: int | None = None
    # Of a scalar.
    values: tuple[Any, ...] | None = None
    rules: tuple[tuple[str, Any], ...] = ()  # Keywords that llguidance reads.
    searches: tuple[Search, ...] = ()
    # Of an array.
    prefix: tuple[Terms, ...] = ()
    rest: Terms = ()
    unique: bool = False
    # Of an object.
    members: tuple[tuple[str, Terms], ...] = ()
    required: tuple[str, ...] = ()
    others: tuple[Others, ...] = ()
    keys: Terms = ()
    # What the "unevaluated" keywords pass over: indices, names, (pattern,), or ... for all.
    evaluated: frozenset[Any] = frozenset()

    def counted(self, least: float = 0, most: float | None = None) -> list["Case"]:
        low = max(self.least, int(least))
        high = min((int(one) for one in (self.most, most) if one is not None), default=None)
        return [] if high is not None and low > high else [replace(self, least=low, most=high)]

    def lacking(self, keyword: str, why: str = "") -> "Case":
        return replace(self, gap=self.gap or unenforced(keyword) + why)

    def negating(self, keyword: str) -> "Case":
        return self.lacking(keyword, ' where "not", "oneOf" or "if" needs it to fail')


def fit_counts(case: Case, node: Schema) -> list[Case]:
    if not (what := COUNTED.get(case.kind)) or not node.keys() & {f"min{what}", f"max{what}"}:
        return [case]
    return case.counted(node.get(f"min{what}", 0), node.get(f"max{what}"))


def break_counts(case: Case, node: Schema) -> Iterator[Case]:
    if what := COUNTED.get(case.kind):
        if f"min{what}" in node:
            yield from case.counted(most=node[f"min{what}"] - 1)
        if f"max{what}" in node:
            yield from case.counted(least=node[f"max{what}"] + 1)


def kind_of(value: Any) -> str:
    names = {bool: "boolean", str: "string", list: "array", dict: "object", type(None): "null"}
    return names.get(type(value), "number")


def schema_of(constant: list[Any] | dict[str, Any]) -> Schema:
    """The schema that only this array or object fits, among those of its kind."""
    if isinstance(constant, list):
        items = [{"const": item} for item in constant]
        return {"prefixItems": items, "minItems": len(items), "maxItems": len(items)}
    members = {name: {"const": value} for name, value in constant.items()}
    return {"properties": members, "required": list(members), "additionalProperties": False}
