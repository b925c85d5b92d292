"""Parquet, a few rows at a time."""

from collections.abc import Iterator
from importlib.util import find_spec
from itertools import starmap
from pathlib import Path
from typing import Any

from kvfork.files.tabular.record import Record

MAGIC = b"PAR1"
_ROWS_AT_A_TIME = 256
_VALUES_AT_A_TIME = 1 << 18  # A row of samples may hold millions.


def read_parquet(path: Path) -> Iterator[Record]:
    if find_spec("pyarrow") is None:
        raise ValueError("pyarrow is not installed: it comes with the extra kvfork[parquet]")
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            parts = file.iter_batches(_rows_at_a_time(file.metadata))
            rows = (row for part in parts for row in _rows(part))
            yield from starmap(Record, enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise ValueError(f"cannot read it as Parquet: {error}") from None


def _rows_at_a_time(metadata: Any) -> int:
    if not metadata.num_row_groups:
        return _ROWS_AT_A_TIME
    group = metadata.row_group(0)
    values: int = sum(group.column(index).num_values for index in range(group.num_columns))
    fitting: int = _VALUES_AT_A_TIME * group.num_rows // max(values, 1)
    return max(1, min(_ROWS_AT_A_TIME, fitting))


def _rows(batch: Any) -> list[dict[str, Any]]:
    columns = (
        list(map(_value, column)) if "[ns" in str(column.type) else column.to_pylist()
        for column in batch.columns
    )
    return [dict(zip(batch.schema.names, row, strict=True)) for row in zip(*columns, strict=True)]


def _value(scalar: Any) -> Any:
    """Python's times end at microseconds, so a timestamp with more becomes ISO 8601 text."""
    import pyarrow

    kind = scalar.type
    if not scalar.is_valid or "[ns" not in str(kind):
        return scalar.as_py()
    if isinstance(scalar, pyarrow.StructScalar):
        return {name: _value(one) for name, one in scalar.items()}
    if isinstance(scalar, pyarrow.MapScalar):
        return [tuple(map(_value, pair.values())) for pair in scalar.values]
    if isinstance(scalar, pyarrow.ListScalar):
        return list(map(_value, scalar.values))
    if isinstance(scalar, pyarrow.DictionaryScalar):
        return _value(scalar.value)
    micro, nano = divmod(scalar.value, 1000)
    if not isinstance(scalar, pyarrow.TimestampScalar):
        coarse = pyarrow.duration if pyarrow.types.is_duration(kind) else pyarrow.time64
        return pyarrow.scalar(micro, coarse("us")).as_py()
    time = pyarrow.scalar(micro, pyarrow.timestamp("us", kind.tz)).as_py()
    text, end = time.isoformat(timespec="microseconds"), len("2000-01-01T00:00:00.000000")
    return f"{text[:end]}{nano:03}{text[end:]}" if nano else time
