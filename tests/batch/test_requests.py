"""Rows with the fields of a request."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from formats import HI, PING, functions
from tiny import tiny_tokenizer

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
def test_a_row_takes_tools_and_a_grammar(batch, jsonl, tmp_path, kind):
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
    status, [pick, ping, constrained, wrong], _ = batch(source, "--max-tokens=200")
    assert (status, "no tools" in wrong["error"]) == (3, True)
    assert [functions(one["message"]) for one in pick["outputs"]] == [[("pick", {"a": "x"})]] * 2
    assert [functions(one["message"]) for one in ping["outputs"]] == [[("ping", {})]] * 2
    assert {one["message"]["content"] for one in constrained["outputs"]} <= {"true", "false"}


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


def test_a_custom_id_that_comes_twice_is_refused(batch, jsonl, tmp_path):
    rows = [{"custom_id": name, "body": {"prompt": "a"}} for name in "abcb"]
    status, _, err = batch(jsonl(rows), "--output-format=openai")
    assert (status, (tmp_path / "out.jsonl").exists()) == (1, False)
    assert "'b' in row 1 (line 2) and in row 3 (line 4)" in err


def test_a_grammar_that_gets_stuck_fails_its_row_alone(batch, jsonl):
    allowed = tiny_tokenizer().encode("x", add_special_tokens=False)
    body = {"prompt": "a", "allowed_token_ids": allowed}
    rows = [
        {"custom_id": regex, "body": body | {"structured_outputs": {"regex": regex}}}
        for regex in ("y", "xx?y", "xx")
    ]
    status, lines, _ = batch(jsonl(rows))
    assert (status, ["error" in line for line in lines]) == (3, [True, True, False])


def test_a_vote_says_how_many_samples_were_cut_off(batch, jsonl):
    source, flags = jsonl([{"prompt": "a"}]), ["--vote", "-?.", "--ignore-eos"]
    _, [line], err = batch(source, *flags)
    assert (line["vote"]["answer"], line["vote"]["cut_off"]) == (None, 2)
    assert "2 samples had no vote" in err
    _, [line], _ = batch(source, *flags, "--cut-off", out="asked.jsonl")
    assert (sum(line["vote"]["counts"].values()), line["vote"]["cut_off"]) == (2, 0)


def test_a_batch_file_takes_responses_requests(batch, jsonl, flags):
    from openai.types.responses import Response

    flags.remove("--n=2")
    forced = {"tools": [{"type": "function", **PICK["function"]}], "tool_choice": "required"}
    bodies = [
        ("/v1/responses", {"input": "hi", "seed": 0, "model": "gpt"}),
        ("/v1/chat/completions", {"messages": HI, "seed": 0}),
        (None, {"input": HI, "max_output_tokens": 200, **forced}),
        ("/v1/responses", {"input": "hi", "previous_response_id": "resp_1"}),
        ("/v1/messages", {"messages": HI}),
    ]
    source = jsonl({"custom_id": str(i), "url": u, "body": b} for i, (u, b) in enumerate(bodies))
    _, lines, _ = batch(source, "--output-format=openai")
    said, chat, called = (line["response"]["body"] for line in lines[:3])
    assert Response.model_validate(said).output_text == chat["choices"][0]["message"]["content"]
    assert (said["usage"]["output_tokens"], said["store"]) == (6, False)
    assert Response.model_validate(called).output[0].arguments == '{"a": "x"}'
    assert "previous_response_id needs the server" in lines[3]["error"]["message"]
    assert "url must be" in lines[4]["error"]["message"]
    _, lines, _ = batch(source, out="own.jsonl")
    assert functions(lines[2]["outputs"][0]["message"]) == [("pick", {"a": "x"})]
    _, lines, _ = batch(source, "--n=2", out="two.jsonl")
    assert "--n does not apply" in lines[0]["error"]


def test_the_default_max_tokens_need_not_fit_if_no_row_takes_it(batch, jsonl):
    bodies = [{"prompt": "a", "max_tokens": 2}, {"messages": HI, "max_completion_tokens": 2}]
    source = jsonl({"custom_id": str(body), "body": body} for body in bodies)
    status, lines, _ = batch(source, "--max-tokens=600")
    assert (status, [len(line["outputs"][0]["token_ids"]) for line in lines]) == (0, [2, 2])
