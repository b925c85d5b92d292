"""The lines of output, which are also all that a job needs in order to resume.

Lines are appended in the order of their rows. So a kill can tear only the last, and the number
of whole lines is the row to go on from.
"""

import json
import os
import time
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO

FORMAT_VERSION = 1
_SYNC_SECONDS = 5  # The most work that a power cut takes back.


class Tally:
    """The rows that an output has so far."""

    def __init__(self, path: Path, job: Mapping[str, Any]) -> None:
        self.rows = self.failed = 0
        self.date = datetime.now().replace(microsecond=0)  # For a template that prints it.
        self.digests: dict[str, str] = {}  # Of the model. Lines of some releases have none.
        self._path = path
        self._job: dict[str, Any] = json.loads(json.dumps(job))

    def count(self, line: Any) -> None:
        """One from an earlier run."""
        try:
            version, row, job = line["format_version"], line["row"], dict(line["job"])
            digests = dict(line.get("digests", {}))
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
                cause = f"it was made with other settings: {name} was {old}, not {new}"
                raise self.refusal(cause + ", and n can only grow" * (name == "n"))
        if row != self.rows:
            raise self.refusal(f"line {self.rows + 1} holds row {row}, not row {self.rows}")
        self.check_model(digests)
        self.rows, self.failed = self.rows + 1, self.failed + bool(line.get("error"))

    def check_model(self, digests: Mapping[str, str]) -> None:
        for name, digest in digests.items():
            if self.digests.setdefault(name, digest) != digest:
                part = name.partition("@")[0]
                raise self.refusal(f"the model's {part} changed after its first rows were drawn")

    def refusal(self, cause: str) -> ValueError:
        return ValueError(f"cannot resume into {self._path}: {cause}. Choose another output file")


class Journal(Tally):
    def __init__(self, file: BinaryIO, path: Path, job: Mapping[str, Any]) -> None:
        super().__init__(path, job)
        self._file = file
        self._synced = time.monotonic()
        if (status := os.fstat(file.fileno())).st_size:  # Lines may be from before they had dates.
            self.date = datetime.fromtimestamp(int(status.st_mtime))
        self._size = status.st_size  # As this job last left it.
        self._torn, self._unended = 0, False  # What is wrong with the last line.
        self._resume()

    def append(self, fields: Mapping[str, Any], digests: Mapping[str, str], *, dated: bool) -> None:
        self.check_model(digests)
        self.mend()
        date = {"date": self.date.isoformat()} if dated else {}
        line = json.dumps({**self._head(), **date, "digests": digests, **fields}, allow_nan=False)
        self._size += self._file.write(line.encode() + b"\n")
        self._file.flush()
        self.rows, self.failed = self.rows + 1, self.failed + bool(fields.get("error"))
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    def mend(self) -> None:
        """Have it end in a whole line. Until now, a refusal has left the file as it was."""
        if os.fstat(self._file.fileno()).st_size != self._size:  # Some file systems have no locks.
            raise ValueError(f"another job is writing to {self._path}")
        if self._torn:
            self._size, self._torn = self._file.truncate(self._size - self._torn), 0
        if self._unended:
            self._size, self._unended = self._size + self._file.write(b"\n"), False
            self._file.flush()

    def _head(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "row": self.rows, "job": self._job}

    def _resume(self) -> None:
        self._file.seek(0)
        for text in self._file:
            if text.endswith(b"\n"):
                self.count(parsed(text))
                continue
            # Cut off only what this very job began to write. A crash may pad it with zeros.
            head, torn = json.dumps(self._head()).encode()[:-1], text.rstrip(b"\0")
            if not self.rows and parsed(torn) is None:  # An earlier release may have begun it.
                head = head.partition(b', "numbering": ')[0]
            if torn[: len(head)] != head[: len(torn)]:
                self.count(parsed(text))
                self._unended = True  # It is whole, but spelled otherwise.
            else:
                self._torn = len(text)
        self._file.seek(0, os.SEEK_END)


def parsed(text: bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
