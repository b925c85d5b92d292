import contextlib
import fcntl
import shutil
import subprocess
import sys
import time

import psutil
import pytest
from checkpoints import configure, rewrite
from tiny import save_tiny, tiny_tokenizer

from kvfork.frontends.batch.cluster import LOCAL, _connect, cut, lay_out
from kvfork.frontends.batch.output import open_journal
from kvfork.frontends.batch.rows import PromptRow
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
    def start(*more, grows=False):
        written = out.with_name(f"{out.name}.growing") if grows else out
        if grows:  # From a job that is a third done.
            batch(source, *settings, "--n=2", out=out.name)
            out.write_bytes(out.read_bytes()[: out.stat().st_size // 3])
        command = [sys.executable, "-m", "kvfork", "batch", source, out, *flags, *settings, *more]
        with subprocess.Popen(command) as process:
            try:
                while not (written.exists() and b"\n" in written.read_bytes()):
                    assert process.poll() is None
                    time.sleep(0.005)
                assert written.stat().st_size < len(expected) // 2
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
def test_ray_gives_the_same_file_though_a_worker_is_killed(midway, monkeypatch):
    """A cluster is costly, so this one is started, found and given a job that grows."""
    with _connect(LOCAL, 2) as ray:
        # So that it finds this cluster, and no other on the machine.
        monkeypatch.setenv("RAY_ADDRESS", ray.get_runtime_context().gcs_address)
        with midway("--ray=auto", "--workers=2", grows=True) as process:
            family = psutil.Process().children(recursive=True)
            actors = [child for child in family if _title(child).startswith("ray::Actor")]
            assert len(actors) == 2
            actors[0].kill()
            assert process.wait(240) == 0


def _title(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def test_rows_that_begin_alike_share_a_chunk():
    rows = [
        PromptRow(i, None, [{"role": "system", "content": "abcd"[i % 4] * 9 + str(i)}])
        for i in range(32)
    ]
    chunks = cut(rows, workers=2, size=8)
    assert [[row.index % 4 for row in chunk] for chunk in chunks] == [[k] * 8 for k in range(4)]
    assert list(map(len, cut(rows[:5], workers=2, size=8))) == [3, 2]


def test_workers_are_laid_out_on_the_cluster():
    head, small, large = {}, {"CPU": 8}, {"CPU": 32, "GPU": 4}
    assert lay_out([head, small, small], None, None, on_gpus=False) == (2, 8, 1)
    assert lay_out([small, small], 4, None, on_gpus=False) == (4, 4, 2)
    assert lay_out([small, large], None, None, on_gpus=True) == (4, 8, 1)
    with pytest.raises(ValueError, match="room for 2 workers of 4 CPUs, not 3"):
        lay_out([small], 3, 4, on_gpus=False)
    with pytest.raises(ValueError, match="room for 4 workers of 8 CPUs and a GPU, not 5"):
        lay_out([large], 5, None, on_gpus=True)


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
