r"""Keeps `\u` and `\/` out of the further keys of an open object.

llguidance tells such a key from the schema's names and patterns by its spelling. So "\u0061" would
pass, and then be read as "a", with a value that need not fit. It has no setting for keys alone.
"""

import re
from collections.abc import Iterator

import numpy as np
from llguidance import LLMatcher

from kvfork.structured.masks import Mask, mask_of
from kvfork.structured.spellings import Spellings

_LETTERS = (b"u", b"/")
_BACKSLASH = re.compile(rb"\\(?=[u/])")


class Escapes:
    """A `tail` is the end of the text that the parser has taken."""

    def __init__(self, spellings: Spellings) -> None:
        self._spellings, texts = spellings, list(enumerate(spellings.texts))
        self._holding = np.array([t for t, text in texts if _BACKSLASH.search(text)], np.uint32)
        self._words, self._bits = self._holding >> 5, 1 << (self._holding & 31)
        ending = (token for token, text in texts if text.startswith(_LETTERS))
        self._ending = mask_of(ending, spellings.vocab)

    def allowed(self, parser: LLMatcher, tail: bytes, mask: Mask) -> Mask:
        if tail.endswith(b"\\") and self._is_in_key(parser, b""):
            mask = mask & ~self._ending
        texts, doubtful = self._spellings.texts, self._holding[mask[self._words] & self._bits > 0]
        pairs = [(head, t) for t in doubtful.tolist() for head in _heads(b"", texts[t])]
        in_key = {head for head in dict(pairs) if self._is_in_key(parser, head)}
        if not in_key:
            return mask
        return mask & ~mask_of((t for head, t in pairs if head in in_key), self._spellings.vocab)

    def leading_allowed(self, parser: LLMatcher, tail: bytes, tokens: list[int]) -> list[int]:
        """Those before the first that `allowed` would rule out. The parser stays as it is."""
        done = 0
        for at, token in enumerate(tokens):
            text = self._spellings.texts[token]
            for head in _heads(tail, text):
                parser = parser.deep_copy()
                done += parser.try_consume_tokens(tokens[done:at])
                if done < at or self._is_in_key(parser, head):
                    return tokens[:at]
            tail = text
        return tokens

    def _is_in_key(self, parser: LLMatcher, head: bytes) -> bool:
        """Other JSON escapes only control characters so, and free text takes any letter."""
        takes = self._spellings.takes
        return takes(parser, head + b"uD83d\\udE00") and not takes(parser, head + b"q")


def _heads(tail: bytes, text: bytes) -> Iterator[bytes]:
    """The beginnings of the text after which it may have such an escape's letter."""
    before = tail[-1:]
    return (text[: found.end() - len(before)] for found in _BACKSLASH.finditer(before + text))
