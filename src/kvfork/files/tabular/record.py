"""What every format's reader yields."""

from collections.abc import Iterator
from typing import Any, NamedTuple

Lines = Iterator[tuple[int, str]]  # Each with its number, from 1.


class Record(NamedTuple):
    line: int  # Where it starts. In Parquet, its row, from 1.
    fields: Any  # By name. With an error, whatever could be read.
    error: str | None = None  # Of this record alone: those after it can be trusted.
    separator: str | None = None  # In CSV, where it tells what a comma inside a number means.
    text: str | None = None  # In JSON Lines, the line itself.
