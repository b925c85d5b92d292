"""Plain numbers, which most answers are, and which need no algebra."""

import re
from fractions import Fraction
from functools import lru_cache

DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)"
MINUS = "\N{MINUS SIGN}\N{EN DASH}"
_PLACES = 6  # To which math-verify rounds a decimal.
_LONGEST = 200  # So that it fits a float.
_DECORATION = re.compile(r"\\?[$€£]|\\[!,]")
_PLAIN = re.compile(
    rf"([-+]?)(?:({DECIMAL}(?:[eE][-+]?\d\d?)?)|(\d+)/(\d+)|\\[dt]?frac\{{(\d+)\}}\{{(\d+)\}})\.?",
    re.ASCII,
)


@lru_cache(maxsize=4096)
def plain_number(answer: str) -> Fraction | None:
    """Equal for two answers just when they are one number. None if that takes math-verify."""
    text = re.sub(f"[{MINUS}]", "-", _DECORATION.sub("", answer)).replace("{,}", ",").strip()
    if len(text) > _LONGEST or not (match := _PLAIN.fullmatch(text)):
        return None
    sign, decimal, *parts = match.groups()
    if decimal:
        value = Fraction(sign + decimal.replace(",", ""))
        return round(value, _PLACES) or value  # A tiny number is not zero.
    top, bottom = map(int, filter(None, parts))
    if not bottom or top * 10**_PLACES % bottom:
        return None
    return Fraction(-top if sign == "-" else top, bottom)


def plain_percentage(answer: str) -> Fraction | None:
    """The 25 of "25%"."""
    return plain_number(answer[:-1].removesuffix("\\")) if answer.endswith("%") else None
