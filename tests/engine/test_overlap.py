"""Steps that are launched before the last one's tokens are known, on the native backend's bits."""

import asyncio
from dataclasses import replace

import pytest
from families import saved
from mixed_work import STOPPING, mixed_work, without_memory
from tiny import prompt_of

from kvfork import AsyncLLM, StructuredOutputsParams

KINDS = pytest.mark.parametrize("name", ["llama2", "gemma3", "lfm2"])


@KINDS
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.grid(6)
def test_ends_forks_cancellations_and_preemptions_in_flight_change_no_bit(make_llm, name, seed):
    options = {"block_size": [1, 4, 16][seed % 3], "merge": seed % 2 == 0}

    def run(cancelling=False, **more):
        llm = make_llm(saved(name), AsyncLLM, **options, **more)
        work = asyncio.run(asyncio.wait_for(mixed_work(llm, seed, cancelling=cancelling), 60))
        return work, llm.stats()

    expected, _ = run()
    assert run(overlap=True)[0] == expected
    blocks = 80 // options["block_size"]
    tight, stats = run(cancelling=True, overlap=True, num_blocks=blocks, max_batch_tokens=24)
    assert without_memory(tight) == without_memory(expected)
    assert stats.preemptions > 0


@KINDS
def test_a_sample_that_turns_out_to_have_ended_wastes_one_row(make_llm, name):
    plain, ahead = make_llm(saved(name)), make_llm(saved(name), overlap=True)
    [result] = plain.generate([prompt_of(5)], params := replace(STOPPING, n=20, max_tokens=12))
    assert ahead.generate([prompt_of(5)], params) == [result]
    wasted = sum(1 < len(output.token_ids) < 12 for output in result.outputs)
    assert ahead.stats().tokens_computed - plain.stats().tokens_computed == wasted > 5


@KINDS
@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_branch_that_ran_past_its_end_goes_on_at_no_further_cost(make_llm, name, prefix_cache):
    llm = make_llm(saved(name), overlap=True, prefix_cache=prefix_cache)
    branch = llm.branch(prompt_of(9))
    stops = sum(len(llm.extend(branch, STOPPING)[0].token_ids) < 30 for _ in range(8))
    assert llm.stats().tokens_computed == len(branch.token_ids) - 1 + stops
    assert stops > 4


def test_rows_that_wait_for_their_token_do_not_hold_the_others_up(make_llm, steps):
    llm, fixed = make_llm(overlap=True), replace(STOPPING, stop_token_ids=[], max_tokens=20)
    constrained = replace(fixed, structured_outputs=StructuredOutputsParams(regex="[a-f]{99}"))
    llm.generate([[5], [6]], [replace(fixed, n=4), constrained])
    rows = [len(batch.tokens) for batch in steps.batches]
    assert rows[:5] == [2, 5, 4, 5, 4]
    assert sum(rows) == 2 + 5 * 19
    assert rows[20:] == [1] * (len(rows) - 20)
