"""Rows with the fields of a request."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from formats import HI, PING, functions

PICK = {
    "type": "function",
    "function": {
        "name": "pick",
        "parameters": {"properties": {"a": {"enum": ["x"]}}, "required": ["a"]},
    },
}
BOOLEAN = {"type": "json_schema", "json_schema": {"name": "b", "schema": {"type": "boolean"}}}
NAMES = ("messages", "tools", "tool_choice", "response_format")


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_a_row_takes_tools_and_a_shape(batch, jsonl, tmp_path, kind):
    rows = [
        (HI, [PICK], "required", None),
        (HI, [PING], "required", None),
        (HI, None, None, BOOLEAN),
        (HI, None, "required", None),
    ]
    rows, source = [dict(zip(NAMES, row, strict=True)) for row in rows], tmp_path / f"in.{kind}"
    if kind == "jsonl":
        jsonl(rows)
    elif kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), source)
    else:
        cells = [
            [v if isinstance(v, str | None) else json.dumps(v) for v in r.values()] for r in rows
        ]
        with source.open("w", newline="") as file:
            csv.writer(file).writerows([NAMES, *cells])
    status, [pick, ping, shaped, wrong], _ = batch(source, "--max-tokens=200")
    assert (status, "no tools" in wrong["error"]) == (3, True)
    assert [functions(one["message"]) for one in pick["outputs"]] == [[("pick", {"a": "x"})]] * 2
    assert [functions(one["message"]) for one in ping["outputs"]] == [[("ping", {})]] * 2
    assert {one["message"]["content"] for one in shaped["outputs"]} <= {"true", "false"}


def test_a_rows_messages_are_read_as_the_librarys_are(batch, jsonl):
    def outputs(row, name, *flags):
        [line] = batch(jsonl([row]), *flags, out=name)[1]
        return line.get("outputs") or line["error"]

    parts = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    assert outputs({"messages": parts}, "a") == outputs({"prompt": "hi"}, "b")
    assert outputs({"prompt": "hi", "tools": [PING]}, "c") != outputs({"prompt": "hi"}, "b")
    assert "message 0" in outputs({"messages": [{"role": "user", "content": 7}]}, "d")
    assert "tools need" in outputs({"prompt": "hi", "tools": [PING]}, "e", "--raw")
    assert "message" not in outputs({"prompt": "hi"}, "f", "--raw")[0]
