"""A trace file as rows of named cells: CSV or JSON Lines, gzipped or not."""

import csv
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

_SEPARATORS = ",;\t|"
_TITLE_LINES = 100  # The header is among this many lines that are not blank.
_REPEATED = "\0"  # Keeps a second column of one name apart from the first.

Lines = Iterator[tuple[int, str]]


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    cells: Mapping[str, object]
    separator: str | None = None  # Tells what a comma inside a number means.


def read_rows(path: Path, is_header: Callable[[list[str]], bool]) -> Iterator[Row]:
    """Every row that has something in it."""
    with path.open("rb") as raw:
        data = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        # A stray byte in a title harms nothing, and one in a number is reported with its line.
        text = io.TextIOWrapper(data, encoding="utf-8-sig", errors="replace")
        try:
            yield from _parse(enumerate(text, 1), is_header)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"the gzip data is damaged: {error}") from None


def _parse(lines: Lines, is_header: Callable[[list[str]], bool]) -> Iterator[Row]:
    above: list[tuple[int, str]] = []
    for number, line in islice(((n, text) for n, text in lines if text.strip()), _TITLE_LINES):
        if "\0" in line:
            raise ValueError("not UTF-8 text: save it as CSV or JSON Lines in UTF-8")
        if (
            line.strip() == "["
            or line.lstrip().startswith("{")
            or line.rstrip().endswith(("}", "}]"))
        ):
            return _json_rows(chain([(number, line)], lines))
        for separator in _SEPARATORS:
            header = _split(line, separator)
            if is_header(header):
                _check_titles(above, separator, number)
                return _csv_rows(lines, header, separator, number)
        above.append((number, line))
    if not above:
        raise ValueError("the file is empty")
    raise ValueError(
        "found no header with a prompt length and an output length; the file begins "
        f"{above[0][1].strip()[:200]!r}. Name them with --prompt-column and --output-column"
    )


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:65536]], delimiter=separator, skipinitialspace=True))


def _check_titles(above: list[tuple[int, str]], separator: str, header_line: int) -> None:
    for number, line in above:
        if sum(cell.strip().isdecimal() for cell in _split(line, separator)) >= 2:
            raise ValueError(
                f"line {number} looks like data, above the header on line {header_line}"
            )


def _csv_rows(lines: Lines, header: list[str], separator: str, offset: int) -> Iterator[Row]:
    names: list[str] = []
    for name in map(str.strip, header):
        while name in names:
            name += _REPEATED
        names.append(name)
    reader = csv.reader(
        (line for _, line in lines), delimiter=separator, skipinitialspace=True, strict=True
    )
    number = offset + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells[len(names) :])):
                raise ValueError(f"line {number}: {len(cells)} cells, under {len(names)} columns")
            if any(map(str.strip, cells)):
                padded = chain(cells, [""] * len(names))
                yield Row(number, dict(zip(names, padded, strict=False)), separator)
            number = offset + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {number}: not valid CSV ({error})") from None


def _json_rows(lines: Lines) -> Iterator[Row]:
    for number, line in lines:
        if not line.strip():
            continue
        try:
            cells = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise ValueError(f"line {number}: expected one JSON object a line ({cause})") from None
        if not isinstance(cells, dict):
            raise ValueError(f"line {number}: expected one JSON object a line")
        yield Row(number, cells)
