"""The keys of an object as llguidance wants them: named ones, and patterns that do not overlap."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations, product

from kvfork.structured.rewriting import objects, regexes
from kvfork.structured.rewriting.budget import unenforced
from kvfork.structured.rewriting.case import Case, Terms, both
from kvfork.structured.rewriting.logic import MAX_CASES, Logic
from kvfork.structured.rewriting.texts import Texts

MAX_PATTERNS = 6  # Of one object. Each set of them that a key may match is written out.


@dataclass(frozen=True)
class Layout:
    members: dict[str, Terms]
    required: tuple[str, ...]
    further: dict[str | None, Terms]  # By the pattern of their keys, or None for any key.
    least: int = 0
    most: int | None = None


def layouts_of(case: Case, logic: Logic, texts: Texts) -> list[Layout]:
    """A `ValueError` if it cannot be enforced."""
    keys = [one for one in logic.cases(case.keys) if one.kind == "string"]
    if keys and all(one.gap for one in keys):
        raise ValueError(keys[0].gap)
    keys = [one for one in keys if not one.gap]
    listed = [name for one in keys for name in one.values or ()]
    members = {
        name: objects.value_of(case, name, texts)
        if any(_is_key(name, one, texts) for one in keys)
        else objects.ABSENT
        for name in dict.fromkeys(objects.names_of(case) + listed)
    }
    unlisted = [one for one in keys if one.values is None]
    further = dict(_further(case, unlisted, list(members), logic, texts))
    layout = Layout(members, case.required, further)
    if case.least <= len(case.required) and case.most is None:
        return [layout]
    texts.budget.keyword = "minProperties" if case.most is None else "maxProperties"
    found = []
    for one in _counted(layout, case.least, case.most):
        found.append(one)
        texts.budget.spend(len(members))
        if len(found) > MAX_CASES:
            raise ValueError(str(texts.budget.past(f"{MAX_CASES} alternatives")))
    if not found and further and case.least > len(case.required):
        raise ValueError(f"{unenforced('minProperties')} by keys with no name, which may repeat")
    return found


def _is_key(name: str, case: Case, texts: Texts) -> bool:
    if case.values is not None and name not in case.values:
        return False
    return texts.scalar(replace(case, values=(name,))) is not None


def _further(
    case: Case, keys: list[Case], names: list[str], logic: Logic, texts: Texts
) -> Iterator[tuple[str | None, Terms]]:
    patterns = list(dict.fromkeys(key for one in case.others for key, _ in one.patterns))
    if len(patterns) > MAX_PATTERNS:
        raise ValueError(f"{unenforced('patternProperties')} past the limit of {MAX_PATTERNS}")
    for outcomes in product((True, False), repeat=len(patterns)):
        found = dict(zip(patterns, outcomes, strict=True))
        value: Terms = ()
        for others in case.others:
            matched = [one for key, one in others.patterns if found[key]]
            value = both(value, sum(matched, ()) if matched else others.rest)
        if not (keys and logic.cases(value)):
            continue
        if not patterns and any(replace(key, spare=False) == Case("string") for key in keys):
            yield None, value
            continue
        # llguidance would hold a named property to the schema of a pattern that it matches.
        searches = [*found.items(), *[(regexes.one_of(names), False)] * bool(names and value)]
        if some := [one for key in keys if (one := texts.key_pattern(key, searches)) is not None]:
            yield "|".join(some), value


def _counted(layout: Layout, least: int, most: int | None) -> Iterator[Layout]:
    """llguidance counts keys only where none is optional, and may repeat one that has no name."""
    optional = [
        name
        for name, value in layout.members.items()
        if name not in layout.required and objects.ABSENT[0] not in value
    ]
    if most is not None and not layout.further and most >= len(layout.required) + len(optional):
        most = None
    missing = max(0, least - len(layout.required))
    if most is None:
        for chosen in combinations(optional, min(missing, len(optional) + 1)):
            yield replace(layout, required=layout.required + chosen)
    fewest = max(0, missing - bool(layout.further))
    largest = missing - 1 if most is None else most - len(layout.required)
    for size in range(fewest, min(largest, len(optional)) + 1):
        for chosen in combinations(optional, size):
            members = layout.members | dict.fromkeys(set(optional) - set(chosen), objects.ABSENT)
            yield Layout(members, layout.required + chosen, layout.further, least, most)
