r"""Regular expressions whose classes match nothing that Python's `re` or JavaScript would not.

Engines differ over \d, \w and \s beyond ASCII. So a class that is asked for is ASCII, and one that
is ruled out is ruled out in all of Unicode.
"""

import re

MAX_PATTERN_CHARACTERS = 10_000

_NARROW = {"d": "0-9", "w": "0-9A-Za-z_", "s": r"\x20\t\n\r\f\v"}
_WIDE = {"d": r"\p{Nd}", "w": r"\p{L}\p{N}_", "s": r"\p{White_Space}\x1c-\x1f\x{feff}"}
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_CLASS_OR_ESCAPE = re.compile(r"\[\^?+\]?+(?:\\.|\[:\w+:\]|[^\]\\])*+\]?|\\.", re.DOTALL)


def check_length(pattern: str) -> None:
    if (length := len(pattern)) > MAX_PATTERN_CHARACTERS:
        raise ValueError(
            f"a pattern has {length:,} characters, and the limit is {MAX_PATTERN_CHARACTERS:,}"
        )


def narrowed(pattern: str) -> str:
    check_length(pattern)
    return _CLASS_OR_ESCAPE.sub(lambda found: _narrow(found[0]), pattern)


def with_last_line_break(pattern: str) -> str:
    """Python's `$` also matches before one."""
    pairs = zip(pattern, outline(pattern), strict=True)
    return "".join(r"\n?$" if mark == "$" else character for character, mark in pairs)


def outline(pattern: str) -> str:
    """With its classes and escapes blanked out, so that every bracket and bar is an operator."""
    return _CLASS_OR_ESCAPE.sub(lambda found: "_" * len(found[0]), pattern)


def _narrow(piece: str) -> str:
    def spell(escape: re.Match[str]) -> str:
        letter, negated = escape[1].lower(), escape[1].isupper()
        if letter not in _NARROW:
            return escape[0]
        members = (_NARROW if negated == piece.startswith("[^") else _WIDE)[letter]
        return f"[^{members}]" if negated else f"[{members}]"

    return _ESCAPE.sub(spell, piece)
