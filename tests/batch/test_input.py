import datetime
import decimal
import gzip
import json
import math
import sys

import pyarrow
import pyarrow.parquet
import pytest
from tiny import VOCAB, reference_logprobs

from kvfork import SamplingParams
from kvfork.frontends.batch.rows import read_rows

PROMPTS = ['a, "b"; c', "two\nlines é"]


@pytest.fixture
def no_room_to_grow(monkeypatch):
    """So that rows' samples are numbered on, as those of the library's equal prompts are."""
    monkeypatch.setattr("kvfork.frontends.batch.job.MAX_SAMPLES", 2)


@pytest.mark.usefixtures("no_room_to_grow")
def test_rows_get_the_librarys_samples(batch, jsonl, make_llm, tiny_model):
    messages = [{"role": "user", "content": "hi"}]
    rows = [{"prompt": "hi", "id": 7}, {"messages": messages}, {"Question": "hi", "tags": [None]}]
    status, lines, err = batch(jsonl(rows), "--seed=4", "--top-logprobs=1")
    results = make_llm().chat([messages] * 3, SamplingParams(n=2, seed=4, max_tokens=6))
    assert status == 0
    for index, (line, result) in enumerate(zip(lines, results, strict=True)):
        assert (line["format_version"], line["row"], line["input"]) == (1, index, rows[index])
        for got, output in zip(line["outputs"], result.outputs, strict=True):
            for name in ("text", "token_ids", "finish_reason"):
                assert got[name] == getattr(output, name)
            expected = reference_logprobs(tiny_model, result.prompt_token_ids, output.token_ids)
            assert got["token_logprobs"] == pytest.approx(expected, abs=1e-3)
    assert len({tuple(o["token_ids"]) for line in lines for o in line["outputs"]}) == 6
    physical, logical = (
        sum(r.memory[f"total_{kind}_blocks"] for r in results) for kind in ("physical", "logical")
    )
    assert f"{physical} used, against {logical} with no sharing" in err
    assert "tokens a second" in err


@pytest.mark.usefixtures("no_room_to_grow")
def test_raw_text_and_token_ids(batch, jsonl, make_llm):
    llm = make_llm()
    source = jsonl([{"q": "hi"}, {"q": llm.tokenizer.encode("hi")}])
    _, lines, _ = batch(source, "--raw", "--prompt-field=q")
    [result] = llm.generate("hi", SamplingParams(n=4, seed=0, max_tokens=6))
    got = [output["token_ids"] for line in lines for output in line["outputs"]]
    assert got == [output.token_ids for output in result.outputs]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("in.csv", 'id,prompt\n1,"a, ""b""; c"\n2,"two\nlines é"\n'),
        ("in.CSV", '\ufeffID; Prompt ;\r\n1;"a, ""b""; c";\r\n;;\r\n\r\n2;"two\nlines é";'),
        ("in.csv", 'My prompts,\n\nid,prompt\n1, "a, ""b""; c"\n2,"two\nlines é"\n'),
        ("in.tsv", 'prompt\na, "b"; c\n"two\nlines é"\n'),
        ("in.json", '\ufeff{"prompt": "a, \\"b\\"; c"}\r\n\r\n{"PROMPT": "two\\nlines é"}'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(text.encode()))
    rows = list(read_rows(tmp_path / name, None))
    assert [(row.index, row.prompt) for row in rows] == list(enumerate(PROMPTS))
    assert list(read_rows(tmp_path / f"{name}.gz", None)) == rows


def test_parquet_and_csv_give_what_json_lines_give(batch, jsonl, tmp_path):
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    odd = {"day": datetime.date(2024, 1, 2), "raw": b"\xff", "x": math.nan, "d": decimal.Decimal(1)}
    table = pyarrow.Table.from_pylist([{"messages": chat, **odd} for chat in chats])
    pyarrow.parquet.write_table(table, tmp_path / "in.parquet")
    cells = (json.dumps(chat).replace('"', '""') for chat in chats)
    (tmp_path / "in.csv").write_text("messages\n" + "".join(f'"{cell}"\n' for cell in cells))
    sources = jsonl({"prompt": p} for p in PROMPTS), tmp_path / "in.csv", tmp_path / "in.parquet"
    runs = [batch(source, out=f"{index}.jsonl")[1] for index, source in enumerate(sources)]
    outputs = [[line["outputs"] for line in lines] for lines in runs]
    assert len(outputs[0]) == 2
    assert outputs[0] == outputs[1] == outputs[2]
    plain = {"day": "2024-01-02", "raw": "/w==", "x": None, "d": "1"}
    assert runs[2][0]["input"] == {"messages": chats[0], **plain}


def test_a_bad_row_gets_an_error_and_the_rest_go_on(batch, tmp_path):
    bad = {
        b"{": "line 1 is not valid JSON",
        b"[1]": "not a JSON object",
        b'{"prompt": "caf\xe9"}': "not UTF-8",
        b'{"prompt": "\\ud800"}': "not UTF-8",
        b'{"text": "a"}': "--prompt-field",
        b'{"prompt": " "}': "empty",
        b'{"prompt": 5}': "not int",
        b'{"prompt": [%d]}' % VOCAB: "vocabulary",
        b'{"prompt": "%s"}' % (b"z" * 600): "context",
        b'{"messages": [{"content": "a"}]}': "role",
        b'{"messages": "hello"}': "list of messages",
        b'{"prompt": "a", "x": %s}' % (b"[" * 5000 + b"]" * 5000): "line 12",
    }
    (tmp_path / "in.jsonl").write_bytes(b"\n".join([*bad, b'{"prompt": "a", "x": NaN}']))
    for _ in range(2):  # A second run has nothing to do, and still says so.
        status, (*lines, good), err = batch(tmp_path / "in.jsonl")
        assert (status, len(good["outputs"])) == (3, 2)
        assert f'{len(bad)} with an "error"' in err
        for line, cause in zip(lines, bad.values(), strict=True):
            assert cause in line["error"]
            assert "outputs" not in line


def test_bad_rows_of_a_csv(tmp_path):
    (tmp_path / "in.csv").write_bytes(b'prompt\na, b\n"a" b\ncaf\xe9\n' + b"z" * 200_000)
    rows = list(read_rows(tmp_path / "in.csv", None))
    causes = ["line 2 has 2 cells", "line 3 is not valid CSV", "not UTF-8"]
    assert all(cause in row.error for cause, row in zip(causes, rows, strict=False))
    assert len(rows[3].prompt) == 200_000


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("in.jsonl", b"\n", "no rows"),
        ("in.jsonl", b'{"text": "a"}', "['text'] with --prompt-field"),
        ("in.jsonl", '{"prompt": "a"}'.encode("utf-16"), "not UTF-8"),
        ("in.csv", b"id,text\n1,a", "no column named"),
        ("in.csv", b"prompt,Prompt\na,b", "two columns"),
        ("in.csv", b'prompt\na\n"b\nc\nd', "line 3: a quote is not closed"),
        ("in.parquet", b"PAR1 cut short", "as Parquet"),
        ("in.jsonl.gz", gzip.compress(b'{"prompt": "a"}', mtime=0)[:-9], "gzip data is damaged"),
    ],
)
def test_a_wrong_file_is_refused_before_any_work(batch, tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    status, _, err = batch(tmp_path / name)
    assert (status, err.count("\n")) == (1, 1)
    assert cause in err
    assert not (tmp_path / "out.jsonl").exists()


def test_parquet_names_its_extra(batch, tmp_path, monkeypatch):
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["a"]}), tmp_path / "in.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    status, _, err = batch(tmp_path / "in.parquet")
    assert (status, "kvfork[parquet]" in err) == (1, True)


def test_wrong_settings_fail_once(batch, jsonl, tmp_path, monkeypatch):
    source = jsonl([{"prompt": "a"}])
    monkeypatch.setitem(sys.modules, "ray", None)
    for flag, cause in (
        ("--max-tokens=600", "context"),
        ("--workers=2", "needs --ray"),
        ("--ray", "kvfork[ray]"),
    ):
        status, _, err = batch(source, flag)
        assert (status, cause in err) == (1, True)
    assert batch(source)[0] == 0
