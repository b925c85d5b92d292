"""Calls of every sort at once, whose results are to be the same however the engine runs them."""

import asyncio
import random
from dataclasses import replace

from tiny import prompt_of

from kvfork import BeamSearchParams, SamplingParams, StructuredOutputsParams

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
        {"min_confidence": 4.0, "confidence_window": 3, "top_k": 2},
        {"logprobs_mode": "both", "return_entropy": True, "top_k": 3},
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
        return votes, beams[0].outputs, (await llm.next_logprobs([[5, 6]])).tolist()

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
    [vote], *searched = work[4]
    outputs = [[result.outputs for result in results] for results in (*work[:2], [vote.result])]
    return outputs, work[2:4], vote.counts, searched
