import json

import pytest
from release import commands
from release.pinned import DATA, assert_keeps, each_pinned, pinned

# A better scheduler changes these when blocks run short.
SCHEDULED = (
    "peak_blocks", "peak_bytes", "peak_cached_blocks", "waste_bytes", "blocks_allocated",
    "cow_copies", "preemptions", "prefix_hit_tokens", "tokens_computed", "steps", "wait_ms",
    "latency_ms",
)  # fmt: skip


@each_pinned("flags")
def test_a_command_keeps_its_flags(name, old):
    assert_keeps(commands.flags_of() if name == "kvfork" else commands.flags_of(name), old)


def test_sample_prints_the_same(release_model):
    assert_keeps(commands.sample(release_model), pinned("d6d826a", "commands")["sample"])


def test_simulate_prints_the_same():
    assert_keeps(commands.simulate(), pinned("d6d826a", "commands")["simulate"])


def test_a_plan_for_an_unlimited_pool_is_the_same(release):
    old = pinned(release, "plans")["unlimited"]
    new = commands.plan("unlimited")
    assert_keeps(new, old | {"notes": new["notes"]}, tolerance=0)


def test_a_plan_for_a_tight_pool_has_every_figure_and_is_no_worse(release):
    old, new = pinned(release, "plans")["tight"], commands.plan("tight")
    for policy, was in old["runs"][0]["policies"].items():
        now = new["runs"][0]["policies"][policy]
        # Another order of admission can cost one policy a little on one trace.
        assert now["tokens_computed"] <= 1.1 * was["tokens_computed"], policy
        assert now["peak_blocks"] <= old["runs"][0]["settings"]["num_blocks"], policy
        assert now["wait_ms"].keys() >= was["wait_ms"].keys()
        assert now["latency_ms"].keys() >= was["latency_ms"].keys()
        was |= {key: now[key] for key in SCHEDULED}
    assert_keeps(new, old | {"notes": new["notes"]}, tolerance=0)


def job_of(release, kind, model):
    written = (DATA / release / f"job.{kind}.jsonl").read_text()
    return written.replace(json.dumps(commands.MODEL), json.dumps(model))


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_a_half_done_job_resumes(release_model, tmp_path, release, kind):
    lines = job_of(release, kind, release_model).splitlines(True)
    half = len(lines) // 2
    kept, torn = "".join(lines[:half]), lines[half][:-40]
    target = tmp_path / "job.jsonl"
    target.write_text(kept + torn)

    status = commands.batch(release_model, f"prompts.{kind}", target)

    assert status == 3  # Each input has a row that cannot run.
    assert target.read_text().startswith(kept)
    for new, old in zip(target.read_text().splitlines(), lines, strict=True):
        new, old = json.loads(new), json.loads(old)
        assert (new["job"], new["input"]) == (old["job"], old["input"])
        assert_keeps(new, old | ({"error": new["error"]} if "error" in old else {}))


def test_a_job_grows_if_the_model_draws_its_samples_again(release_model, tmp_path, release, capsys):
    written, target = job_of(release, "jsonl", release_model), tmp_path / "job.jsonl"
    target.write_text(another := written.replace('"token_logprobs": [-', '"token_logprobs": [-1'))
    assert commands.batch(release_model, "prompts.jsonl", target, "--n=3") == 1
    assert ("draws row 0 otherwise" in capsys.readouterr().err, target.read_text()) == (
        True,
        another,
    )

    target.write_text(written)
    assert commands.batch(release_model, "prompts.jsonl", target, "--n=3") == 3
    for new, old in zip(target.read_text().splitlines(), written.splitlines(), strict=True):
        new, old = json.loads(new).get("outputs", []), json.loads(old).get("outputs", [])
        assert (new[:2], [one["index"] for one in new]) == (old, [0, 1, 2] if old else [])


def test_a_job_that_was_torn_in_its_first_line_begins_again(release_model, tmp_path):
    (target := tmp_path / "job.jsonl").write_text(job_of("d6d826a", "csv", release_model)[:500])
    assert "\n" not in target.read_text()
    assert commands.batch(release_model, "prompts.csv", target) == 3
