"""JSON Lines: one object a line."""

import json
from collections.abc import Iterator

from kvfork.tabular.record import Lines, Record


def looks_like_json(line: str) -> bool:
    """Also true of a line that has lost one end, which must not pass for a title."""
    line = line.strip()
    return line == "[" or line.startswith("{") or line.endswith(("}", "}]"))


def read_json_lines(lines: Lines) -> Iterator[Record]:
    for number, line in lines:
        if not (line := line.strip()):
            continue
        fault: str | None
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            fields, fault = line, f"line {number} is not valid JSON, one object a line ({cause})"
        else:
            fault = None if isinstance(fields, dict) else f"line {number} is not a JSON object"
        yield Record(number, fields, fault, text=line)
