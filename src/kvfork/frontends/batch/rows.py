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
from kvfork.frontends.batch.system import body_with_system, with_system
from kvfork.frontends.batch.template import PromptTemplate

PROMPT_FIELDS = ("messages", "prompt", "question", "conversations")
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


@dataclass(frozen=True)
class PromptRow:
    index: int
    fields: Any
    prompt: Any = None  # Text, token ids or messages.
    error: str | None = None
    request: dict[str, Any] = field(default_factory=dict)
    line: int | None = None
    kept: int = 0  # In a job that grows: how many of its first samples are not to be drawn.


@dataclass(frozen=True)
class InputSummary:
    rows: int
    digest: str  # Of the records, so the same for a file saved again with other line ends.
    ambiguity: str | None  # Why its answers could not be told apart.
    own_limits: bool  # Each row says how many tokens it may draw.


def read_rows(
    path: Path,
    prompt_field: str | None,
    template: PromptTemplate | None = None,
    system: str | None = None,
) -> Iterator[PromptRow]:
    usual = PROMPT_FIELDS if prompt_field is None else (prompt_field,)
    names = template.names if template else usual
    for index, record in enumerate(_records(path, names, templated=template is not None)):
        try:
            if record.error:
                raise ValueError(record.error)
            if request := _openai_request(_folded(record), names):
                if template:
                    raise ValueError("--prompt-template does not apply to an OpenAI request")
                if system is not None:
                    request["body"] = body_with_system(request["body"], system)
                yield PromptRow(index, record.fields, request=request, line=record.line)
                continue
            prompt = _filled(record, template) if template else _prompt(record, names)
            prompt = prompt if system is None else with_system(prompt, system)
            yield PromptRow(index, record.fields, prompt, request=request_fields(_folded(record)))
        except ValueError as error:
            known = {} if record.error else {"custom_id": _folded(record).get("custom_id")}
            yield PromptRow(index, record.fields, None, str(error), known, record.line)


def check_input(path: Path, read: Iterable[PromptRow]) -> InputSummary:
    """Read the input once through, so that a wrong file is refused before any work is done."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file, and a job reads its input twice")
    digest, rows, usable, first_error = hashlib.sha256(), 0, False, None
    firsts, ambiguity, own_limits = dict[str, str](), None, True
    for row in read:
        if not (row.error or any(map(row.request.get("body", {}).get, _LIMITS))):
            own_limits = False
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
    return InputSummary(rows, digest.hexdigest()[:16], ambiguity, own_limits)


def _records(path: Path, names: tuple[str, ...], *, templated: bool) -> Iterator[Record]:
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
        if templated:
            raise ValueError(
                f"--prompt-template has {{{names[0]}}}, but {path} has no such column"
                f"{_near(names, error.cells)}; {error}"
            ) from None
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


def _filled(record: Record, template: PromptTemplate) -> str:
    fields, values = _folded(record), {}
    for name in template.names:
        if (found := name if name in fields else _fold(name)) not in fields:
            raise ValueError(
                f"--prompt-template has {{{name}}}, but the fields are {list(record.fields)[:20]}"
                f"{suggestion(name, record.fields)}. For the text itself, write {{{{{name}}}}}"
            )
        values[name] = fields[found]
        if _fold(name) in PROMPT_FIELDS and not str(values[name]).strip():
            raise ValueError(f"{name!r} is empty")  # Others may be optional, as a hint is.
    return _text("prompt", template.fill(values))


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
