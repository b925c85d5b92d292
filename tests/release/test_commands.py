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


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_a_half_done_job_resumes(release_model, tmp_path, release, kind):
    written = (DATA / release / f"job.{kind}.jsonl").read_text()
    lines = written.replace(json.dumps(commands.MODEL), json.dumps(release_model)).splitlines(True)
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
