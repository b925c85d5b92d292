"""A finished job's lines as Parquet. What has no fixed form is JSON text."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

_GROUP_BYTES = 16 << 20  # Of lines, for a group of rows.
_ROWS_READ = 64  # At a time. Each may have thousands of tokens.
_HEAD = ("format_version", "row", "job", "date", "error", "digests")
_JSON_COLUMNS = ("job", "digests", "input", "vote", "earlier_outputs")
_OUTPUT = pa.struct({
    "index": pa.int32(), "text": pa.string(), "token_ids": pa.list_(pa.int32()),
    "token_logprobs": pa.list_(pa.float64()),
    "top_logprobs": pa.list_(pa.map_(pa.int32(), pa.float64())),
    "cumulative_logprob": pa.float64(), "finish_reason": pa.string(), "stop_reason": pa.string(),
    "message": pa.string(), "sampling_logprobs": pa.list_(pa.float64()),
    "token_entropies": pa.list_(pa.float64()), "confidence": pa.float64(),
})  # fmt: skip
_SCHEMA = pa.schema({
    "format_version": pa.int32(), "row": pa.int64(), "job": pa.string(), "date": pa.string(),
    "input": pa.string(), "outputs": pa.list_(_OUTPUT), "vote": pa.string(), "error": pa.string(),
    "digests": pa.string(), "earlier_outputs": pa.string(),
})  # fmt: skip


def write_parquet(lines: Iterable[bytes], file: BinaryIO) -> None:
    rows, size = [], 0
    with pq.ParquetWriter(file, _SCHEMA) as writer:
        for line in lines:
            rows.append(_row(json.loads(line)))
            if (size := size + len(line)) > _GROUP_BYTES:
                writer.write_table(pa.Table.from_pylist(rows, _SCHEMA))
                rows, size = [], 0
        writer.write_table(pa.Table.from_pylist(rows, _SCHEMA))


def read_lines(path: Path, *, whole: bool) -> Iterator[dict[str, Any]]:
    """Unless `whole`, only what says of each row whose it is, and whether it failed."""
    try:
        with pq.ParquetFile(path) as file:
            columns = [name for name in file.schema_arrow.names if whole or name in _HEAD]
            for some in file.iter_batches(_ROWS_READ, columns=columns):
                yield from map(_line, some.to_pylist())
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
        if whole:
            raise ValueError(f"cannot read the samples in {path}: {error}") from None
        yield {}


def _line(row: dict[str, Any]) -> dict[str, Any]:
    """One of which `_row` makes this row again."""
    line = _from_json(row, *_JSON_COLUMNS)
    for index, output in enumerate(line.get("outputs", ())):
        tops = list(map(dict, output["top_logprobs"]))
        line["outputs"][index] = _from_json(output, "message") | {"top_logprobs": tops}
    return line


def _from_json(fields: dict[str, Any], *names: str) -> dict[str, Any]:
    given = {name: value for name, value in fields.items() if value is not None}
    return given | {name: json.loads(given[name]) for name in names if name in given}


def _row(line: dict[str, Any]) -> dict[str, Any]:
    for output in line.get("outputs", ()):
        output |= _as_json(output, "message")
        output["top_logprobs"] = [
            [(int(token), logprob) for token, logprob in top.items()]
            for top in output["top_logprobs"]
        ]
        if (reason := output.get("stop_reason")) is not None:
            output["stop_reason"] = _text(str(reason))
    error = {"error": _text(line["error"])} if "error" in line else {}
    return line | _as_json(line, *_JSON_COLUMNS) | error


def _as_json(fields: dict[str, Any], *names: str) -> dict[str, str]:
    return {name: json.dumps(fields[name]) for name in names if name in fields}


def _text(text: str) -> str:
    """Parquet takes no lone surrogate."""
    return text.encode(errors="backslashreplace").decode()
