"""A file of JSON Lines, CSV or Parquet as a stream of records."""

import base64
import csv
import json
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import date, time
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, TextIO

_SEPARATORS = ",;\t|"
_TITLE_LINES = 100  # The header is among this many lines.
_PARQUET_ROWS = 256  # Read at a time.


@dataclass(frozen=True)
class Record:
    fields: Any  # As JSON can hold them. Of a record that cannot be read, what there is of it.
    error: str | None = None


def is_parquet(path: Path) -> bool:
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file, and a job reads its input twice")
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def fold(name: str) -> str:
    """Names of fields match in any letter case."""
    return name.strip().casefold()


def read_records(path: Path, prompt_fields: Collection[str]) -> Iterator[Record]:
    """Every record that has something in it. A CSV's header has one of `prompt_fields`."""
    if is_parquet(path):
        yield from _parquet(path)
        return
    # A byte that is not UTF-8 then spoils its own row only.
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        if "\0" in file.read(8):  # UTF-16, or an archive.
            raise ValueError(f"{path} is not UTF-8 text: give JSON Lines, CSV or Parquet, unzipped")
        file.seek(0)
        if path.suffix.lower() in (".csv", ".tsv"):
            yield from _csv(file, path, prompt_fields)
        else:
            yield from _json_lines(file)


def _json_lines(file: TextIO) -> Iterator[Record]:
    for number, line in enumerate(file, 1):
        if not (line := line.strip()):
            continue
        try:
            line.encode()
            fields = _plain(json.loads(line))
        except UnicodeEncodeError:
            yield Record(line, f"line {number} is not UTF-8 text")
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            yield Record(line, f"line {number} is not valid JSON, one object a line ({cause})")
        else:
            is_object = isinstance(fields, dict)
            yield Record(fields, None if is_object else f"line {number} is not a JSON object")


def _csv(file: TextIO, path: Path, prompt_fields: Collection[str]) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)  # The default is less than a long prompt.
    above, separator, names = _header(file, path, prompt_fields)
    reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        number = above + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if above + reader.line_num > number:  # Nobody can tell which rows it has swallowed.
                raise ValueError(f"{path}, line {number}: a quote is not closed") from None
            yield Record(None, f"line {number} is not valid CSV ({error})")
            continue
        if any(map(str.strip, cells[len(names) :])):
            cause = f"{len(cells)} cells under {len(names)} columns"
            yield Record(cells, f"line {number} has {cause}: quote text with a {separator!r} in it")
        elif any(map(str.strip, cells)):
            pairs = zip_longest(names, cells[: len(names)], fillvalue="")
            yield Record({name: cell for name, cell in pairs if name or cell})


def _header(file: TextIO, path: Path, wanted: Collection[str]) -> tuple[int, str, list[str]]:
    """Skip any title, and return the header's line number, its separator and its names."""
    separators = "\t" + _SEPARATORS if path.suffix.lower() == ".tsv" else _SEPARATORS
    first = ""
    for number, line in enumerate(islice(file, _TITLE_LINES), 1):
        first = first or line.strip()
        for separator in separators:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            names = [cell.strip() for cell in cells]
            if set(map(fold, names)) & set(map(fold, wanted)):
                named = [fold(name) for name in names if name]
                for name in {name for name in named if named.count(name) > 1}:
                    raise ValueError(f"{path} has two columns named {name!r}")
                return number, separator, names
    raise ValueError(
        f"{path} has no column named {' or '.join(map(repr, wanted))}; it begins "
        f"{first[:200]!r}. Name the column with --prompt-field"
    )


def _parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            for rows in file.iter_batches(_PARQUET_ROWS):
                yield from (Record(_plain(fields)) for fields in rows.to_pylist())
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise ValueError(f"cannot read {path} as Parquet: {error}") from None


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
