"""Keeps JSON's numbers to those that are read as they are written.

`1e999` is read as infinity, or not at all. `1e-999` is read as 0, and 0.99999999999999999 as 1,
which may be the very bounds that they were to stay clear of. llguidance has no setting for this.
Bounds in the schema would cure the first, but it then allows no exponent.
"""

import math
import re
from decimal import Decimal

from llguidance import LLMatcher, LLTokenizer

_CHARACTERS = b"0123456789.eE+-"
_NUMBER = re.compile(rb"\d++(?:\.\d++)?(?:[eE][+-]?\d{1,9})?")
_RISKY = re.compile(rb"\d[eE]|.{12}")  # What one more token could spoil.
_UNFINISHED = re.compile(rb"\d(\.|[eE][+-]?)\Z")
_LONGEST = 1024  # Of the text that is kept. A float's range ends well before.
_EXACT_DIGITS = 15


class Numbers:
    def __init__(self, tokenizer: LLTokenizer, texts: list[bytes]) -> None:
        self._tokenizer = tokenizer
        self._numeric = {
            token: text for token, text in enumerate(texts) if re.search(rb"\d|^[.eE+-]+$", text)
        }
        # Tokenizers keep digits apart from letters, and few together, so there are seldom any.
        self._unusual = {
            token: text
            for token, text in self._numeric.items()
            if re.search(rb"[eE][+-]?\d|\d{5}", text)
        }
        self._digits, *self._others = map(tokenizer.tokenize_bytes, (b"1" * 400, b"a", b'"'))

    def tail(self, before: bytes, tokens: list[int]) -> bytes:
        """The end of a text, as far as it could be a number's beginning. Or else its last byte."""
        text = before + self._tokenizer.decode_bytes(tokens[-_LONGEST:])
        return text[len(text.rstrip(_CHARACTERS)) :][-_LONGEST:] or text[-1:]

    def forbidden(self, tail: bytes, matcher: LLMatcher) -> list[int]:
        """The tokens that would have a number misread."""
        candidates = self._numeric if _RISKY.search(tail) else self._unusual
        if not (candidates and self._in_number(matcher)):
            return []
        return [token for token, text in candidates.items() if _is_misread(tail + text)]

    def _in_number(self, matcher: LLMatcher) -> bool:
        """And not in a string, such as a hash, where the same characters are harmless."""
        if any(matcher.validate_tokens(tokens) for tokens in self._others):
            return False
        return bool(matcher.validate_tokens(self._digits) == len(self._digits))


def _is_misread(text: bytes) -> bool:
    """Digits past a float's precision are no harm, unless they round to a rounder number."""
    if _UNFINISHED.search(text):  # Or it would be a dead end, with every digit forbidden.
        text += b"0"
    if not (number := _NUMBER.search(text)):
        return False
    if math.isinf(value := float(number[0])):
        return True
    read, written = Decimal(repr(value)), Decimal(number[0].decode())
    rounder = len(read.normalize().as_tuple().digits) < _EXACT_DIGITS
    return rounder and read != written and not number[0].isdigit()
