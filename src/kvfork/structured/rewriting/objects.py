"""The keywords of objects."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from kvfork.structured.rewriting.case import Case, Others, Terms, both, terms
from kvfork.structured.rewriting.texts import Texts
from kvfork.structured.schema import Schema

ABSENT = terms(False)


def names_of(case: Case) -> list[str]:
    return list(dict.fromkeys([*(name for name, _ in case.members), *case.required]))


def value_of(case: Case, name: str, texts: Texts) -> Terms:
    """Where engines differ over whether a name matches, its value fits either way."""
    texts.budget.spend(1 + len(case.members) // 64 + len(case.others))
    found = dict(case.members).get(name, ())
    for named, patterns, rest in case.others:
        for pattern, value in patterns:
            found += () if texts.surely(name, pattern, found=False) else value
        if name not in named and not any(texts.surely(name, one, True) for one, _ in patterns):
            found += rest
    return both(found, ())


def with_members(case: Case, members: Mapping[str, Terms]) -> Case:
    merged = dict(case.members)
    merged |= {name: both(merged.get(name, ()), value) for name, value in members.items()}
    return replace(case, members=tuple(merged.items()))


def requiring(case: Case, *names: str) -> Case:
    return replace(case, required=tuple(dict.fromkeys(case.required + names)))


def without(case: Case, name: str, texts: Texts) -> list[Case]:
    if name in case.required:
        return []
    return [
        case if ABSENT[0] in value_of(case, name, texts) else with_members(case, {name: ABSENT})
    ]


def dependencies(node: Schema) -> list[tuple[str, Any]]:
    """Each name, and the schema that an object with that key must fit."""
    keywords = ("dependencies", "dependentRequired", "dependentSchemas")
    pairs = [pair for keyword in keywords for pair in node.get(keyword, {}).items()]
    return [(name, {"required": one} if isinstance(one, list) else one) for name, one in pairs]


def fit(case: Case, node: Schema) -> Case:
    members = {name: terms(one) for name, one in node.get("properties", {}).items()}
    patterns = tuple((key, terms(one)) for key, one in node.get("patternProperties", {}).items())
    case = requiring(with_members(case, members), *node.get("required", ()))
    tag = node.get("discriminator")  # Pydantic needs a union's tag, even one that has a default.
    if isinstance(tag, dict) and isinstance(tag.get("propertyName"), str) and "oneOf" in node:
        case = requiring(case, tag["propertyName"])
    rest = terms(node.get("additionalProperties", True))
    everything = [...] * ("additionalProperties" in node)
    return replace(
        _with_others(case, Others(frozenset(members), patterns, rest)),
        keys=both(case.keys, terms(node.get("propertyNames", True))),
        evaluated=case.evaluated.union(members, [(key,) for key, _ in patterns], everything),
    )


def fit_unevaluated(case: Case, node: Any) -> Case:
    if ... not in case.evaluated:
        named = frozenset(one for one in case.evaluated if isinstance(one, str))
        patterns = tuple((one[0], ()) for one in sorted(case.evaluated - named))
        case = _with_others(case, Others(named, patterns, terms(node)))
    return replace(case, evaluated=frozenset([...]))


def wrong_values(case: Case, node: Schema, texts: Texts) -> Iterator[tuple[str, Terms]]:
    """Keys, each with values that would break the node. Only keys with a name are tried."""
    properties, patterns = node.get("properties", {}), node.get("patternProperties", {})
    yield from ((name, terms(one, False)) for name, one in properties.items())
    for name in names_of(case):
        yield from (
            (name, terms(one, False))
            for pattern, one in patterns.items()
            if texts.surely(name, pattern, found=True)
        )
        is_other = name not in properties and all(texts.surely(name, p, False) for p in patterns)
        if is_other and "additionalProperties" in node:
            yield name, terms(node["additionalProperties"], False)


def gaps(case: Case, node: Schema) -> list[Case]:
    """The ways to break it that need a key with no name."""
    keywords = "additionalProperties", "patternProperties", "propertyNames", "unevaluatedProperties"
    return [case.negating(key) for key in keywords if node.get(key, True) not in (True, {})]


def _with_others(case: Case, others: Others) -> Case:
    if others in case.others or not (others.patterns or others.rest):
        return case
    return replace(case, others=(*case.others, others))
