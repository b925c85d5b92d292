"""Keeps an array with "uniqueItems" from repeating an item, which no grammar can.

The parser does not tell which array it is in. So a second one follows the same text in a *marked*
grammar, where an array that no other JSON allows may stand in for each such array. At every `[`,
it is asked whether that array could have come instead. From there on, the items are read here.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher

from kvfork.structured.masks import Mask, flags_of, mask_of
from kvfork.structured.spellings import Spellings

# An alternative beside each such array. Nothing fits it, until `marked` replaces it.
PLACEHOLDER = {"title": "a set may begin here", "allOf": [False]}
# llguidance writes this character as it is only in a name from the schema, and otherwise escaped.
_MARK, _NO_MARK = b'[{"\x7fset"', b'[{"\x7fnot"'
_STAND_IN = {"const": [{"\x7fset": None}]}
_MAX_PROBES = 20_000  # For one mask. Past that, a dead end shows only when a sample reaches it.

_QUOTE, _ESCAPE, _OPEN = b'"\\['
_SPACE = b" \t\n\r"
_BETWEEN_STRINGS = b'"]}1234567890-[{,:.truefalsn'
_IN_STRINGS = bytes([*range(0x61, 0x7F), *range(0x20, 0x61), *range(0x80, 0xF5)])
_NOT_ONLY_DIGITS = re.compile(rb"\A-?\d+[.eE]|\A-0?\Z")
_NO_NEW_NUMBER = re.compile(rb"[\d.-]+(?:[eE].*|\.\d*0{8})")


def marked(grammar: str) -> str | None:
    """Of llguidance's JSON of grammars, in which schemas are text. None if it has no sets."""
    old, new = (json.dumps(json.dumps(one))[1:-1] for one in (PLACEHOLDER, _STAND_IN))
    return grammar.replace(old, new) if old in grammar else None


class _Array(NamedTuple):
    """One that is open, as far as it has been read."""

    values: frozenset[str] = frozenset()
    texts: tuple[bytes, ...] = ()  # Without whitespace, as is the `item` that has begun.
    item: bytes = b""
    depth: int = 0  # Within the item. -1 once the array is closed.
    quoted: bool = False
    escaped: bool = False

    def after(self, byte: int) -> "_Array | None":
        """None if that ends an item which it had already."""
        values, texts, item, depth, quoted, escaped = self
        if quoted:
            quoted, escaped = escaped or byte != _QUOTE, not escaped and byte == _ESCAPE
        elif not depth and (byte in _SPACE or byte in b",]"):
            if item:
                if (value := _value(item)) is None or value in values:
                    return None
                values, texts = values | {value}, (*texts, item)
            return _Array(values, texts, depth=-(byte in b"]"))
        elif byte in _SPACE:
            return self
        else:
            quoted, depth = byte == _QUOTE, depth + (byte in b"[{") - (byte in b"]}")
        return _Array(values, texts, item + bytes([byte]), depth, quoted, escaped)

    @property
    def begins_again(self) -> bool:
        return any(text.startswith(self.item) for text in self.texts)

    @property
    def has_again(self) -> bool:
        """The item so far is an earlier one, perhaps spelt otherwise: 1.0 for 1."""
        if self.depth or self.quoted or not self.values:
            return False
        return _value(re.sub(rb"(?<=\d)(\.|[eE][+-]?)\Z", b"", self.item)) in self.values


Arrays = tuple[_Array, ...]  # The outermost first.


class Suspects:
    """The tokens that might repeat an item."""

    def __init__(self, spellings: Spellings) -> None:
        self.spellings, self._longest = spellings, max(map(len, spellings.texts))
        self._tokens = defaultdict[bytes, list[int]](list)
        for token, text in enumerate(spellings.texts):
            self._tokens[text].append(token)
        self.with_items = spellings.matching(rb'(?s).*\[.*["\d\]}el]\s*,.*')
        self._unquoted, self._digits = map(spellings.matching, (rb'[^"]*', rb" ?\d+"))

    def plain(self, array: _Array) -> Mask:
        """Tokens that only lengthen its item, and cannot make it another spelling of one."""
        if array.quoted:
            return self._unquoted
        whole = not any(map(_NOT_ONLY_DIGITS.search, (array.item, *array.texts)))
        return self._digits if whole else mask_of((), self.spellings.vocab)

    def repeating(self, arrays: Arrays) -> Mask:
        """Tokens with which an item goes on as an earlier one did."""
        rests = {t[len(a.item) :] for a in arrays for t in a.texts if t.startswith(a.item)}
        starts = {rest[:n] for rest in rests for n in range(1, min(len(rest), self._longest) + 1)}
        texts = (space + start for start in starts for space in (b"", b" "))
        tokens = (token for text in texts for token in self._tokens.get(text, ()))
        return mask_of(tokens, self.spellings.vocab)


class Sets:
    """Where a text stands. It never changes, and its parser is only copied."""

    def __init__(self, suspects: Suspects, parser: LLMatcher, arrays: Arrays = ()) -> None:
        self._suspects, self._spellings = suspects, suspects.spellings
        self._marked, self._arrays = parser, arrays

    def follow(self, parser: LLMatcher, tokens: Sequence[int]) -> tuple[int, "Sets"]:
        """Has the parser take tokens, up to one that repeats an item or leaves no other way."""
        marked, arrays, taken = self._marked.deep_copy(), self._arrays, 0
        for token in tokens:
            search = _Search(self._spellings, parser, marked)
            after = search.after(arrays, self._spellings.texts[token])
            if after is None or not parser.try_consume_tokens([token]):
                break
            if not marked.try_consume_tokens([token]):
                raise ValueError('the grammar is too complex to follow beside its "uniqueItems"')
            arrays, taken = after, taken + 1
        return taken, Sets(self._suspects, marked, arrays)

    def allowed(self, parser: LLMatcher, mask: Mask) -> Mask:
        """Those of the mask that `follow` takes."""
        suspects, spellings, arrays = self._suspects, self._spellings, self._arrays
        doubtful = mask & suspects.with_items
        if arrays:
            doubtful = mask & (~suspects.plain(arrays[-1]) | suspects.repeating(arrays))
        if not doubtful.any():
            return mask
        search = _Search(spellings, parser, self._marked)
        tokens = np.flatnonzero(flags_of(doubtful, len(spellings.texts))).tolist()
        forbidden = (t for t in tokens if search.after(arrays, spellings.texts[t]) is None)
        return mask & ~mask_of(forbidden, 32 * len(mask))


class _Search:
    """Tries texts after the one that the parsers have taken."""

    def __init__(self, spellings: Spellings, parser: LLMatcher, marked: LLMatcher) -> None:
        self._spellings, self._parser, self._marked = spellings, parser, marked
        self._dead, self._probes = set[Arrays](), 0

    def after(self, arrays: Arrays, text: bytes) -> Arrays | None:
        """None if the text repeats an item, or if whatever may follow it does."""
        found = self._read(arrays, text, 0) if arrays or _OPEN in text else arrays
        return found if found is not None and self._can_go_on(found, text) else None

    def _read(self, arrays: Arrays, text: bytes, start: int) -> Arrays | None:
        for at in range(start, len(text)):
            moved = []
            for array in arrays:
                if (after := array.after(text[at])) is None:
                    return None
                moved += [after] * (after.depth >= 0)
            if text[at] == _OPEN and self._begins_set(text[:at]):
                moved.append(_Array())
            arrays = tuple(moved)
        return arrays

    def _begins_set(self, before: bytes) -> bool:
        """Free text would take both marks. Once that takes the `[`, llguidance reads no JSON."""
        takes, marked = self._spellings.takes, self._marked
        return takes(marked, before + _MARK) and not takes(marked, before + _NO_MARK)

    def _can_go_on(self, arrays: Arrays, text: bytes) -> bool:
        """Search, depth first, for bytes after which every open item is a new one."""
        path = [(arrays, iter([(arrays, text)]))]
        while path and self._probes < _MAX_PROBES:
            if (step := next(path[-1][1], None)) is None:
                self._dead.add(path.pop()[0])
            elif not any(array.begins_again or array.has_again for array in step[0]):
                return True
            elif step[0] not in self._dead:
                path.append((step[0], self._steps(*step)))
        return bool(path)

    def _steps(self, arrays: Arrays, text: bytes) -> Iterator[tuple[Arrays, bytes]]:
        last = arrays[-1]
        if last.has_again and not last.begins_again and _NO_NEW_NUMBER.fullmatch(last.item):
            return  # It could go on for ever, as 0e111 or 1.000 can.
        for more in self._next_bytes(text, last.quoted):
            if (found := self._read(arrays, text + more, len(text))) is not None:
                yield found, text + more

    def _next_bytes(self, text: bytes, quoted: bool) -> Iterator[bytes]:
        for at, byte in enumerate(_IN_STRINGS if quoted else _BETWEEN_STRINGS):
            self._probes += 1
            if self._spellings.takes(self._parser, text + bytes([byte])):
                yield bytes([byte])
            elif quoted and not at and (forced := self._spellings.forced(self._parser, text)):
                yield forced  # It is no free text, and may be the rest of a listed one.
                return


def _value(item: bytes) -> str | None:
    """The same for items that are equal. None if it cannot be read."""

    def number(text: str) -> float:
        return int(value) if (value := float(text)).is_integer() else value

    try:
        return json.dumps(json.loads(item, parse_float=number), sort_keys=True)
    except (ValueError, RecursionError):
        return None
