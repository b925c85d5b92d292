"""The output file, which is also all that a job needs in order to resume.

Lines are appended in the order of their rows. So a kill can tear only the last, and the number
of whole lines is the row to go on from.
"""

import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from kvfork.batch.job import RowOutcome
from kvfork.outputs import Output

FORMAT_VERSION = 1
_SYNC_SECONDS = 5  # The most work that a power cut takes back.


class Journal:
    def __init__(self, file: BinaryIO, path: Path, job: Mapping[str, Any]) -> None:
        self.rows = self.failed = 0
        self._file = file
        self._path = path
        self._job: dict[str, Any] = json.loads(json.dumps(job))
        self._synced = time.monotonic()
        self._resume()

    def append(self, outcome: RowOutcome) -> None:
        assert outcome.row.index == self.rows
        line = self._head() | {"input": outcome.row.fields}
        if outcome.result:
            line["outputs"] = list(map(_output, outcome.result.outputs))
            if vote := outcome.vote:
                line["vote"] = {
                    name: value for name, value in vars(vote).items() if name != "result"
                }
        else:
            line["error"] = outcome.error
        self._file.write(json.dumps(line, allow_nan=False).encode() + b"\n")
        self._file.flush()
        self.rows += 1
        self.failed += not outcome.result
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    def _head(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "row": self.rows, "job": self._job}

    def _resume(self) -> None:
        self._file.seek(0)
        for text in self._file:
            if text.endswith(b"\n"):
                self.failed += "error" in self._check(text)
                self.rows += 1
                continue
            # Cut off only what this very job began to write. A crash may pad it with zeros.
            head, torn = json.dumps(self._head()).encode()[:-1], text.rstrip(b"\0")
            if torn[: len(head)] != head[: len(torn)]:
                self._check(text)
            self._file.truncate(self._file.tell() - len(text))
            break
        self._file.seek(0, os.SEEK_END)

    def _check(self, text: bytes) -> dict[str, Any]:
        try:
            line: dict[str, Any] = json.loads(text)
            version, row, job = line["format_version"], line["row"], dict(line["job"])
        except (ValueError, TypeError, KeyError, RecursionError):
            raise self._refusal(f"line {self.rows + 1} is not a line of this job") from None
        if version != FORMAT_VERSION:
            raise self._refusal(f"its format_version is {version}, not {FORMAT_VERSION}")
        if job.get("input_digest") != self._job["input_digest"]:
            raise self._refusal("it was made from other input")
        for name in {**job, **self._job}:
            if job.get(name) != self._job.get(name):
                old, new = (one.get(name, "the default") for one in (job, self._job))
                raise self._refusal(f"it was made with other settings: {name} was {old}, not {new}")
        if row != self.rows:
            raise self._refusal(f"line {self.rows + 1} holds row {row}, not row {self.rows}")
        return line

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(f"cannot resume into {self._path}: {cause}. Choose another output file")


@contextmanager
def open_journal(path: Path, job: Mapping[str, Any]) -> Iterator[Journal]:
    import fcntl  # Here, so that the other commands run where there is none.

    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file, which a job needs in order to resume")
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another job is writing to {path}") from None
        yield Journal(file, path, job)
        os.fsync(file.fileno())


def _output(output: Output) -> dict[str, Any]:
    fields = {name: value for name, value in vars(output).items() if name != "score"}
    if not output.message:
        del fields["message"]
    return fields | {"cumulative_logprob": output.cumulative_logprob}
