"""An input record as a job's output repeats it: in values that JSON can hold."""

import base64
import math
from datetime import date, time
from typing import Any

from kvfork.files.tabular import Record


def echoed(record: Record) -> Record:
    """A line of JSON that cannot be repeated as it was meant becomes its text and an error."""
    try:
        (record.text or "").encode()
        return record._replace(fields=_plain(record.fields))
    except UnicodeEncodeError:
        cause = "is not UTF-8 text"
    except RecursionError:
        cause = "is nested too deeply"
    return record._replace(fields=record.text, error=f"line {record.line} {cause}")


def _plain(value: Any) -> Any:
    match value:
        case float():
            return value if math.isfinite(value) else None
        case None | str() | int():
            return value
        case dict():
            return {name: _plain(item) for name, item in value.items()}
        case list() | tuple():
            return [_plain(item) for item in value]
        case bytes():
            return base64.b64encode(value).decode()
        case date() | time():
            return value.isoformat()
    return str(value)
