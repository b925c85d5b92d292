"""A value in a model's notation, copied as it arrives into the text that `json.dumps` gives."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvfork.text.replies.cursor import Cursor, Wait, Write
from kvfork.text.replies.strings import dumped, json_string, python_string, raw_string
from kvfork.text.tools import load_json

StringReader = Callable[[Cursor, Write], Wait[None]]

_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_MAX_DEPTH = 400  # Python's own JSON recurses.
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r'[^{}\[\],:"<]*')
_JSON_WORDS = {word: word for word in ("true", "false", "null")}
_PYTHON_WORDS = _JSON_WORDS | {"True": "true", "False": "false", "None": "null"}
_PYTHON_NUMBER = re.compile(r"[+-]?(?:(0|[1-9][0-9_]*+)|(?=.*[.eE])[0-9_.eE+-]++)")


@dataclass(frozen=True)
class Notation:
    # By its opening quote, what passes on the rest of a string. Longer quotes come first.
    strings: Mapping[str, StringReader]
    words: Mapping[str, str]
    bare_keys: bool = False
    python: bool = False  # It has tuples, trailing commas, and more ways to write a number.


JSON = Notation({'"': json_string}, _JSON_WORDS)
PYTHON = Notation(
    {quote: partial(python_string, quote) for quote in ('"""', "'''", '"', "'")},
    _PYTHON_WORDS,
    bare_keys=True,
    python=True,
)


def quoted_by(quote: str) -> Notation:
    """JSON with bare keys, and with a marker around strings in which nothing is escaped."""
    strings: dict[str, StringReader] = {quote: partial(raw_string, quote), **JSON.strings}
    return Notation(strings, _JSON_WORDS | {"None": "null"}, bare_keys=True)


def copy_value(text: Cursor, notation: Notation, write: Write, *, close: bool = True) -> Wait[None]:
    """Unless it is to `close`, the outermost closing bracket is read and not written."""
    closers: list[str] = []
    openings = (*notation.strings, *("{[(" if notation.python else "{["))
    while True:
        yield from text.space()
        opening = yield from text.skip(*openings)
        if opening in _CLOSERS:
            closers.append(_CLOSERS[opening])
            if len(closers) > _MAX_DEPTH:
                raise ValueError("it is nested too deeply")
            write("{" if opening == "{" else "[")
            yield from text.space()
            more = not text.is_at(closers[-1])
        else:
            yield from _scalar(text, notation, opening, write)
            more = False
        while closers and not more:
            if (yield from text.expect(",", closers[-1])) == ",":
                yield from text.space()
                if more := not (notation.python and text.is_at(closers[-1])):
                    write(", ")
            else:
                closer = closers.pop()
                if closers or close:
                    write("}" if closer == "}" else "]")
        if not closers:
            return
        if closers[-1] == "}":
            write(f"{dumped((yield from read_key(text, notation)))}: ")


def read_key(text: Cursor, notation: Notation) -> Wait[str]:
    """With its colon."""
    pieces: list[str] = []
    yield from text.space()
    if quote := (yield from text.skip(*notation.strings)):
        yield from notation.strings[quote](text, pieces.append)
    elif notation.bare_keys and (bare := (yield from text.run(_BARE_KEY))):
        pieces.append(bare.strip())
    else:
        raise ValueError("no key")
    yield from text.expect(":")
    return "".join(pieces)


def read_value(text: Cursor, notation: Notation) -> Wait[Any]:
    pieces: list[str] = []
    yield from copy_value(text, notation, pieces.append)
    return load_json("".join(pieces))


def value_of(whole: str) -> Any:
    """Templates print some values as JSON, and others as Python does."""
    try:
        return load_json(whole)
    except ValueError:
        text, pieces = Cursor(), list[str]()
    text.add(whole.strip(), ended=True)
    next(copy_value(text, PYTHON, pieces.append), None)
    if text.unread:
        raise ValueError("more than a value")
    return load_json("".join(pieces))


def _scalar(text: Cursor, notation: Notation, quote: str, write: Write) -> Wait[None]:
    if quote:
        write('"')
        yield from notation.strings[quote](text, lambda piece: write(dumped(piece)[1:-1]))
        write('"')
    else:
        word = yield from text.run(_WORD)
        write(notation.words.get(word) or json.dumps(_number(word, notation), allow_nan=False))


def _number(word: str, notation: Notation) -> Any:
    if notation.python and (number := _PYTHON_NUMBER.fullmatch(word)):
        return int(word) if number[1] else float(word)
    return json.loads(word)
