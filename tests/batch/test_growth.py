"""The same command with a larger n."""

import json
import re
from datetime import datetime

import pyarrow.parquet as pq
import pytest
from formats import HI, PING

from kvfork import SamplingParams
from kvfork.engine.jobs.sample import SampleJob
from kvfork.frontends.batch.job import BatchJob
from kvfork.frontends.batch.journal import Journal
from kvfork.frontends.batch.output import read_lines
from kvfork.frontends.batch.rows import PromptRow
from kvfork.frontends.cli import main

ROWS = [{"prompt": "a"}, {"prompt": ""}, {"prompt": "a"}, {"prompt": "b"}]
VOTE = ["--vote=[a-h]", "--cut-off"]


def requests(*bodies):
    return [{"custom_id": str(body), "body": {"messages": HI} | body} for body in bodies]


@pytest.fixture
def drawn(monkeypatch):
    """For each prompt that the engine starts, how many samples it has."""
    drawn, start = [], SampleJob.start
    monkeypatch.setattr(SampleJob, "start", lambda job: drawn.append(job.width) or start(job))
    return drawn


@pytest.fixture
def today(monkeypatch):
    class Clock(datetime):
        @classmethod
        def now(cls):
            return cls.time

    Clock.time = datetime(2020, 2, 3)
    monkeypatch.setattr("kvfork.frontends.batch.journal.datetime", Clock)
    return Clock


def test_only_new_samples_are_drawn_and_the_file_is_a_fresh_runs(batch, jsonl, tmp_path, drawn):
    called = {"messages": HI, "tools": [PING], "tool_choice": "required"}
    own = requests({}, {"seed": 5}, {"n": 3}, {"best_of": 6}, {**called, "max_tokens": 99})
    source, out = jsonl([*ROWS, *own]), tmp_path / "out.jsonl"
    fresh = batch(source, "--n=5", out="fresh.jsonl")[1]
    assert len({one["message"]["tool_calls"][0]["id"] for one in fresh[-1]["outputs"]}) == 5
    batch(source)
    out.chmod(0o640)
    drawn.clear()
    status, _, err = batch(source, "--n=5")
    assert drawn == [3, 3, 3, 3, 3, 6, 3]  # None for an error or an own n, and all for best_of.
    assert (status, "grown from n = 2" in err, out.stat().st_mode & 0o777) == (3, True, 0o640)
    assert out.read_bytes() == (tmp_path / "fresh.jsonl").read_bytes()
    assert "n was 5, not 2, and n can only grow" in batch(source)[2]


def test_a_row_is_numbered_as_a_request_in_its_place_is(batch, jsonl):
    """The numbers of requests are those of the releases."""
    plain = batch(jsonl([{"messages": HI}] * 2))[1]
    asked = batch(jsonl(requests({}, {"n": 2})), out="asked.jsonl")[1]
    assert plain[0]["outputs"] != plain[1]["outputs"] == asked[1]["outputs"]


def test_an_earlier_releases_rows_gain_no_sample_that_another_row_has():
    old = BatchJob({}, SamplingParams(n=2), None, False).as_begun({"n": 2})
    firsts = [old.first_number(PromptRow(row, {})) for row in range(3)]
    firsts += [old.grown_to(4).first_number(PromptRow(row, {}, kept=2)) for row in range(3)]
    assert len({first + index for first in firsts for index in range(2)}) == 12


def test_an_unfinished_job_is_stopped_as_it_grows(batch, jsonl, tmp_path, drawn, monkeypatch):
    source, out, append = jsonl(ROWS), tmp_path / "out.jsonl", Journal.append
    batch(source, *VOTE, "--n=6", out="fresh.jsonl")
    batch(source, *VOTE)
    out.write_bytes(old := out.read_bytes()[:-30])

    def interrupted(journal, *line, **options):
        if journal.rows == 2:
            raise KeyboardInterrupt
        append(journal, *line, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "append", interrupted)
        assert (batch(source, *VOTE, "--n=4")[0], out.read_bytes()) == (130, old)
    assert "is growing to n = 4" in batch(source, *VOTE, "--n=3")[2]
    drawn.clear()
    batch(source, *VOTE, "--n=6")
    assert drawn == [2, 4, 2, 2, 2]  # It gets to 4 first.
    assert out.read_bytes() == (tmp_path / "fresh.jsonl").read_bytes()
    assert not list(tmp_path.glob("*.growing"))


def test_parquet_grows_and_keeps_its_date(jsonl, flags, tmp_path, drawn, today):
    flags += [*VOTE, "--top-logprobs=2", "--stop-token-ids=110,170", "--max-tokens=20"]
    flags += ["--weight=confidence", "--compare=exact", "--return-entropy", "--logprobs-mode=both"]
    flags.append("--chat-template={{ strftime_now('%Y') }}{{ messages[0].content }}")
    source, out, fresh = jsonl(ROWS), tmp_path / "out.parquet", tmp_path / "fresh.parquet"
    main(["batch", str(source), str(fresh), *flags, "--n=5"])
    main(["batch", str(source), str(out), *flags])
    today.time = datetime(2021, 2, 3)
    drawn.clear()
    assert (main(["batch", str(source), str(out), *flags, "--n=5"]), drawn) == (3, [3, 3, 3])
    assert pq.read_table(out).equals(pq.read_table(fresh))
    assert {*tmp_path.iterdir()} == {source, out, fresh}


def test_a_vote_that_ended_early_is_kept_and_others_are_drawn_again(batch, jsonl, tmp_path, drawn):
    sure = {"prompt": "a", "structured_outputs": {"regex": "a"}}
    source, flags = jsonl([sure, {"prompt": "b"}]), [*VOTE, "--confidence=0.9"]
    fresh = batch(source, *flags, "--n=8", out="fresh.jsonl")[1]
    assert [len(line["outputs"]) for line in batch(source, *flags, "--n=4")[1]] == [3, 4]
    drawn.clear()
    assert (batch(source, *flags, "--n=8")[1], len(drawn)) == (fresh, 1)


def test_what_cannot_grow_is_left_as_it_is(batch, jsonl, tmp_path):
    source, out = jsonl(requests({})), tmp_path / "out.jsonl"
    batch(source)
    whole = out.read_bytes()
    for content, flags, cause in (
        (whole, ["--best-of=4"], "--best-of cannot grow"),
        (whole, ["--output-format=openai"], "openai cannot grow"),
        (whole, ["--seed=1"], "seed was 0, not 1"),
        (whole, ["--num-blocks=1"], "row 0 would lose its samples"),
        (re.sub(rb'"weights": "\w+"', b'"weights": "0"', whole), [], "weights changed"),
    ):
        out.write_bytes(content)
        status, _, err = batch(source, "--n=3", *flags)
        assert (status, cause in err, out.read_bytes()) == (1, True, content)
        assert {*tmp_path.iterdir()} == {source, out}


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_a_sample_that_gets_stuck_fails_its_row_and_no_sample_is_lost(jsonl, flags, tmp_path, name):
    body = {"allowed_token_ids": [90, 91], "structured_outputs": {"regex": "x|yz"}}
    source = jsonl(requests(*(body | {"seed": seed} for seed in range(4))))

    def lines(n, out):
        main(["batch", str(source), str(tmp_path / out), *flags, f"--n={n}"])
        return list(read_lines(tmp_path / out))

    small, _, grown = (lines(n, name) for n in (1, 6, 7))
    had = [
        old.get("outputs") if "error" in new else None
        for old, new in zip(small, grown, strict=True)
    ]
    assert any(had)
    assert json.dumps([line.pop("earlier_outputs", None) for line in grown]) == json.dumps(had)
    assert grown == lines(7, f"fresh-{name}")


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_a_job_that_cannot_begin_leaves_no_file(jsonl, flags, tmp_path, name):
    source = jsonl(ROWS)
    assert main(["batch", str(source), str(tmp_path / name), *flags, f"--model={tmp_path}"]) == 1
    assert [*tmp_path.iterdir()] == [source]
