"""CSV, JSON Lines and Parquet as streams of records, for batch jobs and the planner alike."""

from kvfork.tabular.delimited import Header
from kvfork.tabular.reader import NoHeaderError, read_records, text_format_of
from kvfork.tabular.record import Record

__all__ = ["Header", "NoHeaderError", "Record", "read_records", "text_format_of"]
