"""The keywords of numbers, made safe for llguidance."""

import math
from collections.abc import Collection
from fractions import Fraction
from typing import Any

_EXACT = 2**53 - 1  # The compiler holds numbers as float64.
_COUNTS = ("maxItems", "maxLength", "maxProperties", "minItems", "minLength", "minProperties")
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
EXCLUSIVE = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}
_NEAR_ZERO = 1e-18  # The compiler writes a bound out in digits, so not the very next float.


def tighten_numbers(node: dict[str, Any]) -> None:
    for keyword in _COUNTS:
        if isinstance(count := node.get(keyword), float) and count.is_integer():
            node[keyword] = int(count)
    if "multipleOf" in node:  # Or its digits could run on to where no float is, and find no end.
        node.setdefault("minimum", -_EXACT)
        node.setdefault("maximum", _EXACT)
    for keyword, outwards in _BOUNDS.items():
        if isinstance(bound := node.get(keyword), int | float) and bound * outwards > _EXACT:
            node[keyword] = _EXACT * outwards
    for keyword in ("const", "enum", "multipleOf", *_BOUNDS):
        if _is_inexact(node.get(keyword)):
            raise ValueError(f'the schema\'s "{keyword}" cannot be enforced from 2**53 on')
    if isinstance(step := node.get("multipleOf"), float) and not is_exact_step(step):
        raise ValueError(
            f'the schema\'s "multipleOf" cannot be enforced for {step}, which is inexact in binary'
        )


def is_exact_step(step: float) -> bool:
    """In floats 0.6 is no multiple of 0.1, and that is how validators reckon."""
    return Fraction(step) == Fraction(str(step))


def _is_inexact(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_inexact, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) > _EXACT


def exclude_whole_bounds(nodes: Collection[dict[str, Any]]) -> None:
    """llguidance draws the 0 of (0, 0.5], and any such bound whose range ends within the same unit.

    The two ends may meet only through "allOf" or "$ref", so all of a schema's are compared.
    """
    nearest: dict[tuple[int, int], float] = {}  # By a whole number, and its side of the range.
    for node in nodes:
        for keyword, outwards in _BOUNDS.items():
            if isinstance(end := node.get(keyword), float) and end % 1 and end * outwards > 0:
                key = math.trunc(end), -outwards
                nearest[key] = min(abs(end), nearest.get(key, math.inf))
    for node in nodes:
        for exclusive, inclusive in EXCLUSIVE.items():
            keyword = inclusive if node.get(exclusive) is True else exclusive
            bound, outwards = node.get(keyword), _BOUNDS[keyword]
            if type(bound) in (int, float) and (key := (node[keyword], outwards)) in nearest:
                near = min(_NEAR_ZERO, nearest[key] / 1000) * -outwards
                node[keyword] = math.nextafter(bound, -outwards * math.inf) if bound else near
