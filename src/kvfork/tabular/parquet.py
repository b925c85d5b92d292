"""Parquet, a few rows at a time."""

from collections.abc import Iterator
from importlib.util import find_spec
from itertools import starmap
from pathlib import Path

from kvfork.tabular.record import Record

MAGIC = b"PAR1"
_ROWS_AT_A_TIME = 256


def read_parquet(path: Path) -> Iterator[Record]:
    if find_spec("pyarrow") is None:
        raise ValueError("pyarrow is not installed: it comes with the extra kvfork[parquet]")
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            rows = (row for part in file.iter_batches(_ROWS_AT_A_TIME) for row in part.to_pylist())
            yield from starmap(Record, enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise ValueError(f"cannot read it as Parquet: {error}") from None
