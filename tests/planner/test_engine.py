"""The plan is the engine's: both drive one scheduler, and must count the same."""

import random

import pytest
from families import saved

from kvfork import LLM, SamplingParams, plan

BLOCK_SIZE = 4
ENGINE_OPTIONS = {"unshared": {"share": False}, "cow": {"prefix_cache": False}, "cow+prefix": {}}


@pytest.mark.parametrize("policy", ENGINE_OPTIONS)
@pytest.mark.parametrize(("num_blocks", "max_batch_tokens"), [(16, 64), (24, 16), (5000, 64)])
@pytest.mark.parametrize("name", ["llama2", "mistral", "gemma4", "qwen3_5", "lfm2"])
def test_the_engine_and_the_planner_agree(name, policy, num_blocks, max_batch_tokens):
    model = saved(name)
    draw = random.Random(0)
    common = [draw.randrange(3, 300) for _ in range(9)]
    # Prompt tokens after the common ones, output length, n.
    shapes = [(14, 20, 4), (7, 25, 3), (22, 1, 2), (3, 30, 1), (10, 12, 6)]
    prompts = [common + [draw.randrange(3, 300) for _ in range(own)] for own, _, _ in shapes]
    trace = [
        {"prompt_length": len(prompt), "output_length": length, "n": n, "hash_ids": prompt}
        for prompt, (_, length, n) in zip(prompts, shapes, strict=True)
    ]
    pool = {
        "block_size": BLOCK_SIZE,
        "num_blocks": num_blocks,
        "max_batch_tokens": max_batch_tokens,
    }
    params = [
        SamplingParams(n=n, max_tokens=length, ignore_eos=True, seed=0) for _, length, n in shapes
    ]
    with LLM(model, speculate=False, **pool, **ENGINE_OPTIONS[policy]) as llm:
        llm.generate(prompts, params)
        stats = llm.stats()
    result = plan(trace, model, policy=policy, kv_dtype="float32", hash_block_size=1, **pool)
    planned = result["runs"][0]["policies"][policy]

    assert (stats.preemptions > 0) == (num_blocks < 5000)
    assert result["runs"][0]["settings"]["kv_memory"] == stats.bytes_total
    assert planned["peak_bytes"] == stats.peak_bytes_used
    assert planned["peak_states"] == stats.peak_states_used
    assert planned["peak_blocks"] == stats.peak_blocks_used
    for count in ("cow_copies", "preemptions", "tokens_computed", "prefix_hit_tokens"):
        assert planned[count] == getattr(stats, count), count
