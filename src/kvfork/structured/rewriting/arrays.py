"""The keywords of arrays."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import combinations, islice
from typing import Any

from kvfork.structured.rewriting.case import Case, Terms, both, terms
from kvfork.structured.schema import Schema

MAX_CONTAINED = 100
# An item that must be somewhere is placed among the first few, in one of a few ways.
_SLACK, _PLACINGS = 2, 6


def item_of(case: Case, index: int) -> Terms:
    return case.prefix[index] if index < len(case.prefix) else case.rest


def fit(case: Case, node: Schema) -> list[Case]:
    prefix = dict(enumerate(map(terms, node.get("prefixItems", ()))))
    case = _with(case, prefix, terms(node.get("items", True)))
    evaluated = case.evaluated.union(prefix, [...] * ("items" in node))
    case = replace(case, evaluated=evaluated, unique=case.unique or node.get("uniqueItems", False))
    if "contains" not in node:
        return [case]
    counts = node.get("minContains", 1), node.get("maxContains")
    return list(_containing(case, node["contains"], *counts))


def fit_unevaluated(case: Case, node: Any) -> Case:
    if ... not in case.evaluated:
        case = _with(case, dict.fromkeys(case.evaluated, ()), terms(node))
    return replace(case, evaluated=frozenset([...]))


def breaks(case: Case, node: Schema) -> Iterator[Case]:
    items = list(node.get("prefixItems", ()))
    if "items" in node:
        items += [node["items"]] * (max(0, len(case.prefix) - len(items)) + 1 + _SLACK)
    for index, item in enumerate(items):
        if item is not True:
            yield from _with(case, {index: terms(item, False)}).counted(least=index + 1)
    if "contains" in node:
        if least := node.get("minContains", 1):
            yield from _containing(case, node["contains"], 0, least - 1)
        if "maxContains" in node:
            yield from _containing(case, node["contains"], node["maxContains"] + 1, None)
    for keyword, harmless in (("uniqueItems", False), ("unevaluatedItems", True)):
        if node.get(keyword, harmless) is not harmless:
            yield case.negating(keyword)


def _with(case: Case, some: Mapping[int, Terms], others: Terms = ()) -> Case:
    length = max(len(case.prefix), max(some, default=-1) + 1)
    prefix = tuple(both(item_of(case, at), some.get(at, others)) for at in range(length))
    return replace(case, prefix=prefix, rest=both(case.rest, others))


def _containing(case: Case, node: Any, least: float, most: float | None) -> Iterator[Case]:
    if least > MAX_CONTAINED:
        yield case.lacking("minContains", f" past the limit of {MAX_CONTAINED}")
        return
    others = () if most is None else terms(node, False)
    for count in range(int(least), int(least if most is None else min(most, least + _SLACK)) + 1):
        places = range(len(case.prefix) + count + _SLACK)
        for chosen in islice(combinations(places, count), len(case.prefix) + _PLACINGS):
            placed = _with(case, dict.fromkeys(chosen, terms(node)), others)
            placed = replace(placed, evaluated=case.evaluated.union(chosen))
            yield from placed.counted(least=max(chosen, default=-1) + 1)
