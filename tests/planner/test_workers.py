"""A plan for several workers."""

import json

import pytest

from kvfork import plan
from kvfork.frontends.cli import main


def figures(trace=None, policy="cow+prefix", **options):
    (run,) = plan(trace, kv_bytes_per_token=10, policy=policy, **options)["runs"]
    return run["policies"][policy]


def conversations(count, turns):
    """All begin with one system prompt, and each turn adds 1,024 tokens."""
    return [
        {
            "time": 10 * turn + talk / 100,
            "prompt_length": 1024 * (turn + 2),
            "output_length": 20,
            "hash_ids": ["system", *(f"{talk}.{piece}" for piece in range(2 * turn + 3))],
        }
        for turn in range(turns)
        for talk in range(count)
    ]


def test_equal_requests_make_each_worker_a_copy_of_one():
    shape = {"prompt_length": 40, "output_length": 30, "n": 3, "num_blocks": 20}
    one, three = figures(**shape, requests=4), figures(**shape, requests=12, workers=3)
    assert one["preemptions"]
    assert (one["total_peak_bytes"], one["workers"][0]["peak_bytes"]) == (one["peak_bytes"],) * 2
    counts = "blocks_allocated cow_copies preemptions prefix_hit_tokens tokens_computed steps"
    tripled = {key: 3 * one[key] for key in [*counts.split(), "total_peak_bytes", "workers"]}
    assert three == one | tripled


def test_turns_meet_their_cache_and_the_load_is_even():
    trace = conversations(16, 3)
    one = figures(trace, block_size=512, num_blocks=4 * 40)
    four = figures(trace, block_size=512, num_blocks=40, workers=4)
    assert four["prefix_hit_tokens"] == one["prefix_hit_tokens"] - 3 * 512  # The system prompt.
    assert max(four["imbalance"].values()) < 1.3


def test_equal_hash_ids_after_different_ones_are_no_reason_to_meet():
    trace = [
        {"prompt_length": 1024, "output_length": 2, "hash_ids": [first, 0]} for first in range(4)
    ]
    assert [one["requests"] for one in figures(trace, workers=4)["workers"]] == [1] * 4


@pytest.mark.parametrize("policy", ["unshared", "cow"])
def test_a_large_n_is_split_with_the_same_samples(policy):
    trace = [{"prompt_length": 32, "output_length": [2] * 63 + [10]}]
    one, four = figures(trace, policy), figures(trace, policy, workers=4)
    assert four["tokens_computed"] == one["tokens_computed"] + 3 * 32
    assert (four["latency_ms"], four["wait_ms"]) == (one["latency_ms"], one["wait_ms"])
    assert [w["tokens_computed"] - 32 for w in four["workers"]] == [16, 16, 16, 15 + 9]


def test_the_total_is_of_one_moment():
    trace = [{"time": time, "prompt_length": 16, "output_length": 5} for time in (0, 9)]
    found = figures(trace, workers=4)
    assert [worker["peak_bytes"] for worker in found["workers"]] == [320, 320, 0, 0]
    assert (found["total_peak_bytes"], found["imbalance"]["requests"]) == (320, 2)


def test_a_request_must_fit_one_worker():
    result = plan(prompt_length=40, output_length=1, kv_bytes_per_token=1, num_blocks=2, workers=8)
    assert result["runs"][0]["policies"]["cow"]["rejected"] == 1
    assert str(result).splitlines()[0].startswith("No request")


def test_states_and_devices_are_of_one_worker(tmp_path):
    config = {
        "model_type": "lfm2",
        "num_hidden_layers": 2,
        "layer_types": ["conv", "full_attention"],
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = {"prompt_length": 40, "output_length": 5, "n": 2, "tensor_parallel_size": 2}
    one, two = (
        plan(None, tmp_path, **options, requests=count, workers=count)["runs"][0]["policies"]
        for count in (1, 2)
    )
    assert one["cow"]["state_bytes"] == two["cow"]["state_bytes"] > 0
    assert two["cow"]["total_peak_bytes"] == 2 * one["cow"]["peak_bytes"]


def test_the_command_sweeps_workers(capsys):
    flags = f"plan --prompt-length 16 --output-length 1 --requests 6 --kv-bytes-per-token {2**26}"
    assert main([*flags.split(), "--workers", "1,4", "--json"]) == 0
    runs = json.loads(capsys.readouterr().out)["runs"]
    assert [run["settings"]["workers"] for run in runs] == [1, 4]
    assert main([*flags.split(), "--workers", "1,4"]) == 0
    answer, one, four, _ = capsys.readouterr().out.split("\n\n")
    assert "on 4 workers, this traffic needs 2.00 GiB" in answer
    assert "all together peak at 6.00 GiB" in answer
    assert "busiest" not in one
    assert four.split()[-3:] == ["6.00", "1.33x", "1.33x"]


@pytest.mark.slow
def test_the_report_shows_the_load_of_each_worker(tmp_path):
    report = tmp_path / "plan.html"
    plan(prompt_length=9, output_length=3, kv_bytes_per_token=2**20, workers=[1, 2], report=report)
    page = report.read_text("utf-8")
    assert (page.count("<svg"), page.count("in all GiB")) == (5, 1)
    assert "the busiest worker computes 2.00 times the mean" in page
