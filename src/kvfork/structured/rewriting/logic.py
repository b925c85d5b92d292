"""Expands the keywords that combine schemas, into the cases of one value."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from kvfork.structured.rewriting import arrays, objects, scalars
from kvfork.structured.rewriting.budget import Budget
from kvfork.structured.rewriting.case import (
    CONTAINERS,
    Case,
    Terms,
    both,
    break_counts,
    fit_counts,
    kind_of,
    schema_of,
)
from kvfork.structured.rewriting.document import KINDS, UNREAD, Document
from kvfork.structured.rewriting.texts import Texts
from kvfork.structured.schema import Schema

MAX_CASES = 256  # Of one array or object. llguidance follows them all at once.
_VALUES = {"null": (None,), "boolean": (True, False)}
_OUTSIDE = ": it leads outside the schema, and nothing is ever fetched"
_UNEVALUATED = {
    "array": ("unevaluatedItems", arrays.fit_unevaluated),
    "object": ("unevaluatedProperties", objects.fit_unevaluated),
}

Step = Callable[[Case], Iterable[Case]]


class Logic:
    """`fit` and `miss` narrow a case to values that fit a node, and to values that do not.

    A `shallow` one does not look into arrays and objects. It only advises which cases to keep.
    """

    def __init__(self, document: Document, texts: Texts, shallow: bool = False) -> None:
        self._document, self._texts = document, texts
        self._budget: Budget = texts.budget
        self._glance = None if shallow else Logic(document, texts, shallow=True)
        self._known: dict[Terms, list[Case]] = {}
        self.negated: set[str] = set()  # The keywords that have had something ruled out.

    def cases(self, terms: Terms) -> list[Case]:
        if terms not in self._known:
            ordered = sorted(terms, key=lambda term: not term.fits)
            steps = [partial(self.fit if t.fits else self.miss, node=t.node) for t in ordered]
            starts = (Case(kind, values=_VALUES.get(kind)) for kind in KINDS)
            found = (case for start in starts for case in self._all(start, steps))
            self._known[terms] = self._distinct(replace(c, evaluated=frozenset()) for c in found)
        return self._known[terms]

    def fit(self, case: Case, node: Any) -> list[Case]:
        self._spend(case, node)
        if isinstance(node, bool) or case.kind not in _kinds(node):
            return [case] if node is True else []
        keyword, close = _UNEVALUATED.get(case.kind, (None, None))
        if not (close and keyword in node and self._glance):
            return self._all(case, self._steps(node))
        # It sees what its own node evaluates, and not what that node's neighbours do.
        found = self._all(replace(case, evaluated=frozenset()), self._steps(node))
        return [close(one, node[keyword]) for one in found]

    def miss(self, case: Case, node: Any) -> list[Case]:
        self._spend(case, node)
        if isinstance(node, bool) or case.kind not in _kinds(node):
            return [] if node is True else [case]
        if case.kind in CONTAINERS and not self._glance:
            return [case]
        if case.kind == "object" and (sure := self._told_apart(case, node)):
            return sure
        ways = []
        for way in self._breaks(case, node):
            if (way := replace(way, evaluated=case.evaluated)) == case:
                return [case]
            ways.append(way)
        ways = self._alternatives(ways)
        return [way for way in ways if not way.gap] or ways[:1]

    def _steps(self, node: Schema) -> list[Step]:
        """Negations come last, when most is known of what they have to rule out."""
        steps: list[Step] = [partial(fit_counts, node=node), partial(self._fit_own, node=node)]
        steps += [partial(self._among, values=values) for values in _constants(node)]
        steps += [partial(self._follow, node=node, step=self.fit)] * ("$ref" in node)
        steps += [partial(self.fit, node=one) for one in node.get("allOf", ())]
        keywords = [keyword for keyword in ("anyOf", "oneOf", "if", "not") if keyword in node]
        steps += [partial(self._combine, keyword=keyword, node=node) for keyword in keywords]
        return steps + [partial(self._depend, pair=pair) for pair in objects.dependencies(node)]

    def _fit_own(self, case: Case, node: Schema) -> list[Case]:
        for keyword in filter(node.__contains__, UNREAD):
            case = case.lacking(keyword)
        if len(node.get("type", ())) > 1:
            case = replace(case, spare=True)
        if case.kind not in CONTAINERS:
            whole = case.kind == "number" and _only_integers(node)
            return [scalars.fit(scalars.ruled(case, *[scalars.INTEGER] * whole), node)]
        if not self._glance:
            return [case]
        if "contains" in node:
            self._budget.keyword = "contains"
        return arrays.fit(case, node) if case.kind == "array" else [objects.fit(case, node)]

    def _among(self, case: Case, values: list[Any]) -> list[Case]:
        values = [value for value in values if kind_of(value) == case.kind]
        if case.kind not in CONTAINERS:
            return scalars.among(case, values)
        found = (one for value in values for one in self.fit(case, schema_of(value)))
        return [replace(one, evaluated=case.evaluated) for one in found]

    def _follow(
        self, case: Case, node: Schema, step: Callable[[Case, Any], list[Case]]
    ) -> list[Case]:
        target = self._document.target(node)
        return [case.lacking("$ref", _OUTSIDE)] if target is None else step(case, target)

    def _combine(self, case: Case, keyword: str, node: Schema) -> list[Case]:
        self._budget.keyword, given = keyword, node[keyword]
        if keyword == "anyOf":
            return self._alternatives(way for one in given for way in self.fit(case, one))
        self.negated.add(keyword)
        if keyword == "not":
            return self.miss(case, given)
        if keyword == "oneOf":
            misses = [partial(self.miss, node=one) for one in given]
            ways = (
                self._all(case, [partial(self.fit, node=one), *misses[:at], *misses[at + 1 :]])
                for at, one in enumerate(given)
            )
            return self._alternatives(way for some in ways for way in some)
        then, otherwise = (partial(self.fit, node=node.get(key, True)) for key in ("then", "else"))
        fails = [partial(self.miss, node=given)] * ("then" in node)
        held = self._all(case, [partial(self.fit, node=given), then])
        return self._alternatives(held + self._all(case, [*fails, otherwise]))

    def _depend(self, case: Case, pair: tuple[str, Any]) -> list[Case]:
        if case.kind != "object" or not self._glance:
            return [case]
        name, node = pair
        self._budget.keyword = "dependentRequired" if _only_names(node) else "dependentSchemas"
        present = self.fit(objects.requiring(case, name), node)
        return self._alternatives([*objects.without(case, name, self._texts), *present])

    def _breaks(self, case: Case, node: Schema) -> Iterator[Case]:
        """For each keyword, the values that fail it."""
        for values in _constants(node):
            own = [value for value in values if kind_of(value) == case.kind]
            if case.kind in CONTAINERS:
                yield from self._all(case, [partial(self.miss, node=schema_of(v)) for v in own])
            else:
                yield from scalars.outside(case, own)
        if case.kind == "number" and _only_integers(node):
            yield from scalars.no_multiple(case, 1, "type")
        yield from break_counts(case, node)
        yield from (case.lacking(keyword) for keyword in UNREAD if keyword in node)
        if case.kind == "object":
            yield from self._break_object(case, node)
        else:
            yield from (arrays if case.kind == "array" else scalars).breaks(case, node)
        yield from self._break_logic(case, node)

    def _break_object(self, case: Case, node: Schema) -> Iterator[Case]:
        for name in node.get("required", ()):
            yield from objects.without(case, name, self._texts)
        for name, value in objects.wrong_values(case, node, self._texts):
            self._spend(case, True)
            yield objects.requiring(objects.with_members(case, {name: value}), name)
        for name, needed in objects.dependencies(node):
            yield from self.miss(objects.requiring(case, name), needed)
        yield from objects.gaps(case, node)

    def _break_logic(self, case: Case, node: Schema) -> Iterator[Case]:
        if "$ref" in node:
            yield from self._follow(case, node, self.miss)
        for one in node.get("allOf", ()):
            yield from self.miss(case, one)
        for keyword in filter(node.__contains__, ("anyOf", "oneOf")):
            yield from self._all(case, [partial(self.miss, node=one) for one in node[keyword]])
        for at, one in enumerate(node.get("oneOf", ())):
            for first in self.fit(case, one):
                yield from (w for two in node["oneOf"][at + 1 :] for w in self.fit(first, two))
        if "not" in node:
            yield from self.fit(case, node["not"])
        for keyword, step in (("then", self.fit), ("else", self.miss)):
            if "if" in node and keyword in node:
                yield from (w for c in step(case, node["if"]) for w in self.miss(c, node[keyword]))

    def _told_apart(self, case: Case, node: Schema) -> list[Case]:
        """By one key whose every value fails the node, as a union's tag does. Others add little."""
        assert self._glance
        for name in node.get("required", ()):
            if objects.without(case, name, self._texts) == [case]:
                return [case]
        wrong = objects.wrong_values(case, node, self._texts)
        for name, value in sorted(wrong, key=lambda pair: pair[0] not in case.required):
            now = objects.value_of(case, name, self._texts)
            if objects.ABSENT[0] not in now and self._lists_differ(now, value):
                return [objects.requiring(case, name)]
            before = self._glance.cases(now)
            if not before or (value and any(one.kind in CONTAINERS for one in before)):
                continue
            if self._glance.cases(both(now, value)) == before:
                return [objects.requiring(objects.with_members(case, {name: value}), name)]
        return []

    def _lists_differ(self, held: Terms, missed: Terms) -> bool:
        """The usual tag. It adds no term, or a large union's would each grow with their number."""
        ours, theirs = (
            [values for term in some for values in _constants(self._document.simplest(term.node))]
            for some in ([term for term in held if term.fits], missed)
        )
        self._budget.spend(sum(map(len, ours)) * sum(map(len, theirs)) // 64)
        return any(all(value not in one for value in other) for one in ours for other in theirs)

    def _all(self, case: Case, steps: Iterable[Step]) -> list[Case]:
        cases = [case]
        for step in steps:
            if not (cases := self._distinct(found for one in cases for found in step(one))):
                break
        return cases

    def _alternatives(self, cases: Iterable[Case]) -> list[Case]:
        return self._distinct(replace(case, spare=True) for case in cases if self._may_fit(case))

    def _may_fit(self, case: Case) -> bool:
        needed = (objects.value_of(case, name, self._texts) for name in case.required)
        return not self._glance or all(map(self._glance.cases, needed))

    def _distinct(self, cases: Iterable[Case]) -> list[Case]:
        found = list(cases)
        if len(found) > 1:
            self._budget.spend(sum(1 + len(case.members) // 4 for case in found))
            found = list(dict.fromkeys(found))
            if sum(case.kind in CONTAINERS for case in found) > MAX_CASES:
                raise self._budget.past(f"{MAX_CASES} alternatives")
        return found

    def _spend(self, case: Case, node: Any) -> None:
        sizes = case.members, case.required, case.prefix, case.rules, case.values or ()
        lists = ("enum", "prefixItems", "properties", "required") if isinstance(node, dict) else ()
        size = sum(map(len, sizes)) + sum(len(node.get(keyword, ())) for keyword in lists)
        self._budget.spend(3 + size // 4)


def _kinds(node: Schema) -> Iterable[str]:
    return ["number" if name == "integer" else name for name in node.get("type", KINDS)]


def _only_integers(node: Schema) -> bool:
    return "number" not in node.get("type", KINDS)


def _only_names(node: Any) -> bool:
    return isinstance(node, dict) and node.keys() == {"required"}


def _constants(node: Any) -> list[list[Any]]:
    if isinstance(node, bool):
        return []
    lists = node.get("enum"), [node["const"]] if "const" in node else None
    return [values for values in lists if values is not None]
