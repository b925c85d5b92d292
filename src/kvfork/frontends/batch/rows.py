"""The input's rows: numbered records, each with its prompt."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvfork.arguments.names import suggestion
from kvfork.files.tabular import Header, NoHeaderError, Record, read_records, text_format_of
from kvfork.frontends.batch.echo import echoed
from kvfork.frontends.batch.fields import as_data, request_fields
from kvfork.frontends.batch.sharegpt import from_sharegpt, is_sharegpt

PROMPT_FIELDS = ("messages", "prompt", "question", "conversations")


@dataclass(frozen=True)
class PromptRow:
    index: int
    fields: Any
    prompt: Any = None  # Text, token ids or messages.
    error: str | None = None
    request: dict[str, Any] = field(default_factory=dict)
    line: int | None = None


@dataclass(frozen=True)
class InputSummary:
    rows: int
    digest: str  # Of the records, so the same for a file saved again with other line ends.
    ambiguity: str | None  # Why its answers could not be told apart.


def read_rows(path: Path, prompt_field: str | None) -> Iterator[PromptRow]:
    names = PROMPT_FIELDS if prompt_field is None else (prompt_field,)
    for index, record in enumerate(_records(path, names)):
        try:
            if record.error:
                raise ValueError(record.error)
            if request := _openai_request(_folded(record), names):
                yield PromptRow(index, record.fields, request=request, line=record.line)
                continue
            prompt, request = _prompt(record, names), request_fields(_folded(record))
            yield PromptRow(index, record.fields, prompt, request=request)
        except ValueError as error:
            known = {} if record.error else {"custom_id": _folded(record).get("custom_id")}
            yield PromptRow(index, record.fields, None, str(error), known, record.line)


def check_input(path: Path, prompt_field: str | None) -> InputSummary:
    """Read the input once through, so that a wrong file is refused before any work is done."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file, and a job reads its input twice")
    digest, rows, usable, first_error = hashlib.sha256(), 0, False, None
    firsts, ambiguity = dict[str, str](), None
    for row in read_rows(path, prompt_field):
        if (custom_id := row.request.get("custom_id")) is not None:
            here = f"row {row.index}" + (f" (line {row.line})" if row.line else "")
            if (first := firsts.setdefault(repr(custom_id), here)) != here and not ambiguity:
                ambiguity = f"{path} has the custom_id {custom_id!r:.200} in {first} and in {here}"
        digest.update(json.dumps(row.fields, sort_keys=True).encode() + b"\n")
        rows, usable, first_error = rows + 1, usable or not row.error, first_error or row.error
    if not rows:
        raise ValueError(f"{path} has no rows")
    if not usable:
        raise ValueError(f"{path} has no row with a prompt; in the first, {first_error}")
    return InputSummary(rows, digest.hexdigest()[:16], ambiguity)


def _records(path: Path, names: tuple[str, ...]) -> Iterator[Record]:
    def is_header(header: Header) -> bool:
        columns = [_fold(name) for name in header.names]
        if set(columns).isdisjoint(map(_fold, names)) and not {"custom_id", "body"} <= {*columns}:
            return False
        for name, count in Counter(filter(None, columns)).items():
            if count > 1:
                raise ValueError(f"two columns are named {name!r}")
        return True

    try:
        # By name, so that a broken first line of JSON is a row with an error, and not a title.
        yield from map(echoed, read_records(path, is_header, text_format_of(path)))
    except NoHeaderError as error:
        raise ValueError(
            f"{path} has no column named {' or '.join(map(repr, names))}; {error}. "
            f"Name the column with --prompt-field{_near(names, error.cells)}"
        ) from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _fold(name: str) -> str:
    """Names of fields match in any letter case."""
    return name.strip().casefold()


def _folded(record: Record) -> dict[str, Any]:
    return {_fold(name): value for name, value in record.fields.items()} | dict(record.fields)


def _openai_request(fields: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any] | None:
    """Of a row of an OpenAI batch file."""
    if not fields.keys() >= {"custom_id", "body"} or fields.keys() & map(_fold, names):
        return None
    if not isinstance(body := as_data("body", fields["body"]), dict):
        raise ValueError("'body' must be a JSON object")
    return {"custom_id": fields["custom_id"], "url": fields.get("url"), "body": body}


def _prompt(record: Record, names: tuple[str, ...]) -> Any:
    fields = _folded(record)
    present = [name if name in fields else _fold(name) for name in names]
    present = [name for name in present if name in fields]
    if not present:
        raise ValueError(
            f"no field is named {' or '.join(map(repr, names))}: choose one of "
            f"{list(record.fields)[:20]} with --prompt-field{_near(names, record.fields)}"
        )
    for name in present:
        value = fields[name]
        if isinstance(value, str) and value.strip():
            if not _holds_json(name, value, names):
                return _text(name, value)
            value = _messages(name, value)
        if isinstance(value, list) and value:
            return from_sharegpt(value, fields.get("system")) if is_sharegpt(value) else value
        if not isinstance(value, str | list | None):
            kind = type(value).__name__
            raise ValueError(f"{name!r} must be text, token ids or messages, not {kind}")
    raise ValueError(f"{present[0]!r} is empty")


def _holds_json(name: str, value: str, names: tuple[str, ...]) -> bool:
    """A column that the user names may be called "conversations", and hold text."""
    if _fold(name) == "conversations":
        return names == PROMPT_FIELDS or bool(re.match(r'\s*\[\s*\{\s*"', value))
    return _fold(name) == "messages"


def _near(names: Iterable[str], columns: Iterable[str]) -> str:
    return next(filter(None, (suggestion(name, columns) for name in names)), "")


def _text(name: str, value: str) -> str:
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{name!r} is not UTF-8 text") from None
    return value


def _messages(name: str, cell: str) -> list[Any]:
    """A table's cell holds them as JSON."""
    try:
        messages = json.loads(cell)
    except (ValueError, RecursionError):
        messages = None
    if not isinstance(messages, list):
        raise ValueError(f"{name!r} must be a JSON list of messages")
    return messages
