"""The fields of a row, beside its prompt, that mean what they do in a request to the server."""

import json
from collections.abc import Mapping
from typing import Any

_NAMES = ("tools", "tool_choice", "parallel_tool_calls", "response_format", "structured_outputs")
_MAY_BE_NULL = ("const", "default")


def request_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Those that ask for something."""
    given = {name: as_data(name, fields.get(name)) for name in _NAMES}
    return {name: value for name, value in given.items() if value not in (None, "", [], {})}


def as_data(name: str, value: Any) -> Any:
    """What a field would be in JSON Lines, whichever format it comes from."""
    try:
        return _without_nulls(_cell(name, value))
    except RecursionError:
        raise ValueError(f"{name!r} is nested too deeply") from None


def _cell(name: str, value: Any) -> Any:
    """A table's cell holds JSON, or one word."""
    if not isinstance(value, str):
        return value
    if not (value := value.strip()).startswith(("[", "{")):
        return {"true": True, "false": False, "null": None}.get(value.lower(), value)
    try:
        return json.loads(value)
    except ValueError as error:
        raise ValueError(f"{name!r} is not JSON: {error}") from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all rows' objects."""
    if isinstance(value, list):
        return list(map(_without_nulls, value))
    if not isinstance(value, dict):
        return value
    kept = (name for name in value if value[name] is not None or name in _MAY_BE_NULL)
    return {name: _without_nulls(value[name]) for name in kept}
