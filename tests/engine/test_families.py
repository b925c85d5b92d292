"""Windows, experts and recurrent state through the whole engine."""

import asyncio
import re

import pytest
import torch
from families import DISTINCT, RECURRENT, saved
from tiny import assert_exact, prompt_of, reference, reference_logprobs

from kvfork import AsyncLLM, BeamSearchParams, SamplingParams, cow_memory_simulator

PROMPT = prompt_of(270)  # Past a span of keys.
EACH = pytest.mark.parametrize("name", DISTINCT)
HYBRID = pytest.mark.parametrize("name", ["mistral", "gemma3", *RECURRENT])


def params(n=4, new=24):
    return SamplingParams(n=n, seed=5, max_tokens=new, ignore_eos=True, top_logprobs=2)


@EACH
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.slow
@pytest.mark.grid(8)
def test_nothing_else_changes_a_bit(make_llm, name, dtype):
    def engine(**options):
        return make_llm(saved(name), dtype=dtype, **options)

    llm = engine()
    expected = llm.generate([PROMPT], params())[0].outputs
    for options in [
        {"share": False},
        {"prefix_cache": False},
        {"max_batch_tokens": 3, "threads": 2},
        {"max_batch_tokens": 77, "threads": 5},
        *({"block_size": size} for size in (1, 3, 48)),
        {"num_blocks": 19},
        {"num_blocks": 21, "prefix_cache": False},
    ]:
        assert engine(**options).generate([PROMPT], params())[0].outputs == expected, options
    assert llm.generate([PROMPT], params(n=70))[0].outputs[:4] == expected
    assert llm.stats().prefix_hit_tokens == 256
    others = [prompt_of(9), [*PROMPT[:100], 7], PROMPT, prompt_of(300)]
    assert engine().generate(others, params())[2].outputs == expected
    sample = expected[3]
    assert llm.logprobs(llm.branch(PROMPT), [sample.token_ids]) == [sample.token_logprobs]


@HYBRID
def test_a_tree_is_the_same_with_or_without_cache_and_eviction(make_llm, name):
    def grow(llm):
        level = [llm.branch(prompt_of(70))]
        kept = list(level)
        for _ in range(3):
            level = [kid for branch in level for kid in branch.fork(3)]
            llm.extend(level, params(1, 11))
            kept += level
        return [(branch.token_ids, branch.token_logprobs) for branch in kept]

    expected = grow(make_llm(saved(name)))
    for num_blocks in (7, 16):
        for options in ({}, {"prefix_cache": False}, {"share": False}):
            assert grow(make_llm(saved(name), num_blocks=num_blocks, **options)) == expected


@EACH
@pytest.mark.slow
def test_beams_are_those_of_transformers(make_llm, name):
    prompt = prompt_of(21)
    expected = reference(saved(name)).generate(
        torch.tensor([prompt]), num_beams=3, num_return_sequences=3, max_new_tokens=14,
        do_sample=False, eos_token_id=None,
    )  # fmt: skip
    search = BeamSearchParams(beam_width=3, max_tokens=14, ignore_eos=True)
    for num_blocks in (3, 2048):
        [result] = make_llm(saved(name), num_blocks=num_blocks).beam_search([prompt], search)
        assert [output.token_ids for output in result.outputs] == expected[:, 21:].tolist()


@HYBRID
@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.parametrize("num_blocks", [20, 2048])
def test_a_rewind_to_long_before_the_window_is_exact(make_llm, name, prefix_cache, num_blocks):
    llm = make_llm(saved(name), prefix_cache=prefix_cache, num_blocks=num_blocks)
    branch = llm.branch(PROMPT)
    llm.extend(branch, params(1, 40))
    branch.rewind(40 + 201)
    [output] = llm.extend([branch], params(1, 5))
    expected = reference_logprobs(saved(name), PROMPT[:69], output.token_ids)
    assert output.token_logprobs == pytest.approx(expected, abs=1e-3)


@HYBRID
def test_blocks_count_positions_and_the_prompt_is_computed_once(make_llm, name):
    llm = make_llm(saved(name))
    [result] = llm.generate([PROMPT], params(6, 40))
    stats = llm.stats()
    assert result.memory == cow_memory_simulator(270, 6, [39] * 6, 16)
    assert stats.peak_blocks_used == result.memory["total_physical_blocks"]
    assert stats.tokens_computed == 270 + 6 * 39
    assert (stats.bytes_used, stats.states_used) == (0, 0)


def test_bytes_are_those_of_each_kind(make_llm):
    llm = make_llm(saved("gemma3"), max_batch_tokens=16)
    llm.extend(branch := llm.branch(PROMPT), params(1, 3))
    layer, stats = 2 * 2 * 10 * 16 * 4, llm.stats()
    assert len(branch.token_ids) == 273
    assert stats.bytes_total == 2048 * 3 * layer
    assert stats.bytes_used == (17 + 2 * 2) * layer  # Two blocks of each of two window layers.


@pytest.mark.parametrize("name", RECURRENT)
def test_a_thousand_idle_forks_hold_one_state(make_llm, name):
    llm = make_llm(saved(name))
    llm.extend(root := llm.branch(PROMPT), params(1, 2))
    before, kids = llm.stats(), root.fork(1000)
    assert (llm.stats().states_used, llm.stats().bytes_used) == (1, before.bytes_used)
    del kids[2:]
    llm.extend(kids[0], params(1, 2))
    states = re.findall(r"\(state (\d+)\)x(\d+)", repr(llm.tree()))
    assert [holders for _, holders in states] == ["2", "1", "2"]
    assert states[0] == states[2]


@pytest.mark.parametrize("name", RECURRENT)
def test_samples_run_in_waves_from_one_state(make_llm, name):
    llm = make_llm(saved(name), num_blocks=19)
    [result] = llm.generate([PROMPT], params(30, 10))
    assert_exact(saved(name), result)
    assert llm.stats().peak_states_used < 30
    assert llm.stats().tokens_computed < 2 * 270 + 30 * 9


@HYBRID
def test_a_pool_too_small_names_the_size_that_it_needs(make_llm, name):
    with pytest.raises(ValueError, match="kv_memory must be at least") as refusal:
        make_llm(saved(name), num_blocks=1).generate([PROMPT], params())
    size = int(re.search(r"([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))
    [result] = make_llm(saved(name), num_blocks=None, kv_memory=size).generate([PROMPT], params())
    assert_exact(saved(name), result)
    with pytest.raises(ValueError, match="kv_memory"):
        make_llm(saved(name), num_blocks=None, kv_memory=size - 1).generate([PROMPT], params())


@HYBRID
def test_a_cancelled_extend_and_a_fork_during_one_are_exact(make_llm, name):
    async def main():
        llm = make_llm(saved(name), kind=AsyncLLM, num_blocks=64)
        branch = llm.branch(PROMPT)
        task = asyncio.create_task(llm.extend(branch, params(1, 200)))
        while llm.stats().tokens_computed < 300 and not task.done():
            await asyncio.sleep(0)
        [kid] = branch.fork(1)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        befores = [kid.token_ids, branch.token_ids]
        return zip(befores, await llm.extend([kid, branch], params(1, 5)), strict=True)

    for before, output in asyncio.run(main()):
        expected = reference_logprobs(saved(name), before, output.token_ids)
        assert output.token_logprobs == pytest.approx(expected, abs=1e-3)
