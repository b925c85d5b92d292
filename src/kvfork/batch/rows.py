"""The input's rows: numbered records, each with its prompt."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvfork.batch.records import Record, fold, read_records

PROMPT_FIELDS = ("messages", "prompt", "question")


@dataclass(frozen=True)
class PromptRow:
    index: int
    fields: Any
    prompt: Any = None  # Text, token ids or messages.
    error: str | None = None


@dataclass(frozen=True)
class InputSummary:
    rows: int
    digest: str  # Of the records, so the same for a file saved again with other line ends.


def read_rows(path: Path, prompt_field: str | None) -> Iterator[PromptRow]:
    names = PROMPT_FIELDS if prompt_field is None else (prompt_field,)
    for index, record in enumerate(read_records(path, names)):
        try:
            yield PromptRow(index, record.fields, _prompt(record, names))
        except ValueError as error:
            yield PromptRow(index, record.fields, error=str(error))


def check_input(path: Path, prompt_field: str | None) -> InputSummary:
    """Read the input once through, so that a wrong file is refused before any work is done."""
    digest, rows, usable, first_error = hashlib.sha256(), 0, False, None
    for row in read_rows(path, prompt_field):
        digest.update(json.dumps(row.fields, sort_keys=True).encode() + b"\n")
        rows, usable, first_error = rows + 1, usable or not row.error, first_error or row.error
    if not rows:
        raise ValueError(f"{path} has no rows")
    if not usable:
        raise ValueError(f"{path} has no row with a prompt; in the first, {first_error}")
    return InputSummary(rows, digest.hexdigest()[:16])


def _prompt(record: Record, names: tuple[str, ...]) -> Any:
    if record.error:
        raise ValueError(record.error)
    fields = {fold(name): value for name, value in record.fields.items()} | record.fields
    present = [name if name in fields else fold(name) for name in names]
    present = [name for name in present if name in fields]
    if not present:
        raise ValueError(
            f"no field is named {' or '.join(map(repr, names))}: choose one of "
            f"{list(record.fields)[:20]} with --prompt-field"
        )
    for name in present:
        value = fields[name]
        if isinstance(value, str) and value.strip():
            return _messages(value) if fold(name) == "messages" else _text(name, value)
        if isinstance(value, list) and value:
            return value
        if not isinstance(value, str | list | None):
            kind = type(value).__name__
            raise ValueError(f"{name!r} must be text, token ids or messages, not {kind}")
    raise ValueError(f"{present[0]!r} is empty")


def _text(name: str, value: str) -> str:
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{name!r} is not UTF-8 text") from None
    return value


def _messages(cell: str) -> list[Any]:
    """A table's cell holds them as JSON."""
    try:
        messages = json.loads(cell)
    except (ValueError, RecursionError):
        messages = None
    if not isinstance(messages, list):
        raise ValueError("'messages' must be a JSON list of messages")
    return messages
