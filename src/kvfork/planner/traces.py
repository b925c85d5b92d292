"""From the rows of a trace to its requests."""

import os
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from kvfork.arguments.names import near_match
from kvfork.files.tabular import Header, NoHeaderError, Record, read_records
from kvfork.planner.cells import Clock, blank, items, whole_number
from kvfork.planner.traffic import MAX_LENGTH, MAX_SAMPLES, TraceRequest, Traffic
from kvfork.scheduler.closed_form import blocks_for

Trace = str | os.PathLike[str] | Iterable[Mapping[str, object]]
_T = TypeVar("_T")

# The names of each column, as `_key` spells them: ours, then Azure's, Mooncake's, Vidur's and
# BurstGPT's where they differ.
_NAMES = {
    "time": ("time", "timestamp", "arrivedat"),
    "prompt": ("promptlength", "contexttokens", "inputlength", "numprefilltokens", "requesttokens"),
    "output": ("outputlength", "generatedtokens", "numdecodetokens", "responsetokens"),
    "outputs": ("outputlengths",),
    "n": ("n",),
    "hash_ids": ("hashids",),
}
# Three formats call their times "timestamp", so the prompt's column tells the unit.
_TIMESTAMP_UNITS = {"contexttokens": None, "inputlength": "ms"}


@dataclass(frozen=True)
class TraceSchema:
    """What the user says about a trace's form."""

    columns: Mapping[str, str] = field(default_factory=dict)  # By role, as in `_NAMES`.
    time_unit: str | None = None
    hash_block_size: int = 512


def read_trace(trace: Trace, schema: TraceSchema) -> Traffic:
    reader = _TraceReader(schema)
    if not isinstance(trace, str | os.PathLike):
        return reader.read(_given_rows(trace))
    try:
        return reader.read(read_records(Path(trace).expanduser(), reader.is_header))
    except NoHeaderError as error:
        raise ValueError(
            f"{os.fspath(trace)}: found no header with a prompt length and an output length; "
            f"{error}. Name them with --prompt-column and --output-column"
            + reader.near(("prompt", "output"), error.cells)
        ) from None
    except ValueError as error:
        raise ValueError(f"{os.fspath(trace)}: {error}") from None


def _given_rows(rows: object) -> Iterator[Record]:
    if not isinstance(rows, Iterable):
        raise TypeError(f"trace must be a path or a list of dicts, not {rows!r}")
    for line, cells in enumerate(rows, 1):
        if not isinstance(cells, Mapping):
            raise TypeError(f"trace must be a path or a list of dicts; item {line} is {cells!r}")
        yield Record(line, cells)


def _key(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name).casefold())


class _TraceReader:
    def __init__(self, schema: TraceSchema) -> None:
        self._schema = schema
        named = {role: (_key(name),) for role, name in schema.columns.items()}
        self._roles = {
            key: role for role, keys in _NAMES.items() if role not in named for key in keys
        }
        self._roles |= {keys[0]: role for role, keys in named.items()}
        self._found: dict[tuple[str, ...], dict[str, str]] = {}
        self._clock = Clock()
        self._unit: str | None = None

    def is_header(self, header: Header) -> bool:
        roles = {self._roles.get(_key(name)) for name in header.names}
        if "prompt" not in roles or roles.isdisjoint(("output", "outputs")):
            return False
        for line, cells in header.titles.items():
            if sum(map(str.isdecimal, cells)) >= 2:
                raise ValueError(
                    f"line {line} looks like data, above the header on line {header.line}"
                )
        self._columns(header.line, tuple(header.names))  # A record would hide a repeated name.
        return True

    def read(self, rows: Iterable[Record]) -> Traffic:
        requests, failed, time_column = [], 0, None
        for count, row in enumerate(rows):
            if row.error:
                raise ValueError(row.error)
            columns = self._columns(row.line, tuple(row.fields))
            if not count:
                time_column = columns.get("time")
                self._unit = self._time_unit(columns)
            elif (time_column is None) != ("time" not in columns):
                name = columns.get("time", time_column)
                raise ValueError(f"line {row.line}, column {name!r}: only some rows have a time")
            request = self._request(row, columns)
            if request is None:
                failed += 1
            else:
                requests.append(request)
        if not requests:
            raise ValueError(
                f"all {failed:,} requests have a length of 0" if failed else "no requests"
            )
        notes = self._notes(requests, failed, time_column)
        size = self._schema.hash_block_size
        return Traffic(_in_order(requests), time_column is not None, size, failed, tuple(notes))

    def _notes(
        self, requests: list[TraceRequest], failed: int, time_column: str | None
    ) -> Iterator[str]:
        if time_column is not None and not self._clock.dated:
            yield f"The trace's times are read in {self._unit} (--time-unit)."
        if failed:
            yield f"Failed requests (rows with a length of 0), which are not replayed: {failed:,}."
        size = self._schema.hash_block_size
        if short := sum(0 < len(r.hash_ids) < r.prompt_length // size for r in requests):
            yield (
                f"Requests whose hash ids, at {size} tokens each (--hash-block-size), cover only "
                f"part of the prompt: {short:,}. The rest of each counts as unique."
            )

    def near(self, roles: Container[str], names: Iterable[str]) -> str:
        """A suggestion of an unused column that is spelled nearly as one of these roles'."""
        unused = {_key(name): name for name in names if _key(name) not in self._roles}
        matches = (near_match(key, unused) for key, role in self._roles.items() if role in roles)
        return next((f" (did you mean {unused[key]!r}?)" for key in matches if key), "")

    def _columns(self, line: int, names: tuple[str, ...]) -> dict[str, str]:
        """The name of the column in each role. JSON objects may differ from line to line."""
        if names in self._found:
            return self._found[names]
        columns: dict[str, str] = {}
        for name in names:
            role = self._roles.get(_key(name))
            if role in columns:
                raise ValueError(
                    f"line {line}: both {columns[role]!r} and {name!r} could be the {role} column; "
                    "rename or remove one"
                )
            if role is not None:
                columns[role] = name
        for role in dict.fromkeys(("prompt", "output", *self._schema.columns)):
            if role not in columns and not (role == "output" and "outputs" in columns):
                known = (found[role] for found in self._found.values() if role in found)
                name = next(known, self._schema.columns.get(role, f"{role}_length"))
                raise ValueError(
                    f"line {line}, column {name!r}: missing, among {', '.join(map(str, names))}"
                    f" (--{role.replace('_', '-')}-column names another){self.near([role], names)}"
                )
        self._found[names] = columns
        return columns

    def _time_unit(self, columns: dict[str, str]) -> str | None:
        if self._schema.time_unit is not None:
            return self._schema.time_unit
        name = str(columns.get("time"))
        if _key(name) == "timestamp":
            return _TIMESTAMP_UNITS.get(_key(columns["prompt"]), "s")
        suffix = re.search(r"[\W_](ms|us|ns)\W*$", name.lower())
        return suffix[1] if suffix else "s"

    def _request(self, row: Record, columns: dict[str, str]) -> TraceRequest | None:
        """None for a failed request."""

        def given(role: str) -> bool:
            return role in columns and not blank(row.fields[columns[role]])

        def read(role: str, convert: Callable[[object], _T]) -> _T:
            try:
                return convert(row.fields[columns[role]])
            except ValueError as error:
                raise ValueError(f"line {row.line}, column {columns[role]!r}: {error}") from None

        separator, arrival = row.separator, 0
        if "time" in columns:
            arrival = read("time", lambda cell: self._clock.read(cell, self._unit, separator))
        prompt = read("prompt", lambda cell: whole_number(cell, 0, MAX_LENGTH, separator))
        role = "outputs" if given("outputs") or "output" not in columns else "output"
        cell = row.fields[columns[role]]
        n: int | None = None
        if role == "outputs" or isinstance(cell, list | tuple) or str(cell).lstrip()[:1] == "[":
            outputs = read(role, _output_lengths)
            n = len(outputs)
        else:
            outputs = (read(role, lambda cell: whole_number(cell, 0, MAX_LENGTH, separator)),)
        if given("n"):
            n = read("n", lambda cell: _sample_count(cell, len(outputs), separator))
        if not prompt or not any(outputs):
            return None
        size = self._schema.hash_block_size
        ids = read("hash_ids", lambda c: _hash_ids(c, prompt, size)) if given("hash_ids") else ()
        return TraceRequest(arrival, prompt, outputs, n, ids)


def _output_lengths(cell: object) -> tuple[int, ...]:
    lengths = tuple(whole_number(item, 0, MAX_LENGTH, None) for item in items(cell))
    if not 1 <= len(lengths) <= MAX_SAMPLES:
        raise ValueError(f"expected 1 to {MAX_SAMPLES:,} lengths, not {len(lengths):,}")
    if any(lengths) and not all(lengths):
        raise ValueError("a sample has at least 1 token, unless the whole request failed")
    return lengths


def _sample_count(cell: object, lengths: int, separator: str | None) -> int:
    n = whole_number(cell, 1, MAX_SAMPLES, separator)
    if lengths not in (1, n):
        raise ValueError(f"n is {n}, but the row has {lengths} output lengths")
    return n


def _hash_ids(cell: object, prompt_length: int, size: int) -> tuple[int | str, ...]:
    ids: list[int | str] = []
    for item in items(cell):
        if isinstance(item, float) and item.is_integer():
            item = int(item)
        if not isinstance(item, (int, str)):  # A union would be built anew for every id.
            raise ValueError(f"a hash id is an integer or a text, not {type(item).__name__}")
        ids.append(item)
    if len(ids) > blocks_for(prompt_length, size):
        raise ValueError(
            f"{len(ids)} ids are too many for {prompt_length} tokens at {size} each; "
            "give --hash-block-size"
        )
    return tuple(ids)


def _in_order(requests: list[TraceRequest]) -> list[TraceRequest]:
    """Sort by arrival. Ties go by the requests themselves, so the rows' order does not matter.

    When all arrive at once, their order in the file is the only one that there is.
    """
    start = min(request.arrival_us for request in requests)
    if any(request.arrival_us != start for request in requests):
        requests = sorted(
            requests,
            key=lambda r: (
                r.arrival_us,
                r.prompt_length,
                r.output_lengths,
                r.n or 0,
                str(r.hash_ids),
            ),
        )
    return [replace(r, arrival_us=r.arrival_us - start) for r in requests] if start else requests
