"""The keywords of strings and numbers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise
from typing import Any

from kvfork.structured.bounds import is_exact_step
from kvfork.structured.rewriting.case import Case
from kvfork.structured.rewriting.regexes import one_of
from kvfork.structured.schema import Schema

_OPPOSITES = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
INTEGER = ("type", "integer")


def ruled(case: Case, *rules: tuple[str, Any]) -> Case:
    return replace(case, rules=tuple(dict.fromkeys(case.rules + rules))) if rules else case


def among(case: Case, values: Sequence[Any]) -> list[Case]:
    """The values are of its kind, here and in `outside`."""
    allowed = set(values)
    kept = dict.fromkeys(values) if case.values is None else case.values
    left = tuple(value for value in kept if value in allowed)
    return [replace(case, values=left)] if left else []


def outside(case: Case, values: Sequence[Any]) -> list[Case]:
    if case.values is not None:
        return among(case, list(set(case.values).difference(values)))
    if not values:
        return [case]
    if case.kind == "string":
        return [_searched(case, one_of(values), found=False)]
    above = [None, *(("exclusiveMinimum", value) for value in sorted(set(values)))]
    return [
        ruled(case, *filter(None, [low, high and ("exclusiveMaximum", high[1])]))
        for low, high in pairwise([*above, None])
    ]


def fit(case: Case, node: Schema) -> Case:
    if case.kind == "number":
        return ruled(
            case, *((key, node[key]) for key in (*_OPPOSITES, "multipleOf") if key in node)
        )
    if case.kind == "string" and "format" in node:
        case = ruled(case, ("format", node["format"]))
    if case.kind == "string" and "pattern" in node:
        case = _searched(case, node["pattern"], found=True)
    return case


def breaks(case: Case, node: Schema) -> Iterator[Case]:
    """A "format" is never counted on to fail, since validators need not check it."""
    if case.kind == "string" and "pattern" in node:
        yield _searched(case, node["pattern"], found=False)
    if case.kind == "string" and "format" in node:
        yield case.negating("format")
    if case.kind == "number":
        yield from (ruled(case, (to, node[key])) for key, to in _OPPOSITES.items() if key in node)
        if "multipleOf" in node:
            yield from no_multiple(case, node["multipleOf"], "multipleOf")


def no_multiple(case: Case, step: float, keyword: str) -> list[Case]:
    if ("multipleOf", step) in case.rules or (step == 1 and INTEGER in case.rules):
        return []
    if case.values is None or not is_exact_step(step):
        return [case.negating(keyword)]
    return among(case, [value for value in case.values if Fraction(value) % Fraction(step)])


def _searched(case: Case, pattern: str, found: bool) -> Case:
    return replace(case, searches=tuple(dict.fromkeys([*case.searches, (pattern, found)])))
