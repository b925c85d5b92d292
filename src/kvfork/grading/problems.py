"""A batch job's output as a stream of problems, each with its reference and its samples."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, NamedTuple

from kvfork.arguments.names import suggestion
from kvfork.files.tabular import Record, read_records

Rank = Literal["mean", "sum"]

_BATCH_VERSION = 1
_CUT_OFF = ("length", "abort", "pruned")
_PATIENCE = 100  # If none of this many first rows has the answer's field, its name is wrong.
_PROMPT_FIELDS = ("messages", "prompt", "question", "problem")


class Sample(NamedTuple):
    text: str
    cut_off: bool
    logprob: float | None


class Problem(NamedTuple):
    row: int
    question: str
    reference: str
    samples: list[Sample]


class Problems:
    """Iterate once. Then its attributes say what else the file held."""

    def __init__(self, path: Path, answer_field: str, rank: Rank) -> None:
        self.path = path
        self.field = answer_field
        self.rows = self.errors = self.unanswered = 0  # The last have no reference.
        self.lists = 0  # Rows whose reference has several items.
        self.job: dict[str, Any] = {}  # The first row's.
        self.mixed = self.torn = False
        self._rank = rank
        self._names = Counter[str]()  # Of the fields of rows with no reference.
        self._first_error = ""

    def __iter__(self) -> Iterator[Problem]:
        unfinished = self.path.with_name(f"{self.path.name}.unfinished")
        if not self.path.exists() and unfinished.exists():
            raise ValueError(f"the job has not written {self.path} yet: grade {unfinished}")
        try:
            yield from self._problems()
        except ValueError as error:
            raise ValueError(f"{self.path}: {error}") from None

    def _problems(self) -> Iterator[Problem]:
        found, broken = False, None
        for record in read_records(self.path, lambda _: False, "jsonl"):
            if broken:
                raise ValueError(broken)
            if broken := record.error:
                self.torn = _is_torn(record)
                if not self.torn:
                    raise ValueError(f"{broken}. Is it an output of kvfork batch?")
            elif problem := self._problem(record):
                found = True
                yield problem
            elif not found and self.unanswered >= _PATIENCE:
                break
        if not found:
            raise ValueError(self._why_none())

    def _problem(self, record: Record) -> Problem | None:
        line = record.fields
        _check_kind(line, record.line)
        self.rows += 1
        try:
            job = dict(_decoded(line.get("job")) or {})
            self.job = job if self.rows == 1 else self.job
            self.mixed |= job != self.job
            if line.get("error"):
                self.errors += 1
                self._first_error = self._first_error or str(line["error"])
                return None
            fields = dict(_decoded(line["input"]))
            samples = [_sample(output, self._rank) for output in line["outputs"]]
            row = int(line.get("row", self.rows - 1))
            if not samples:
                raise ValueError("it has no samples")
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"line {record.line} is not as a job writes it: {cause}") from None
        value = _lookup(fields, self.field)
        self.lists += isinstance(value, list) and len(value) > 1
        if not (reference := _reference(value, self.field, row)).strip():
            self.unanswered += 1
            if self.unanswered <= _PATIENCE:
                self._names.update(_names(fields))
            return None
        return Problem(row, _question(fields, job.get("prompt_field")), reference, samples)

    def _why_none(self) -> str:
        if not self.rows:
            return "it has no whole row"
        if not self.unanswered:
            return f"every row has an error; the first is: {self._first_error:.300}"
        if self.field in self._names:
            return f"{self.field!r} is empty in the first {self.unanswered:,} rows that ran"
        names = [name for name, _ in self._names.most_common(20)]
        return (
            f"its rows' input has no field {self.field!r}{suggestion(self.field, self._names)}. "
            f"Give --answer-field one of {', '.join(map(repr, names))}"
        )


def _is_torn(record: Record) -> bool:
    """As a job that is running, or was killed, leaves its last line."""
    head, text = '{"format_version"', (record.text or "").rstrip("\0")
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        goes_on = "}" in text[error.pos :] and not error.msg.startswith("Unterminated")
        return text[: len(head)] == head[: len(text)] and not goes_on
    except (ValueError, RecursionError):
        return False
    return text.startswith(head) and text != record.text  # It is whole, and zeros follow it.


def _check_kind(line: dict[str, Any], number: int) -> None:
    if "response" in line and "custom_id" in line:
        raise ValueError(
            "it is in OpenAI's format, which does not repeat the input with its answers: "
            "run kvfork batch without --output-format openai"
        )
    if (version := line.get("format_version", _BATCH_VERSION)) != _BATCH_VERSION:
        raise ValueError(f"line {number} has format_version {version!r:.50}, not {_BATCH_VERSION}")
    if "outputs" not in line and "error" not in line:
        raise ValueError(
            f'line {number} has no "outputs", only {list(line)!r:.300}: '
            "give the file that kvfork batch wrote"
        )


def _decoded(value: Any) -> Any:
    """Parquet holds as JSON text whatever has no fixed form."""
    return json.loads(value) if isinstance(value, str) else value


def _sample(output: dict[str, Any], rank: Rank) -> Sample:
    message = _decoded(output.get("message"))
    text = (message.get("content") or "") if message else output["text"]
    if not isinstance(text, str):
        raise TypeError(f"a sample's text is {text!r:.50}")
    logprobs, logprob = output.get("token_logprobs"), output.get("cumulative_logprob")
    if logprob is None and logprobs:
        logprob = math.fsum(logprobs)
    if logprob is not None:
        length = len(logprobs or output.get("token_ids") or ()) if rank == "mean" else 1
        logprob = float(logprob) / (length or 1)
    if (reason := output.get("finish_reason") or "stop") not in ("stop", *_CUT_OFF):
        raise ValueError(f"a sample's finish_reason is {reason!r:.50}")
    return Sample(text, reason in _CUT_OFF, logprob)


def _lookup(fields: Any, name: str) -> Any:
    """In any letter case, as a job finds a prompt. A dot leads into an object."""
    if not isinstance(fields, dict):
        return None
    if name in fields:
        return fields[name]
    for known, value in fields.items():
        if known.strip().casefold() == name.casefold():
            return value
    outer, _, inner = name.partition(".")
    return _lookup(_lookup(fields, outer), inner) if inner else None


def _names(fields: dict[str, Any]) -> Iterator[str]:
    for name, value in fields.items():
        inner = value if isinstance(value, dict) else ()
        yield from [f"{name}.{one}" for one in inner] or [name]


def _reference(value: Any, field: str, row: int) -> str:
    match value:
        case _ if value in (None, [], {}):
            return ""
        case str():
            return value
        case float():  # Neither 18.0 nor 1e-07 is how a model writes it.
            return f"{Decimal(repr(value)).normalize():f}" if math.isfinite(value) else ""
        case [only]:
            return _reference(only, field, row)
        case dict():
            raise ValueError(
                f"in row {row}, {field!r} is an object: name a field of it, "
                f"as in {field}.{next(iter(value))}"
            )
    return json.dumps(value, ensure_ascii=False)


def _question(fields: dict[str, Any], prompt_field: object) -> str:
    for name in [prompt_field] if isinstance(prompt_field, str) else _PROMPT_FIELDS:
        value = _lookup(fields, name)
        if isinstance(value, list) and value and isinstance(value[-1], dict):
            value = value[-1].get("content")
        if isinstance(value, str) and value:
            return value
    return ""
