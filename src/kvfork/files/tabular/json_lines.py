"""JSON objects: one a line, or in an array."""

import json
import re
from collections.abc import Iterator
from itertools import chain, dropwhile

from kvfork.files.tabular.record import Lines, Record

_OPENING = re.compile(r"\s*\[\s*(?=[{\]]|$)")
_BETWEEN = re.compile(r"\s*(,?)\s*")


def looks_like_json(line: str) -> bool:
    """Also true of a line that has lost one end, which must not pass for a title."""
    line = line.strip()
    return bool(_OPENING.match(line)) or line.startswith("{") or line.endswith(("}", "}]"))


def read_json_lines(lines: Lines) -> Iterator[Record]:
    filled = dropwhile(lambda line: not line[1].strip(), lines)
    if not (first := next(filled, None)):
        return
    lines = chain([first], filled)
    if _OPENING.match(first[1]):
        rest = [first, *filled]
        lines = iter(rest)
        # Unless it is only the first line that is an array.
        if not (first[1].rstrip().endswith("]") and any(text.strip() for _, text in rest[1:])):
            yield from _read_array("".join(text for _, text in rest), first[0])
            return
    for number, line in lines:
        if line := line.strip():
            try:
                yield _record(number, json.loads(line), line)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                fault = f"line {number} is not valid JSON, one object a line ({cause})"
                yield Record(number, line, fault, text=line)


def _record(number: int, fields: object, text: str) -> Record:
    fault = None if isinstance(fields, dict) else f"line {number} is not a JSON object"
    return Record(number, fields, fault, text=text)


def _read_array(text: str, first_line: int) -> Iterator[Record]:
    """An item at a time, so that each knows its line. Nothing after a fault can be trusted."""
    decoder, number, counted = json.JSONDecoder(), first_line, 0
    opening = _OPENING.match(text)
    assert opening
    at, more = opening.end(), True
    while not text.startswith("]", at):
        number, counted = number + text.count("\n", counted, at), at
        try:
            if not more:
                raise ValueError("Expecting ',' or ']'")
            fields, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            line = first_line + text.count("\n", 0, getattr(error, "pos", at))
            cause = getattr(error, "msg", error)
            raise ValueError(f"line {line}: the JSON array is broken ({cause})") from None
        yield _record(number, fields, text[at:end])
        between = _BETWEEN.match(text, end)
        assert between
        at, more = between.end(), bool(between[1])
    if text[at + 1 :].strip():
        line = first_line + text.count("\n", 0, at)
        raise ValueError(f"line {line}: the JSON array ends, and the file goes on")
