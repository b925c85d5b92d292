"""Writes the cases of a schema's values as a schema again, without those that cannot be drawn."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from kvfork.structured.rewriting import arrays
from kvfork.structured.rewriting.budget import Budget, TooComplexError
from kvfork.structured.rewriting.case import Case, Terms, terms
from kvfork.structured.rewriting.document import Document
from kvfork.structured.rewriting.layouts import Layout, layouts_of
from kvfork.structured.rewriting.logic import Logic
from kvfork.structured.rewriting.texts import Texts
from kvfork.structured.schema import Schema
from kvfork.structured.sets import PLACEHOLDER

# References count against a limit, so what is used once or is short is written in its place.
_INLINE_DEPTH, _INLINE_CHARACTERS = 10, 200

Refer = Callable[[int], Any]  # From a value's number to its schema.


class NothingFitsError(ValueError):
    pass


@dataclass(eq=False)
class _Option:
    """One alternative for a value. Those within it are known by their numbers."""

    write: Callable[[Refer], list[Any]] = lambda _: []
    needs: list[int] = field(default_factory=list)
    holds: list[int] = field(default_factory=list)  # Those that it needs, and those it may have.
    gap: str = ""
    spare: bool = False


def rewritten(schema: Any, budget: Budget, whole: bool) -> Schema:
    """It changes `schema`, which must be fresh from a parser. If `whole`, a gap refuses it."""
    try:
        return _Writer(schema, budget).write(whole)
    except RecursionError:
        raise ValueError(
            'the schema nests too deeply, or a "$ref" requires itself without end'
        ) from None


class _Writer:
    def __init__(self, schema: Any, budget: Budget) -> None:
        self._document, self._budget = Document(schema), budget
        self._texts = Texts(self._budget)
        self._logic = Logic(self._document, self._texts)
        self._numbers: dict[Terms, int] = {}
        self._values: list[Terms] = []
        self._options: list[list[_Option]] = []
        self._number(terms(schema))
        for value in self._values:  # It grows.
            cases = self._logic.cases(value) if value else []
            anything = [] if value else [_Option(lambda _: [True])]
            self._options.append(anything + [one for c in cases for one in self._options_of(c)])

    def write(self, whole: bool) -> Schema:
        self._drop_endless()
        if whole and (gap := next((o.gap for some in self._options for o in some if o.gap), "")):
            raise ValueError(gap)
        gaps = self._drop_gaps()
        self._drop_endless()
        if not self._options[0]:
            if gaps:
                raise ValueError(gaps.get(0) or next(iter(gaps.values())))
            named = ", ".join(f'"{keyword}"' for keyword in sorted(self._logic.negated))
            raise NothingFitsError(
                "the grammar cannot be satisfied: no value was found to fit the schema"
                + (named and f" and its {named}")
            )
        return self._joined()

    def _joined(self) -> Schema:
        wanted, definitions = [0], {}
        uses = Counter([0, *(n for some in self._options for one in some for n in one.holds)])

        def refer(number: int, depth: int = 0) -> Any:
            self._budget.spend()
            if uses[number] == 1 and depth < _INLINE_DEPTH:
                return self._union(number, partial(refer, depth=depth + 1))
            if not any(option.holds for option in self._options[number]):
                schema = self._union(number, refer)
                if len(json.dumps(schema)) <= _INLINE_CHARACTERS:
                    return schema
            wanted.append(number)
            return {"$ref": f"#/$defs/{number}"}

        for number in wanted:  # It grows.
            if str(number) not in definitions:
                definitions[str(number)] = self._union(number, refer)
        # Through text, so that no part is in two places.
        copied: Schema = json.loads(json.dumps({"$ref": "#/$defs/0", "$defs": definitions}))
        return copied

    def _union(self, number: int, refer: Refer) -> Any:
        schemas = [one for option in self._options[number] for one in option.write(refer)]
        return {"anyOf": schemas} if len(schemas) > 1 else schemas[0] if schemas else False

    def _number(self, value: Terms) -> int:
        self._budget.spend(1 + len(value))
        simple = (one for t in value for one in terms(self._document.simplest(t.node), t.fits))
        value = tuple(dict.fromkeys(simple))
        if self._numbers.setdefault(value, len(self._values)) == len(self._values):
            self._values.append(value)
        return self._numbers[value]

    def _options_of(self, case: Case) -> list[_Option]:
        try:
            if case.gap:
                raise ValueError(case.gap)
            if case.kind == "object":
                options = [self._object(one) for one in layouts_of(case, self._logic, self._texts)]
            elif case.kind == "array":
                options = [self._array(case)]
            else:
                schema = self._texts.scalar(replace(case, spare=False))
                options = [_Option(lambda _: [schema])] if schema else []
        except TooComplexError:
            raise
        except ValueError as error:
            options = [_Option(gap=str(error))]
        return [replace(option, spare=case.spare) for option in options]

    def _array(self, case: Case) -> _Option:
        count = len(case.prefix) + 1
        count = count if case.most is None else min(count, case.most)
        items = [self._number(arrays.item_of(case, index)) for index in range(count)]
        return _Option(partial(_array, case, items), items[: case.least], items)

    def _object(self, layout: Layout) -> _Option:
        members = {name: self._number(value) for name, value in layout.members.items()}
        further = {key: self._number(value) for key, value in layout.further.items()}
        needs = [members[name] for name in layout.required]
        needs += [*further.values()][: layout.least > len(layout.required)]
        holds = [*members.values(), *further.values()]
        return _Option(partial(_object, layout, members, further), needs, holds)

    def _sweep(self) -> list[tuple[int, list[_Option]]]:
        """Inner values first."""
        sizes = (1 + len(option.holds) for options in self._options for option in options)
        self._budget.spend(sum(sizes) // 16)
        return list(enumerate(self._options))[::-1]

    def _drop_endless(self) -> None:
        """Options that need a value which nothing fits, or which nests for ever."""
        finite, count = set[int](), -1
        while len(finite) > count:
            count = len(finite)
            for number, options in self._sweep():
                if any(finite.issuperset(option.needs) for option in options):
                    finite.add(number)
        for options in self._options:
            options[:] = [option for option in options if finite.issuperset(option.needs)]

    def _drop_gaps(self) -> dict[int, str]:
        """A gap spreads outwards until there is an alternative, so no property goes unnoticed."""
        gaps, count = dict[int, str](), -1
        while len(gaps) > count:
            count = len(gaps)
            for number, options in self._sweep():
                for option in options:
                    option.gap = option.gap or next(
                        (gaps[n] for n in option.holds if n in gaps), ""
                    )
                failed = [option for option in options if option.gap]
                if failed and (len(failed) == len(options) or not all(o.spare for o in failed)):
                    gaps.setdefault(number, failed[0].gap)
        for number, options in enumerate(self._options):
            options[:] = [option for option in options if not (option.gap or number in gaps)]
        return gaps


def _array(case: Case, items: list[int], refer: Refer) -> list[Any]:
    prefix, rest = items[: len(case.prefix)], items[len(case.prefix) :]
    schema: Schema = {"type": "array", "prefixItems": list(map(refer, prefix))}
    schema |= {"items": refer(rest[0]) if rest else False, "minItems": case.least}
    schema |= {} if case.most is None else {"maxItems": case.most}
    return [schema, PLACEHOLDER] if case.unique else [schema]


def _object(
    layout: Layout, members: dict[str, int], further: dict[str | None, int], refer: Refer
) -> list[Any]:
    schema: Schema = {
        "type": "object",
        "properties": {name: refer(number) for name, number in members.items()},
        "required": list(layout.required),
        "patternProperties": {key: refer(n) for key, n in further.items() if key is not None},
        "additionalProperties": refer(further[None]) if None in further else False,
        "minProperties": layout.least,
    }
    return [schema if layout.most is None else schema | {"maxProperties": layout.most}]
