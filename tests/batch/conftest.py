import json

import pytest

from kvfork.frontends.cli import main


@pytest.fixture
def flags(tiny_model):
    return ["--model", tiny_model, "--threads=1", "--num-blocks=512", "--n=2", "--max-tokens=6"]


@pytest.fixture
def batch(flags, tmp_path, capsys):
    """Runs the command, and returns its status, its output's lines and its standard error."""

    def batch(source, *more, out="out.jsonl"):
        capsys.readouterr()
        path = tmp_path / out
        status = main(["batch", str(source), str(path), *flags, *more])
        lines = path.read_text().splitlines() if status in (0, 3) else []
        lines = [json.loads(line, parse_constant=pytest.fail) for line in lines]
        return status, lines, capsys.readouterr().err

    return batch


@pytest.fixture
def jsonl(tmp_path):
    def write(rows, name="in.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return write
