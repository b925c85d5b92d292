"""Lengths, lists and times, as programs and spreadsheets write them."""

import math
import re
from datetime import UTC, datetime, timedelta

from dateutil import parser

TIME_UNITS = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3}  # In microseconds.

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MAX_MICROSECONDS = 1e17  # About 3,000 years.
_GROUP_SPACE = re.compile(r"(?<=\d)[ '\u00a0\u202f](?=\d{3}(?!\d))")
_COMMA_GROUPS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_MAYBE_GROUPED = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_DATE = re.compile(r"\d+[/.-]\d+[/.-]\d+|\d[ -][a-z]{3}|[a-z]{3}\.? \d", re.IGNORECASE)


def blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def whole_number(cell: object, low: int, high: int, separator: str | None) -> int:
    text = cell.strip() if isinstance(cell, str) else ""
    if _MAYBE_GROUPED.fullmatch(text) and (separator != "," or "." in text):
        raise ValueError(f"{text!r} is ambiguous: write it with no thousands separator")
    value = _number(cell, separator)
    if not low <= value <= high or value != int(value):
        raise ValueError(f"expected a whole number from {low} to {high:,}, not {_shown(cell)}")
    return int(value)


def items(cell: object) -> list[object]:
    """A list, a text such as "[20, 30]" or "20 30", or one value."""
    if isinstance(cell, str):
        return list(re.findall(r"[^\s,;|\[\]]+", cell))
    return list(cell) if isinstance(cell, list | tuple) else [cell]


class Clock:
    """Reads the times of one trace, which must all be of one kind, in microseconds."""

    def __init__(self) -> None:
        self.dated: bool | None = None
        self._day_first_shift: timedelta | None = None

    def read(self, cell: object, unit: str | None, separator: str | None) -> int:
        if isinstance(cell, datetime):
            cell = cell.isoformat()
        dated = isinstance(cell, str) and bool(":" in cell or _DATE.search(cell))
        if self.dated not in (None, dated) and not blank(cell):
            above = "dates" if self.dated else "numbers"
            raise ValueError(f"the times above are {above}, and {_shown(cell)} is not")
        self.dated = dated
        if dated:
            moment = self._date(str(cell).strip())
            return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(0, 0, 1)
        if separator == "\t" and re.fullmatch(r"[1-9]\d{0,2},\d{3}", str(cell).strip()):
            raise ValueError(f"{_shown(cell)} is ambiguous: write times with a decimal point")
        value = _number(cell, separator)
        if unit is None:
            raise ValueError(f"expected a date and time, not {_shown(cell)}; or give --time-unit")
        if abs(value) > _MAX_MICROSECONDS / TIME_UNITS[unit]:
            raise ValueError(f"{_shown(cell)} is too large for a time in {unit}; see --time-unit")
        return round(value * TIME_UNITS[unit])

    def _date(self, text: str) -> datetime:
        try:
            return datetime.fromisoformat(text)
        except ValueError:
            pass
        advice = "write times like 2023-11-16 18:17:03.979"
        if not _DATE.search(text):  # "17:04.0" is what a spreadsheet leaves of a date and time.
            raise ValueError(f"{_shown(text)} has no date: {advice}")
        try:
            moment = parser.parse(text)
            other = moment if text[:4].isdecimal() else parser.parse(text, dayfirst=True)
        except (ValueError, OverflowError):
            raise ValueError(f"cannot read {_shown(text)}: {advice}") from None
        # Only intervals matter, so 01/02 may be either day as long as both readings agree on them.
        if self._day_first_shift not in (None, other - moment):
            raise ValueError(f"the order of day and month is ambiguous at {_shown(text)}: {advice}")
        self._day_first_shift = other - moment
        return moment


def _number(cell: object, separator: str | None) -> float:
    if blank(cell):
        raise ValueError("the value is missing")
    if isinstance(cell, int) and not isinstance(cell, bool):
        return cell
    text = _GROUP_SPACE.sub("", str(cell).strip())
    if separator == "," and _COMMA_GROUPS.fullmatch(text):
        text = text.replace(",", "")
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"expected a number, not {_shown(cell)}")
    return value


def _shown(cell: object) -> str:
    text = repr(cell)
    return text if len(text) <= 60 else text[:57] + "..."
