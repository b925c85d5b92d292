"""Steps that are launched before the last one's tokens are known, on the native backend's bits."""

import asyncio
import random
from dataclasses import replace

import pytest
from families import saved
from tiny import prompt_of

from kvfork import AsyncLLM, BeamSearchParams, SamplingParams, StructuredOutputsParams

KINDS = pytest.mark.parametrize("name", ["llama2", "gemma3", "lfm2"])
STOPPING = SamplingParams(seed=0, max_tokens=30, stop_token_ids=range(100, 125), ignore_eos=True)


def halve(tokens, logits):
    return logits / 2


def some_params(rng, n):
    return replace(STOPPING, n=n, **rng.choice([
        {}, {"max_tokens": 1}, {"top_k": 2, "top_logprobs": 2}, {"stop": ["a", "e"]},
        {"repetition_penalty": 1.4, "frequency_penalty": 0.5, "logit_bias": {9: 6, 10: 6}},
        {"min_tokens": 9, "presence_penalty": -2}, {"allowed_token_ids": [7, 8, 100]},
        {"structured_outputs": StructuredOutputsParams(regex="[a-f]{3,9}"), "presence_penalty": 1},
        {"logits_processors": [halve], "frequency_penalty": 1},
    ]))  # fmt: skip


async def mixed_work(llm, seed, *, cancelling):
    async def sample(rng):
        prompts = [prompt_of(rng.randint(1, 30), rng.random()) for _ in range(3)]
        return await llm.generate(prompts, [some_params(rng, rng.randint(1, 5)) for _ in prompts])

    async def stream(rng):
        deltas = [delta async for delta in llm.stream(prompt_of(9), some_params(rng, 3))]
        return sorted(deltas, key=lambda delta: delta.index)

    async def grow(rng):
        level, outputs = llm.branch(prompt_of(11, rng.random())).fork(3), []
        for _ in range(3):
            outputs += await llm.extend(
                level, [replace(some_params(rng, 1), max_tokens=20) for _ in level]
            )
            level = [kid for branch in rng.sample(level, 2) for kid in branch.fork(2)]
        return outputs, await llm.logprobs(level[:1], [prompt_of(9)])

    async def search(rng):
        beams = await llm.beam_search([prompt_of(8)], BeamSearchParams(max_tokens=6))
        votes = await llm.vote([prompt_of(6)], lambda one: len(one.text) % 2, some_params(rng, 9))
        return beams[0].outputs, votes[0].counts, (await llm.next_logprobs([[5, 6]])).tolist()

    async def give_up(rng):
        for _ in range(6 * cancelling):
            task = asyncio.create_task(rng.choice([sample, grow])(rng))
            for _ in range(rng.randint(1, 9)):
                await asyncio.sleep(0)
                llm.stats()
            task.cancel()
            await asyncio.wait([task])
            if rng.random() < 0.3:
                llm.release_cache()

    parts = sample, sample, stream, grow, search, give_up
    return await asyncio.gather(*(one(random.Random(f"{seed} {i}")) for i, one in enumerate(parts)))


def without_memory(work):
    return [[result.outputs for result in results] for results in work[:2]], work[2:]


@KINDS
@pytest.mark.parametrize("seed", range(6))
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
