"""The ways to write a string. Each reader starts past the opening quote, and passes on its text."""

import json
import re

from kvfork.text.replies.cursor import Cursor, Wait, Write

dumped = json.JSONEncoder(ensure_ascii=False).encode
_loaded = json.JSONDecoder(strict=False).decode  # Models write line breaks in strings.

_HEX = "[0-9a-fA-F]"
_NO_SURROGATE = f"(?![dD][89a-fA-F]){_HEX}{{4}}"
_UNICODE = rf"u{_NO_SURROGATE}|u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_LONGEST_ESCAPE = 12
_JSON_TEXT = re.compile(rf'(?:[^"\\]++|\\(?:["\\/bfnrt]|{_UNICODE}))*+')
_PYTHON_ESCAPE = re.compile(
    rf"\\({_UNICODE}|x{_HEX}{{2}}|U0000{_NO_SURROGATE}|U00(?:0[1-9a-fA-F]|10){_HEX}{{4}}"
    r"|[0-7]{3}|[0-7]{1,2}(?=[^0-7])|[^xuU0-7])"
)
_PYTHON_TEXT = {quote: re.compile(rf"[^{quote}\\]*") for quote in "'\""}
_LETTERS = dict(zip("abfnrtv\\/'\"", "\a\b\f\n\r\t\v\\/'\"", strict=True)) | {"\n": ""}


def json_string(text: Cursor, write: Write) -> Wait[None]:
    while True:
        piece = text.match(_JSON_TEXT)
        write(_loaded(f'"{piece}"') if "\\" in piece else piece)
        if text.is_at('"'):
            text.take(1)
            return
        if text.ended or text.unread >= _LONGEST_ESCAPE:
            raise ValueError("a string with a bad escape, or with no end")
        yield


def python_string(quote: str, text: Cursor, write: Write) -> Wait[None]:
    """Some templates escape nothing, so a quote ends it only where a value could end."""
    while True:
        write(text.match(_PYTHON_TEXT[quote[0]]))
        if escape := text.match(_PYTHON_ESCAPE):
            write(_unescaped(escape))
        elif not (text.ended or text.is_at(quote[0]) or text.unread >= _LONGEST_ESCAPE):
            yield
        elif (yield from text.skip(quote)):
            space = yield from text.space()
            if not text.unread or (yield from text.peek(*",:)]}")):
                return
            write(quote + space)
        elif text.unread:
            write(text.take(1))
        else:
            raise ValueError("a string with no end")


def raw_string(quote: str, text: Cursor, write: Write) -> Wait[None]:
    if not (yield from text.until((quote,), write)):
        raise ValueError("a string with no end")


def _unescaped(escape: str) -> str:
    kind = escape[1]
    if kind == "u":
        return str(_loaded(f'"{escape}"'))
    if kind in "xU":
        return chr(int(escape[2:], 16))
    return chr(int(escape[1:], 8)) if kind in "01234567" else _LETTERS.get(kind, escape)
