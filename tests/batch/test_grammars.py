import json
import re

from kvfork.frontends.cli import main


def texts(lines):
    return {output["text"] for line in lines for output in line["outputs"]}


def test_a_job_has_a_grammar_and_resumes_only_under_it(batch, jsonl, tmp_path):
    source, schema = jsonl([{"prompt": "a"}, {"prompt": "b"}]), tmp_path / "schema.json"
    schema.write_text('{"enum": [12, 34]}')
    status, lines, _ = batch(source, f"--json-schema={schema}")
    assert status == 0
    assert texts(lines) <= {"12", "34"}
    assert batch(source, '--json-schema={"enum":[12,34]}')[:2] == (0, lines)
    schema.write_text('{"enum": [12, 56]}')
    for flags in ([f"--json-schema={schema}"], ["--regex=12"], ["--choice=12"], []):
        status, _, error = batch(source, *flags)
        assert status == 1
        assert "other settings: structured_outputs" in error


def test_a_bad_grammar_stops_the_job(batch, jsonl):
    for flag, cause in [("--regex=(", "unclosed"), ("--json-schema=none.json", "nor a file")]:
        status, _, error = batch(jsonl([{"prompt": "a"}]), flag)
        assert status == 1
        assert cause in error


def test_the_sample_command_takes_them_too(tiny_model, capsys):
    for how in ("--n=3", "--beam-width=2"):
        flags = ["--model", tiny_model, "--num-blocks=64", "--choice=12", "--choice=34", "--json"]
        assert main(["sample", "a", how, *flags]) == 0
        assert texts([json.loads(capsys.readouterr().out)]) <= {"12", "34"}


def test_drafts_are_summed_up_and_are_no_part_of_the_output(batch, jsonl):
    source, regex = jsonl([{"prompt": "a"}, {"body": {"prompt": "b"}}]), "--regex=[01]ijklmnop"
    _, plain, summary = batch(source, regex, "--no-speculate")
    assert "drafts" not in summary
    _, lines, summary = batch(source, regex, "--speculate", "--prediction=0ij", out="other.jsonl")
    assert lines == plain
    assert re.search(r"drafts +(\d+) tokens kept of \1$", summary)
