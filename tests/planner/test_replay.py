import json
import random
import subprocess
import sys

import pytest

from kvfork import cow_memory_simulator, plan
from kvfork.frontends.cli import main


def policies(trace=None, **options):
    return plan(trace, kv_bytes_per_token=10, **options)["runs"][0]["policies"]


def row(time, prompt, output, **more):
    return {"time": time, "prompt_length": prompt, "output_length": output, **more}


@pytest.mark.parametrize("block_size", [1, 4, 16])
def test_an_unlimited_pool_allocates_what_the_closed_form_says(block_size):
    draw = random.Random(block_size)
    trace = [
        row(draw.random(), draw.randint(1, 70), [draw.randint(2, 30) for _ in range(n)])
        for n in [1, 2, 3, 5] * 10
    ]
    expected = [
        cow_memory_simulator(
            r["prompt_length"], len(g := r["output_length"]), [x - 1 for x in g], block_size
        )
        for r in trace
    ]
    found = policies(trace, block_size=block_size, max_batch_tokens=32)
    assert found["cow"]["blocks_allocated"] == sum(m["total_physical_blocks"] for m in expected)
    assert found["cow"]["cow_copies"] == sum(m["cow_events"] for m in expected)
    assert found["unshared"]["blocks_allocated"] == sum(m["total_logical_blocks"] for m in expected)
    assert found["unshared"]["cow_copies"] == 0


def test_one_request_worked_out_by_hand():
    # 100 + 19 cached tokens: 6 shared blocks, and 2 more for each sample with 9 slots empty.
    cow = policies(prompt_length=100, output_length=20, n=3)["cow"]
    assert (cow["peak_blocks"], cow["peak_bytes"], cow["steps"]) == (12, 12 * 16 * 10, 20)
    assert cow["tokens_computed"] == 100 + 3 * 19
    assert cow["waste_bytes"] == 3 * 15 * 10  # The peak begins with one token in each last block.
    assert cow["latency_ms"] == {"p50": 500, "p99": 500}


def test_the_step_time_decides_which_requests_overlap():
    trace = [row(second, 16, 10) for second in range(5)]
    runs = plan(trace, kv_bytes_per_token=1, step_ms=[25, 1000], policy="cow")["runs"]
    assert [run["policies"]["cow"]["peak_blocks"] for run in runs] == [2, 10]


def test_waits_in_a_queue_of_one_seat():
    cow = policies(prompt_length=8, output_length=10, requests=5, max_num_seqs=1)["cow"]
    assert cow["wait_ms"] == {"p50": 2 * 10 * 25, "p99": 4 * 10 * 25}
    assert (cow["peak_blocks"], cow["steps"]) == (2, 50)


def test_idle_time_takes_no_steps():
    assert policies([row(0, 5, 3), row(1e9, 5, 3)])["cow"]["steps"] == 6


def test_a_request_that_can_never_fit_is_rejected_and_the_rest_finish():
    trace = [row(0, 20, 13), row(0, 20, 12), row(9, 99, 1)]
    for figures in policies(trace, num_blocks=2, n=4).values():
        assert (figures["rejected"], figures["peak_blocks"]) == (2, 2)
    assert "No request" in str(plan([row(0, 99, 1)], kv_bytes_per_token=1, num_blocks=1))


@pytest.mark.parametrize(("block_size", "hits"), [(16, 1024), (512, 1024), (100, 1000), (600, 600)])
def test_hash_ids_give_hits_on_whole_blocks(block_size, hits):
    trace = [row(0, 1300, 2, hash_ids=[1, 2, 3]), row(9, 1400, 2, hash_ids=[1, 2, 4])]
    found = policies(trace, block_size=block_size)
    assert found["cow+prefix"]["prefix_hit_tokens"] == hits
    assert found["cow+prefix"]["tokens_computed"] == 2702 - hits
    assert found["cow+prefix"]["peak_blocks"] == -(-1401 // block_size)
    kept = (1300 // block_size) + (1400 // block_size) - hits // block_size
    assert found["cow+prefix"]["peak_cached_blocks"] == kept
    assert found["cow"]["prefix_hit_tokens"] == found["cow"]["peak_cached_blocks"] == 0


def test_prompts_without_hash_ids_share_nothing():
    found = policies([row(0, 64, 2), row(9, 64, 2)], num_blocks=100)
    assert found["cow+prefix"]["prefix_hit_tokens"] == 0


def test_a_rate_spreads_requests_and_no_rate_is_a_warning():
    shape = {"prompt_length": 16, "output_length": 5, "requests": 200}
    assert policies(**shape)["cow"]["peak_blocks"] == 400
    assert policies(**shape, request_rate=1)["cow"]["peak_blocks"] < 10
    assert "Warning" in str(plan(kv_bytes_per_token=1, **shape))
    assert "Warning" not in str(plan(kv_bytes_per_token=1, request_rate=1, **shape))
    slow = [row(100 * i, 16, 5) for i in range(4)]
    assert policies(slow, request_rate=40)["cow"]["steps"] == 3 + 5


@pytest.mark.parametrize(("prompt", "output"), [(16, 64), (50, 200), (200, 200), (1200, 64)])
@pytest.mark.parametrize("n", [4, 8])
@pytest.mark.parametrize("part", [0.1, 0.4])
@pytest.mark.slow
def test_sharing_computes_no_more_than_not_sharing_in_a_tight_pool(prompt, output, n, part):
    blocks = round(part * 24 * (prompt + n * output) / 16)
    found = policies(
        prompt_length=prompt, output_length=output, requests=24, n=n, num_blocks=blocks
    )
    computed = {policy: figures["tokens_computed"] for policy, figures in found.items()}
    assert max(computed.values()) == computed["unshared"]


def test_the_command_sweeps_every_combination(capsys):
    flags = "--prompt-length 50 --output-length 9 --kv-bytes-per-token 1024 --json"
    lists = "--n 1,4 --block-size 8 --block-size 16 --kv-memory 1MiB,2MiB --step-ms 10,25"
    assert main(["plan", *flags.split(), *lists.split()]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["format_version"], result["prompt_tokens"], result["output_tokens"]) == (
        1,
        50,
        9,
    )
    settings = [run["settings"] for run in result["runs"]]
    assert {(s["n"], s["block_size"], s["num_blocks"], s["step_ms"]) for s in settings} == {
        (n, size, slots // size, step)
        for n in (1, 4)
        for size in (8, 16)
        for slots in (1024, 2048)
        for step in (10, 25)
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "n must be at least 1"),
        ({"n": 10**9}, "n must be at most"),
        ({"n": []}, "empty"),
        ({"workers": 0}, "workers must be at least 1"),
        ({"workers": [2, 10**6]}, "workers must be at most"),
        ({"step_ms": 0}, "step_ms"),
        ({"kv_memory": "40"}, "one block takes 160"),
        ({"kv_memory": "1GiB", "num_blocks": 4}, "not both"),
        ({"policy": "best"}, "one of unshared"),
        ({"kv_dtype": "int3"}, "kv_dtype"),
        ({"request_rate": 0}, "request_rate"),
        ({"n": 60_000, "prompt_length": 10**6}, "the limit is"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        policies(**{"prompt_length": 5, "output_length": 5, **options})


def test_planning_does_not_import_torch():
    code = (
        "import sys, kvfork; kvfork.plan(prompt_length=1, output_length=1, kv_bytes_per_token=1);"
        "assert not {'torch', 'transformers', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
