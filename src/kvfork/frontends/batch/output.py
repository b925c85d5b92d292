"""The files that hold a job's lines.

OUT             JSON Lines, or Parquet once the job has ended
OUT.unfinished  the lines of a Parquet output, which cannot be appended to
OUT.growing     the lines at a larger n, which replace the others when they are all there
"""

import os
import shutil
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from kvfork.files.replacement import Replacement, try_lock
from kvfork.files.tabular.parquet import MAGIC
from kvfork.frontends.batch.journal import Journal, Tally, parsed


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def lines_path(output: Path) -> Path:
    if output.exists() and not output.is_file():
        raise ValueError(f"{output} is not a regular file, which a job needs in order to resume")
    # A release that wrote no Parquet may have left its lines under that name.
    beside = is_parquet(output) and not output.exists()
    return output.with_name(f"{output.name}.unfinished") if beside else output


def growing_path(output: Path) -> Path:
    """Beside the file itself, if the output is a link, so that it can be renamed."""
    target = output.resolve() if output.is_symlink() else output
    return target.with_name(f"{target.name}.growing")


def read_lines(path: Path, *, whole: bool = True) -> Generator[Any, None, None]:
    """They are not checked, as a `Tally`'s are."""
    if _holds_parquet(path):
        from kvfork.frontends.batch import parquet

        yield from parquet.read_lines(path, whole=whole)
    elif path.is_file():
        with path.open("rb") as file:
            yield from map(parsed, file)


def stored_settings(path: Path) -> dict[str, Any] | None:
    """Those of its first line."""
    with closing(read_lines(path, whole=False)) as lines:
        match next(lines, None):
            case {"job": dict(settings)}:
                return settings
    return None


def finished_parquet(path: Path, job: Mapping[str, Any], rows: int) -> Tally | None:
    """Of an output that is Parquet already, and so must have all of the job's `rows`."""
    if not _holds_parquet(path):
        return None
    tally = Tally(path, job)
    for head in read_lines(path, whole=False):
        tally.count(head)
    if tally.rows != rows:
        raise tally.refusal(f"it has {tally.rows:,} rows, not {rows:,}")
    return tally


@contextmanager
def open_journal(output: Path, job: Mapping[str, Any]) -> Iterator[Journal]:
    """The lines become Parquet, if that is wanted, when the block ends without an error."""
    path = lines_path(output)
    with _locked(path, output) as file:
        yield (journal := Journal(file, path, job))
        _finish(journal, file, output)
    if path != output:
        path.unlink(missing_ok=True)


@contextmanager
def open_growth(
    output: Path, old_job: Mapping[str, Any], job: Mapping[str, Any], rows: int
) -> Iterator[tuple[Tally, Journal]]:
    """What the output has, and what replaces that when the block ends without an error."""
    path, growing = lines_path(output), growing_path(output)
    with _locked(path, output) as old_file:
        old = finished_parquet(path, old_job, rows) or Journal(old_file, path, old_job)
        if stored_settings(growing) == stored_settings(path):  # Killed once its Parquet was made.
            growing.unlink()
        with _locked(growing, output) as file:
            shutil.copymode(path, growing)
            journal = Journal(file, growing, job)
            journal.date = old.date
            yield old, journal
            _finish(journal, file, output)
    if not is_parquet(output):
        growing.replace(output.resolve())
        return
    growing.unlink()
    if path != output:
        path.unlink()


@contextmanager
def _locked(path: Path, output: Path) -> Iterator[BinaryIO]:
    """A file that this makes is not left empty by an error."""
    new = not path.exists()
    with path.open("a+b") as file:
        if try_lock(file) is False or not path.exists():  # Its holder may just have removed it.
            raise ValueError(f"another job is writing to {output}")
        try:
            yield file
        except BaseException:
            if new and not os.fstat(file.fileno()).st_size:
                path.resolve().unlink(missing_ok=True)
            raise


def _holds_parquet(path: Path) -> bool:
    if not (is_parquet(path) and path.is_file()):
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def _finish(journal: Journal, lines: BinaryIO, output: Path) -> None:
    journal.mend()
    os.fsync(lines.fileno())
    if is_parquet(output):
        from kvfork.frontends.batch.parquet import write_parquet

        lines.seek(0)
        with Replacement(output) as new:
            with new.path.open("wb") as file:
                write_parquet(lines, file)
            new.seal()
            new.commit()
