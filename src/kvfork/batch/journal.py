"""The lines of output, which are also all that a job needs in order to resume.

Lines are appended in the order of their rows. So a kill can tear only the last, and the number
of whole lines is the row to go on from.
"""

import errno
import json
import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO

from kvfork.tabular.parquet import MAGIC

FORMAT_VERSION = 1
_SYNC_SECONDS = 5  # The most work that a power cut takes back.


class Tally:
    """The rows that an output has so far."""

    def __init__(self, path: Path, job: Mapping[str, Any]) -> None:
        self.rows = self.failed = 0
        self.date = datetime.now().replace(microsecond=0)  # For a template that prints it.
        self._path = path
        self._job: dict[str, Any] = json.loads(json.dumps(job))

    def count(self, line: Any) -> None:
        """One from an earlier run."""
        try:
            version, row, job = line["format_version"], line["row"], dict(line["job"])
            self.date = datetime.fromisoformat(line["date"]) if "date" in line else self.date
        except (ValueError, TypeError, KeyError):
            raise self.refusal(f"line {self.rows + 1} is not a line of this job") from None
        if version != FORMAT_VERSION:
            raise self.refusal(f"its format_version is {version}, not {FORMAT_VERSION}")
        if job.get("input_digest") != self._job["input_digest"]:
            raise self.refusal("it was made from other input")
        for name in {**job, **self._job}:
            if job.get(name) != self._job.get(name):
                old, new = (one.get(name, "the default") for one in (job, self._job))
                raise self.refusal(f"it was made with other settings: {name} was {old}, not {new}")
        if row != self.rows:
            raise self.refusal(f"line {self.rows + 1} holds row {row}, not row {self.rows}")
        self.rows, self.failed = self.rows + 1, self.failed + bool(line.get("error"))

    def refusal(self, cause: str) -> ValueError:
        return ValueError(f"cannot resume into {self._path}: {cause}. Choose another output file")


class Journal(Tally):
    def __init__(self, file: BinaryIO, path: Path, job: Mapping[str, Any]) -> None:
        super().__init__(path, job)
        self._file = file
        self._synced = time.monotonic()
        if (status := os.fstat(file.fileno())).st_size:  # Lines may be from before they had dates.
            self.date = datetime.fromtimestamp(int(status.st_mtime))
        self._resume()

    def append(self, fields: Mapping[str, Any], *, dated: bool) -> None:
        date = {"date": self.date.isoformat()} if dated else {}
        line = json.dumps({**self._head(), **date, **fields}, allow_nan=False)
        self._file.write(line.encode() + b"\n")
        self._file.flush()
        self.rows, self.failed = self.rows + 1, self.failed + bool(fields.get("error"))
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    def _head(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "row": self.rows, "job": self._job}

    def _resume(self) -> None:
        self._file.seek(0)
        for text in self._file:
            if text.endswith(b"\n"):
                self.count(_parsed(text))
                continue
            # Cut off only what this very job began to write. A crash may pad it with zeros.
            head, torn = json.dumps(self._head()).encode()[:-1], text.rstrip(b"\0")
            if torn[: len(head)] != head[: len(torn)]:
                self.count(_parsed(text))
                self._file.write(b"\n")  # It is whole, but spelled otherwise.
                break
            self._file.truncate(self._file.tell() - len(text))
            break
        self._file.seek(0, os.SEEK_END)


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def finished_parquet(path: Path, job: Mapping[str, Any], rows: int) -> Tally | None:
    """Of an output that is Parquet already, and so must have all of the job's `rows`."""
    if not (is_parquet(path) and path.is_file()):
        return None
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            return None
    from kvfork.batch.parquet import read_heads

    tally = Tally(path, job)
    for head in read_heads(path):
        tally.count(head)
    if tally.rows != rows:
        raise tally.refusal(f"it has {tally.rows:,} rows, not {rows:,}")
    return tally


@contextmanager
def open_journal(output: Path, job: Mapping[str, Any]) -> Iterator[Journal]:
    """Parquet cannot grow, so its lines lie beside it until the block ends without an error."""
    if output.exists() and not output.is_file():
        raise ValueError(f"{output} is not a regular file, which a job needs in order to resume")
    # A release that wrote no Parquet may have left its lines under that name.
    beside = is_parquet(output) and not output.exists()
    path = output.with_name(f"{output.name}.unfinished") if beside else output
    draft = output.with_name(f".{output.name}.draft")
    with path.open("a+b") as file:
        _lock(file, output)
        yield Journal(file, path, job)
        file.flush()
        os.fsync(file.fileno())
        if is_parquet(output):
            _convert(file, draft)
    if is_parquet(output):
        draft.replace(output)
        if beside:
            path.unlink(missing_ok=True)


def _convert(lines: BinaryIO, draft: Path) -> None:
    from kvfork.batch.parquet import write_parquet

    lines.seek(0)
    try:
        with draft.open("wb") as file:
            write_parquet(lines, file)
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def _lock(file: BinaryIO, output: Path) -> None:
    from filelock import lock_descriptor

    try:
        if not lock_descriptor(file.fileno(), blocking=False):
            raise ValueError(f"another job is writing to {output}")
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        logging.getLogger("kvfork").warning("%s cannot be locked: run one job at a time", output)


def _parsed(text: bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
