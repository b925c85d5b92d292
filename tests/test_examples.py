import runpy
import sys
from pathlib import Path

import pytest
from classifiers import judge

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("name", ["smc.py", "tree_search.py", "mcts.py"])
def test_an_example_runs(name, tiny_model, tmp_path, monkeypatch, capsys):
    problems = tmp_path / "problems.jsonl"
    problems.write_text('{"question": "1 + 1?", "answer": "Add them.\\n#### 2"}\n')
    arguments = [str(problems), "--model", tiny_model, "--n=4", "--max-tokens=80"]
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / name))
    out = capsys.readouterr().out
    assert out.startswith("expected 2, ")
    assert out.endswith(" of 1 right\n")


def test_the_agent_forks_at_its_calls(tiny_model, monkeypatch, capsys):
    arguments = ["1 + 1?", "--model", tiny_model, "--n=2", "--calls=1", "--max-tokens=300"]
    monkeypatch.setattr(sys, "argv", ["forking_agent.py", *arguments])
    runpy.run_path(str(EXAMPLES / "forking_agent.py"))
    *calls, answers, cached = capsys.readouterr().out.splitlines()
    assert [call.startswith("{'a': ") for call in calls] == [True, True]
    assert answers.startswith("4 answers; ")
    assert int(cached.split()[0]) > 0


def test_a_reward_model_guides_the_steps(tiny_model, monkeypatch, capsys):
    arguments = ["--limit=1", "--model", tiny_model, "--reward-model", judge()[1], "--n=4"]
    monkeypatch.setattr(sys, "argv", ["step_beam_search.py", *arguments, "--max-tokens=128"])
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / "step_beam_search.py"))
    found, computed, right = capsys.readouterr().out.splitlines()
    assert found.startswith("expected 24, ")
    assert right.endswith(" of 1 right")
    assert 128 < int(computed.split()[-2]) < 128 + 4 * (128 + 16)  # The prompt counts once.
