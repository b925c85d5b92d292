"""Opens a file, finds its format and where its records begin, and hands it to that reader."""

import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Literal

from kvfork.files.tabular import parquet
from kvfork.files.tabular.delimited import SEPARATORS, Header, read_delimited
from kvfork.files.tabular.json_lines import looks_like_json, read_json_lines
from kvfork.files.tabular.record import Lines, Record

TextFormat = Literal["csv", "jsonl"]

_GZIP_MAGIC = b"\x1f\x8b"
_TITLE_LINES = 100  # The header is among this many lines that are not blank.


class NoHeaderError(ValueError):
    """Only the caller knows what a header should have named, so it words the message."""

    def __init__(self, lines: list[str]) -> None:
        super().__init__(f"the file begins {lines[0].strip()[:200]!r}")
        cells = re.split(f"[{SEPARATORS}\n]", "\n".join(line[:2000] for line in lines[:5]))
        self.cells = [cell.strip(' "\r') for cell in cells]  # Among which a near match may be.


def text_format_of(path: Path) -> TextFormat:
    """The format that a file's name gives it."""
    return "csv" if _suffix(path) in (".csv", ".tsv") else "jsonl"


def read_records(
    path: Path, is_header: Callable[[Header], bool], text_format: TextFormat | None = None
) -> Iterator[Record]:
    """Every record that has something in it. The messages of errors leave out the path.

    Parquet and gzip are known by their first bytes. With no `text_format`, text is whichever of
    CSV and JSON Lines shows first. `is_header` picks a CSV's header, and may raise to refuse it.
    """
    with path.open("rb") as raw:
        if raw.peek(len(parquet.MAGIC)).startswith(parquet.MAGIC):
            yield from parquet.read_parquet(path)
            return
        data = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw
        try:
            if b"\0" in data.peek(8)[:8]:  # UTF-16, or an archive.
                raise ValueError("not UTF-8 text: save it as CSV or JSON Lines in UTF-8")
            # A byte that is not UTF-8 then spoils its own cell only.
            with io.TextIOWrapper(data, "utf-8-sig", "surrogateescape", newline="") as text:
                separators = "\t" + SEPARATORS if _suffix(path) == ".tsv" else SEPARATORS
                yield from _read_text(enumerate(text, 1), is_header, text_format, separators)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"the gzip data is damaged: {error}") from None


def _read_text(
    lines: Lines,
    is_header: Callable[[Header], bool],
    text_format: TextFormat | None,
    separators: str,
) -> Iterator[Record]:
    if text_format == "jsonl":
        return read_json_lines(lines)
    above: tuple[tuple[int, str], ...] = ()
    for number, line in islice(((n, text) for n, text in lines if text.strip()), _TITLE_LINES):
        if text_format is None and looks_like_json(line):
            return read_json_lines(chain([(number, line)], lines))
        for separator in separators:
            if is_header(header := Header(number, line, separator, above)):
                return read_delimited(lines, header)
        above += ((number, line),)
    raise NoHeaderError([text for _, text in above]) if above else ValueError("the file is empty")


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix
