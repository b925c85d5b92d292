import contextlib
import fcntl
import itertools
import shutil
import subprocess
import sys
import time

import pytest
from checkpoints import configure, rewrite
from ray_cluster import two_nodes
from tiny import save_tiny, tiny_tokenizer

from kvfork.frontends.batch.output import open_journal
from kvfork.frontends.cli import main

ROWS = [{"prompt": f"{'abc'[i % 3] * 20} {i}"} for i in range(5)]


def test_a_file_cut_anywhere_resumes_to_the_same_bytes(batch, jsonl, tmp_path):
    source, out = jsonl([*ROWS[:2], {"prompt": ""}, *ROWS[2:]]), tmp_path / "out.jsonl"
    batch(source)
    whole = out.read_bytes()
    line = whole.index(b"\n")
    for size in (0, 1, 30, line, line + 1, line + 9, len(whole) // 2, len(whole) - 1, len(whole)):
        for padding in (b"", b"\0" * 9):
            out.write_bytes(whole[:size] + padding)
            assert batch(source, "--num-blocks=8", "--block-size=8")[0] == 3
            assert out.read_bytes() == whole


def test_it_refuses_a_file_that_is_not_its_own(batch, jsonl, tmp_path):
    source, out = jsonl(ROWS), tmp_path / "out.jsonl"
    batch(source)
    lines = out.read_bytes().splitlines(keepends=True)
    torn = b"".join(lines[:2]) + lines[2][:50]
    for content, arguments, cause in (
        (torn, [source, "--seed=1"], "seed was 0, not 1"),
        (torn, [source, "--n=1"], "n was 2, not the default"),
        (torn, [source, "--temperature=0.5"], "temperature"),
        (torn, [source, "--raw"], "raw"),
        (torn, [source, "--dtype=bfloat16"], "dtype"),
        (torn, [source, "--kv-dtype=int8"], "kv_dtype"),
        (torn, [source, "--model=other/model"], "model"),
        (torn, [jsonl([*ROWS[:4], {"prompt": "z"}], "other.jsonl")], "other input"),
        (lines[0][:-1], [source, "--seed=1"], "seed"),
        (lines[0] + lines[2], [source], "line 2 holds row 2"),
        (lines[0].replace(b'version": 1', b'version": 2'), [source], "format_version is 2"),
        (b"my notes", [source], "line 1 is not"),
        (source.read_bytes(), [out], "line 1 is not"),
    ):
        out.write_bytes(content)
        status, _, err = batch(*arguments)
        assert (status, out.read_bytes()) == (1, content)
        assert cause in err
    with out.open("wb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another job" in batch(source)[2]


@pytest.fixture
def midway(flags, jsonl, batch, tmp_path):
    """Starts the command in a process, and gives it back once its first line is written."""
    source = jsonl({"prompt": f"{'abc'[i % 3] * 20} {i}"} for i in range(320))
    settings, out = ["--n=8", "--max-tokens=8"], tmp_path / "killed.jsonl"
    (tmp_path / "template.jinja").write_text("{{ messages[0].content }}:")
    settings += [f"--chat-template={tmp_path / 'template.jinja'}", "--max-model-len=64"]
    assert batch(source, *settings)[0] == 0
    expected = (tmp_path / "out.jsonl").read_bytes()

    @contextlib.contextmanager
    def start(*more):
        command = [sys.executable, "-m", "kvfork", "batch", source, out, *flags, *settings, *more]
        with subprocess.Popen(command) as process:
            try:
                while not (out.exists() and b"\n" in out.read_bytes()):
                    assert process.poll() is None
                    time.sleep(0.005)
                assert out.stat().st_size < len(expected) // 2
                yield process
            finally:
                process.kill()
        if process.returncode:
            assert "before this run" in batch(source, *settings, out=out.name)[2]
        assert out.read_bytes() == expected

    return start


@pytest.mark.slow
def test_a_killed_job_resumes(midway):
    with midway() as process:
        process.kill()
        assert process.wait() < 0


@pytest.mark.slow
@pytest.mark.grid(0)
def test_two_ray_nodes_give_the_same_file_though_a_worker_and_a_node_are_killed(midway):
    with two_nodes() as nodes, midway(f"--ray={nodes.address}", "--workers=2") as process:
        nodes.kill_a_worker()
        nodes.kill_a_node()
        assert process.poll() is None
        assert process.wait(240) == 0


def test_workers_that_die_give_the_same_file_as_it_grows(batch, jsonl, near_workers, monkeypatch):
    from near_workers import NearRemote

    source, flags = jsonl(ROWS * 8), ["--vote=[a-c]", "--compare=exact", "--cut-off"]
    expected = batch(source, "--n=20", *flags, out="alone.jsonl")[:2]
    heard, receive = itertools.count(), NearRemote.receive

    def dying(self, life):
        data = receive(self, life)
        if next(heard) in (1, 3, 5):
            self.kill()
            return receive(self, life)
        return data

    monkeypatch.setattr(NearRemote, "receive", dying)
    for n in 2, 20:
        found = batch(source, f"--n={n}", *flags, "--ray", "--workers=2")[:2]
    assert found == expected
    assert next(heard) > 5


def test_a_change_of_tokenizer_template_or_context_is_noticed(
    batch, jsonl, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    source, template = jsonl([*ROWS, {"prompt": "z" * 20}]), tmp_path / "template.jinja"
    template.write_text("{{ messages[0].content }}")
    tiny_tokenizer().save_pretrained("other")
    flags = ["--chat-template=template.jinja", "--tokenizer=other", "--max-model-len=20"]
    status, lines, _ = batch(source, *flags)
    assert (status, lines[0]["job"]["tokenizer"]) == (3, str(tmp_path / "other"))
    assert lines[0]["outputs"]
    assert "context holds 20" in lines[5]["error"]
    assert batch(source, *flags, f"--chat-template={template.read_text()}")[:2] == (3, lines)
    for more, cause in (
        (flags[1:], "chat_template was"),
        ([*flags, f"--tokenizer={tiny_model}"], "tokenizer was"),
        ([*flags, "--max-model-len=21"], "max_model_len was 20, not 21"),
        ([*flags, "--revision=v2"], "revision was the default, not v2"),
    ):
        assert cause in batch(source, *more)[2]
    template.write_text("{{ messages[0].content }}!")
    assert "chat_template was" in batch(source, *flags)[2]


@pytest.mark.parametrize("out", ["out.jsonl", "out.parquet"])
def test_a_model_that_was_overwritten_is_refused(jsonl, flags, tiny_model, tmp_path, capsys, out):
    model, out = tmp_path / "model", tmp_path / out
    command = ["batch", str(jsonl(ROWS)), str(out), *flags, f"--model={model}"]
    shutil.copytree(tiny_model, model)
    assert main(command) == 0
    whole = out.read_bytes()
    contents = [whole] if out.suffix == ".parquet" else [whole, whole[: len(whole) // 2]]
    for part, change in {
        "weights": lambda: rewrite(model, lambda some: {n: -one for n, one in some.items()}),
        "settings": lambda: configure(model, rms_norm_eps=0.1),
        "tokenizer": lambda: (model / "chat_template.jinja").write_text("{{ messages }}"),
    }.items():
        change()
        for content in contents:
            out.write_bytes(content)
            assert (main(command), out.read_bytes()) == (1, content)
            assert f"model's {part} changed" in capsys.readouterr().err
        save_tiny(model)
    assert (main(command), out.read_bytes()) == (0, whole)


def test_a_second_writer_is_noticed_where_there_are_no_locks(tmp_path):
    with pytest.raises(ValueError, match="another job"):  # noqa: PT012, SIM117
        with open_journal(path := tmp_path / "out", {"input_digest": ""}) as journal:
            path.write_text("another's line\n")
            journal.append({}, {}, dated=False)
    assert path.read_text() == "another's line\n"
