"""The characters that a class of a regular expression matches, as ranges of code points.

Engines differ beyond ASCII. So a class is read as *narrow*, for what all of them match, or as
*wide*, for what any of them may.
"""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any

Ranges = tuple[tuple[int, int], ...]  # Each is half open.

END = 0x110000
ALL: Ranges = ((0, END),)
_SURROGATES = (0xD800, 0xE000)
_ASCII = {"DIGIT": "09", "WORD": "09AZ__az", "SPACE": "\t\r  "}  # The first and last of each range.
_OTHER_SPACES = (
    "\x1c\x1f\x85\x85\xa0\xa0\u1680\u1680\u2000\u200a\u2028\u2029\u202f\u202f\u205f\u205f"
    "\u3000\u3000\ufeff\ufeff"
)


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    kept: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if kept and start <= kept[-1][1]:
            kept[-1] = kept[-1][0], max(end, kept[-1][1])
        else:
            kept.append((start, end))
    return tuple(kept)


def complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    edges = [0, *(edge for pair in merged(ranges) for edge in pair), END]
    return tuple((a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b)


def ranges_of(code: str, value: Any, wide: bool) -> Ranges:
    """Of one item from Python's parser of regular expressions."""
    match code:
        case "LITERAL":
            return ((value, value + 1),)
        case "NOT_LITERAL":
            return complement([(value, value + 1)])
        case "RANGE":
            return ((value[0], value[1] + 1),)
        case "ANY":
            return complement(_pairs("\n\n" if wide else "\n\n\r\r\u2028\u2029"))
        case "CATEGORY":
            name, negated = str(value).rpartition("_")[2], "NOT" in str(value)
            return complement(_category(name, not wide)) if negated else _category(name, wide)
        case "IN":
            negated = str(value[0][0]) == "NEGATE"
            parts = (ranges_of(str(one), what, wide != negated) for one, what in value[negated:])
            return (complement if negated else merged)(pair for part in parts for pair in part)
    raise ValueError("it has a back-reference, or a group that never gives back")


def spelt(ranges: Iterable[tuple[int, int]]) -> str:
    """As Rust's `regex` reads it. Empty if there are only surrogates, which no text has."""
    outside = complement([*ranges, _SURROGATES])
    inside = complement([*outside, _SURROGATES])
    if not (inside and outside):
        return "(?s:.)" if inside else ""
    if len(inside) == 1 and inside[0][1] - inside[0][0] == 1:
        return _listed(inside)
    return min(f"[{_listed(inside)}]", f"[^{_listed(outside)}]", key=len)


def _listed(ranges: Ranges) -> str:
    def one(point: int) -> str:
        return chr(point) if point < 128 and chr(point).isalnum() else f"\\x{{{point:x}}}"

    return "".join(one(a) if b - a == 1 else f"{one(a)}-{one(b - 1)}" for a, b in ranges)


def _pairs(text: str) -> Ranges:
    return tuple((ord(a), ord(b) + 1) for a, b in zip(text[::2], text[1::2], strict=True))


@cache
def _category(name: str, wide: bool) -> Ranges:
    if not wide:
        return _pairs(_ASCII[name])
    if name == "DIGIT":  # Unicode has none past its first two planes.
        return tuple(run.span() for run in re.finditer(r"\d+", "".join(map(chr, range(0x20000)))))
    beyond = _pairs(_OTHER_SPACES) if name == "SPACE" else ((128, END),)
    return merged(_pairs(_ASCII[name]) + beyond)
