"""The docs' commands run, on small inputs. Those that cannot run in a test have valid arguments."""

import json
import os
import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path
from urllib.request import urlopen

import pytest
from ray_cluster import two_nodes
from snippets import ROOT, commands
from transformers import LlamaConfig

from kvfork.frontends.cli import main

pytestmark = pytest.mark.slow

TESTED = (
    "scripts/kvfork sample", "kvfork batch", "kvfork plan", "kvfork serve", "python examples/",
    "scripts/kvfork batch", "scripts/kvfork grade", "kvfork grade", "pip install", "scripts/test",
    "benchmarks/run",
)  # fmt: skip
ELSEWHERE = (
    ".ci/run", ".venv/bin/",  # They are CI's own steps.
    "python benchmarks/gpu.py", "python tests/gpu/",  # See tests/gpu.
    "lm_eval",  # It downloads a data set. tests/server has its requests.
)  # fmt: skip
# Has a benchmark stop once it has read its arguments.
PARSE_ONLY = """
import argparse, runpy, shlex, sys
parse = argparse.ArgumentParser.parse_args
def stop(parser):
    parse(parser)
    raise StopIteration
argparse.ArgumentParser.parse_args = stop
for line in sys.argv[1:]:
    sys.argv = shlex.split(line)
    try:
        runpy.run_module(sys.argv[0], run_name="__main__")
    except StopIteration:
        print("parsed")
"""


def each(start):
    assert commands(start)
    return pytest.mark.parametrize("words", commands(start), ids=" ".join)


@pytest.fixture(autouse=True)
def with_the_files_that_they_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "questions.jsonl", "in.jsonl", "problems.jsonl", "test.jsonl":
        Path(name).write_text('{"question": "1 + 1?", "answer": "#### 2"}\n')
    Path("azure_code.csv").write_text(
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-01-01 10:00:00.5,300,20\n"
    )
    LlamaConfig(num_key_value_heads=8).save_pretrained("llama-3.1-8b")


def test_no_command_is_left_out():
    assert not [words for words in commands() if not " ".join(words).startswith(TESTED + ELSEWHERE)]


@each("scripts/kvfork sample")
def test_sample(words, capsys):
    assert main([*words[1:], "--json"]) == 0
    assert len({one["text"] for one in json.loads(capsys.readouterr().out)["outputs"]}) == 8


@each("kvfork batch")
def test_batch(words, tiny_model, near_workers):
    assert main([*words[1:], "--model", tiny_model, "--max-tokens=4", "--num-blocks=64"]) == 0
    assert len(json.loads(Path(words[3]).read_text())["outputs"]) == 8


@each("kvfork batch in.jsonl out.jsonl --n 8 --ray")
@pytest.mark.grid(0)
def test_batch_on_ray(words, tiny_model):
    arguments = [*words[1:], "--model", tiny_model, "--max-tokens=4", "--num-blocks=64"]
    if "auto" in words:
        with two_nodes() as nodes:
            # So that it finds this cluster, and no other on the machine.
            environment = os.environ | {"RAY_ADDRESS": nodes.address}
            subprocess.run(
                [sys.executable, "-m", "kvfork", *arguments], env=environment, check=True
            )
    else:
        assert main(arguments) == 0
    assert len(json.loads(Path(words[3]).read_text())["outputs"]) == 8


def test_from_gsm8k_to_the_curves(tiny_model, capsys):
    [batch] = commands("scripts/kvfork batch")
    assert main([*batch[1:], "--model", tiny_model, "--max-tokens=4", "--num-blocks=64"]) == 0
    for words in commands("scripts/kvfork grade") + commands("kvfork grade"):
        assert main(words[1:]) == 0
        assert "maj@k" in capsys.readouterr().out
    assert "<svg" in Path("grades.html").read_text("utf-8")


@each("kvfork plan")
def test_plan(words, capsys):
    assert main([*words[1:], *["--requests=20"] * ("--requests" in words)]) == 0
    assert "cow+prefix" in capsys.readouterr().out
    assert Path("plan.html").exists() == ("--report" in words)


@each("kvfork serve")
@pytest.mark.grid(1)
def test_serve(words):
    command = [sys.executable, "-m", *words, "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(m[0] for line in server.stderr if (m := re.search(r"http://\S+", line)))
            with urlopen(f"{url}/models") as models:
                assert json.load(models)["data"][0]["id"] in words[2:]
        finally:
            server.kill()


@each("python examples/")
def test_an_example(words, tiny_model, monkeypatch, capsys):
    short = ["--model", tiny_model, "--max-tokens=4"]
    monkeypatch.setattr(sys, "argv", [*words[1:], *short])
    monkeypatch.syspath_prepend(ROOT / "examples")
    runpy.run_path(str(ROOT / words[1]), run_name="__main__")
    assert re.search("of 1 right|reward", capsys.readouterr().out)


@each("pip install")
def test_an_extra_exists(words):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert words[2].strip(".[]") in project["optional-dependencies"]


@each("scripts/test tests")
def test_the_tests_that_are_named_exist(words):
    assert all((ROOT / word).exists() for word in words if word.startswith("tests/"))


def test_the_benchmarks_take_their_arguments():
    lines = [" ".join(words[1:]) for words in commands("benchmarks/run")]
    command = [sys.executable, "-c", PARSE_ONLY, *lines]
    printed = subprocess.check_output(command, cwd=ROOT / "benchmarks", text=True)
    assert printed == "parsed\n" * len(lines)
