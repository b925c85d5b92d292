import json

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
