"""Files in other people's forms, and Parquet as the output."""

import json
import os
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from kvfork import SamplingParams, StructuredOutputsParams, plan
from kvfork.frontends.batch.rows import read_rows
from kvfork.frontends.cli import main

HI = [{"role": "user", "content": "hi"}]
ROWS = [{"prompt": "a]", "tags": [1]}, {"prompt": "b"}]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        '\ufeff\r\n[\r\n{"prompt": "a]", "tags": [1]},\r\n\r\n{"prompt": "b"},\r\n]\r\n',
        '[{"prompt": "a]", "tags": [1]},\n{"prompt": "b"}]\n',
    ],
)
def test_an_array_gives_its_objects(tmp_path, text):
    (tmp_path / "in.json").write_bytes(text.encode())
    assert [row.fields for row in read_rows(tmp_path / "in.json", None)] == ROWS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[\n{"prompt": "a"},\n{"prompt": ', "line 3: the JSON array is broken"),
        ('[\n{"prompt": "a"}\n{"prompt": "b"}]', "line 3: the JSON array is broken"),
        ('[\n{"prompt": "a"}]\n{"prompt": "b"}', "line 2: the JSON array ends"),
        ('[\n{"prompt": "a"},\n', "the JSON array is broken"),
    ],
)
def test_a_broken_array_is_refused(tmp_path, text, cause):
    (tmp_path / "in.json").write_text(text)
    with pytest.raises(ValueError, match=cause):
        list(read_rows(tmp_path / "in.json", None))


def test_the_planner_reads_an_array_and_nanoseconds(tmp_path):
    rows = [{"time": i, "prompt_length": 20 + i, "output_length": 5} for i in range(3)]
    (tmp_path / "in.json").write_text(json.dumps(rows, indent=1))
    times = pa.array([10**18 + 1 + i * 10**9 for i in range(3)], pa.timestamp("ns"))
    pq.write_table(pa.Table.from_pylist(rows).set_column(0, "time", times), tmp_path / "in.parquet")
    found = [plan(one, kv_bytes_per_token=8)["runs"] for one in (rows, *sorted(tmp_path.iterdir()))]
    assert found[0] == found[1] == found[2]


def test_parquet_with_nanoseconds(tmp_path):
    kind = pa.timestamp("ns", "UTC")
    table = pa.table({
        "prompt": ["a"], "at": pa.array([1_001], kind),
        "took": pa.array([1_001], pa.duration("ns")),
        "log": pa.array([[{"at": 2_000}, None]], pa.list_(pa.struct({"at": kind}))),
    })  # fmt: skip
    pq.write_table(table, tmp_path / "in.parquet")
    assert next(read_rows(tmp_path / "in.parquet", None)).fields == {
        "prompt": "a", "at": "1970-01-01T00:00:00.000001001+00:00", "took": "0:00:00.000001",
        "log": [{"at": "1970-01-01T00:00:00.000002+00:00"}, None],
    }  # fmt: skip


def test_sharegpt(jsonl):
    turns = [{"from": "Human", "value": "hi"}, {"from": "gpt", "value": "the reference"}]
    rows = [{"conversations": turns}, {"conversations": json.dumps(turns), "system": "be brief"}]
    rows.append({"conversations": [{"from": "judge", "value": "?"}]})
    first, second, third = read_rows(jsonl(rows), None)
    assert (first.prompt, second.prompt) == (HI, [{"role": "system", "content": "be brief"}, *HI])
    assert "turn 0 is from 'judge'" in third.error


def test_a_misspelt_column_is_suggested(batch, jsonl, tmp_path):
    assert "did you mean 'promt'" in batch(jsonl([{"id": 1, "promt": "a"}]))[2]
    (tmp_path / "in.csv").write_text("id;problem\n1;a\n")
    assert "did you mean 'problem'" in batch(tmp_path / "in.csv", "--prompt-field=problme")[2]
    (tmp_path / "in.csv").write_text("prompt_lenght,output_length\n1,2\n")
    for trace in (tmp_path / "in.csv", [{"prompt_lenght": 1, "output_length": 2}]):
        with pytest.raises(ValueError, match="did you mean 'prompt_lenght'"):
            plan(trace, kv_bytes_per_token=8)


REQUESTS = [
    {"model": "gpt-4o", "messages": HI, "n": 3, "seed": 7, "max_completion_tokens": 4},
    {"prompt": "abc", "temperature": 0, "logprobs": 1},
    {"messages": HI, "audio": {}},
    {"messages": HI, "max_tokens": 600},
]


@pytest.fixture
def requests(jsonl):
    urls = ["/v1/completions" if "prompt" in one else "/v1/chat/completions" for one in REQUESTS]
    return jsonl(
        {"custom_id": f"r{i}", "method": "POST", "url": urls[i], "body": body}
        for i, body in enumerate(REQUESTS)
    )


def test_an_openai_batch_file_follows_its_bodies(batch, requests, make_llm):
    status, [chat, text, unknown, long], _ = batch(requests)
    [expected] = make_llm().chat(HI, SamplingParams(n=3, seed=7, max_tokens=4))
    assert status == 3
    assert [one["token_ids"] for one in chat["outputs"]] == [o.token_ids for o in expected.outputs]
    assert [len(one["token_ids"]) for one in text["outputs"]] == [6, 6]  # From the flags.
    assert (unknown["error"], "context" in long["error"]) == ("audio is not supported", True)


def test_it_is_answered_in_openais_form_and_resumes(batch, requests, tmp_path):
    own = batch(requests, out="own.jsonl")[1]
    batch(requests, "--output-format=openai")
    out = tmp_path / "out.jsonl"
    out.write_bytes(out.read_bytes()[:-30])
    status, lines, err = batch(requests, "--output-format=openai")
    assert (status, '3 of them before this run, 2 with an "error"' in err) == (3, True)
    assert [line["custom_id"] for line in lines] == ["r0", "r1", "r2", "r3"]
    chat = ChatCompletion.model_validate(lines[0]["response"]["body"])
    assert [one.message.content for one in chat.choices] == [o["text"] for o in own[0]["outputs"]]
    assert len(Completion.model_validate(lines[1]["response"]["body"]).choices) == 2
    assert (lines[0]["error"], lines[3]["error"]["code"]) == (None, "context_length_exceeded")
    assert "output_format" in batch(requests)[2]


@pytest.mark.parametrize("unfinished", ["out.parquet.unfinished", "out.parquet"])
def test_parquet_output_resumes(batch, jsonl, flags, tmp_path, capsys, unfinished):
    """The second name is where a release that wrote no Parquet left its lines."""
    source = jsonl([*ROWS, {"prompt": 5}, {"messages": HI}])
    lines, out = batch(source, "--top-logprobs=1")[1], tmp_path / "out.parquet"
    (tmp_path / unfinished).write_bytes((tmp_path / "out.jsonl").read_bytes()[:2500])
    command = ["batch", str(source), str(out), *flags, "--top-logprobs=1"]
    assert main(command) == 3
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "out.jsonl", "out.parquet"}
    for row, line in zip(pq.read_table(out).to_pylist(), lines, strict=True):
        assert (json.loads(row["input"]), row["error"]) == (line["input"], line.get("error"))
        for found, expected in zip(row["outputs"] or (), line.get("outputs", ()), strict=True):
            assert (found["text"], found["token_logprobs"]) == (
                expected["text"],
                expected["token_logprobs"],
            )
            assert json.loads(found["message"]) == expected["message"]
    whole = out.read_bytes()
    assert (main(command), main([*command, "--seed=1"]), out.read_bytes()) == (3, 1, whole)
    assert "seed was 0, not 1" in capsys.readouterr().err
    pq.write_table(pa.table({"mine": [1]}), out)
    assert (main(command), pq.read_table(out).column_names) == (1, ["mine"])


def test_a_template_prints_the_jobs_first_date(batch, jsonl, tmp_path, make_llm):
    template = "{{ strftime_now('%Y-%m-%d') }}{{ messages[0].content }}"
    source, out = jsonl(ROWS), tmp_path / "out.jsonl"
    flags = [f"--chat-template={template}", "--temperature=0"]
    first, _ = batch(source, *flags)[1]
    greedy = SamplingParams(temperature=0, max_tokens=6)
    [expected] = make_llm().generate([make_llm().tokenizer.encode("2020-02-03b")[1:]], greedy)
    undated = {name: value for name, value in first.items() if name != "date"}
    for line in (first | {"date": "2020-02-03T04:05:06"}, undated):
        out.write_text(json.dumps(line) + "\n")
        if line is undated:
            os.utime(out, (0, datetime(2020, 2, 3, 12).timestamp()))
        second = batch(source, *flags)[1][1]
        assert second["outputs"][0]["token_logprobs"] == expected.outputs[0].token_logprobs
    assert "date" not in batch(source, out="plain.jsonl")[1][0]


def test_a_vote_is_weighted_and_compared_as_the_librarys_is(batch, jsonl, make_llm):
    flags = ["--compare=math", "--weight=confidence", "--regex=0?[12]", "--n=9"]
    [line] = batch(jsonl([{"messages": HI}]), *flags)[1]
    digits = StructuredOutputsParams(regex="0?[12]")
    params = SamplingParams(n=9, seed=0, max_tokens=6, structured_outputs=digits)
    [vote] = make_llm().vote(HI, None, params, 1, compare="math", weight="confidence")
    assert line["vote"]["counts"] == vote.counts
    assert len(vote.counts) == 2 < len({one["text"] for one in line["outputs"]})
    assert vote.counts.total() == pytest.approx(sum(one["confidence"] for one in line["outputs"]))
    assert "token_entropies" not in line["outputs"][0]


def test_votes(batch, jsonl, make_llm):
    lines = batch(jsonl([{"messages": HI}]), "--vote=[a-h]", "--confidence=0.8", "--n=30")[1]
    [vote] = make_llm().vote(HI, "[a-h]", SamplingParams(n=30, seed=0, max_tokens=6), 0.8)
    expected = {"answer": vote.answer, "counts": vote.counts, "confidence": vote.confidence}
    expected["cut_off"] = vote.cut_off
    assert (lines[0]["vote"], len(lines[0]["outputs"])) == (expected, len(vote.result.outputs))
