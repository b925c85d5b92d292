"""CSV, JSON Lines and Parquet as streams of records, for batch jobs and the planner alike."""

from kvfork.files.tabular.delimited import Header
from kvfork.files.tabular.reader import NoHeaderError, read_records, text_format_of
from kvfork.files.tabular.record import Record

__all__ = ["Header", "NoHeaderError", "Record", "read_records", "text_format_of"]
