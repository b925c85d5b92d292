"""CSV, with any of the separators that spreadsheets write."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest

from kvfork.files.tabular.record import Lines, Record

SEPARATORS = ",;\t|"
_MAX_CELL = 2**31 - 1  # The module's default is less than a long prompt.


@dataclass(frozen=True)
class Header:
    """A line that may be the header, if it is cut at this separator."""

    line: int
    text: str
    separator: str
    above: tuple[tuple[int, str], ...]  # The lines that would then be titles, with their numbers.

    @property
    def names(self) -> list[str]:
        return self._cells(self.text)

    @property
    def titles(self) -> dict[int, list[str]]:
        """The cells of each line above."""
        return {number: self._cells(text) for number, text in self.above}

    def _cells(self, text: str) -> list[str]:
        csv.field_size_limit(_MAX_CELL)
        cells = next(csv.reader([text], delimiter=self.separator, skipinitialspace=True))
        return [cell.strip() for cell in cells]


def read_delimited(lines: Lines, header: Header) -> Iterator[Record]:
    """The records in the lines under `header`. An empty cell with no name is left out."""
    names, separator = header.names, header.separator
    texts = (text for _, text in lines)
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        number = header.line + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if header.line + reader.line_num > number:  # Nobody can tell which rows it swallowed.
                raise ValueError(f"line {number}: a quote is not closed") from None
            yield Record(number, None, f"line {number} is not valid CSV ({error})")
            continue
        if any(map(str.strip, cells[len(names) :])):
            fault = (
                f"line {number} has {len(cells)} cells under {len(names)} columns: "
                f"quote text with a {separator!r} in it"
            )
            yield Record(number, cells, fault)
        elif any(map(str.strip, cells)):
            pairs = zip_longest(names, cells[: len(names)], fillvalue="")
            fields = {name: cell for name, cell in pairs if name or cell}
            yield Record(number, fields, None, separator)
