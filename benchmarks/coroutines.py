"""64 coroutines that each extend a branch of their own, against one `extend` of all 64."""

import asyncio
import random
import time
from functools import partial

from workloads import MODELS, TEMPERATURE, TOP_K, TOP_P, random_prompt

from kvfork import AsyncLLM, SamplingParams

BRANCHES, PROMPT, RUNS = 64, 256, 4


async def seconds(llm: AsyncLLM, rounds: int, tokens: int, *, apart: bool) -> float:
    params = SamplingParams(
        max_tokens=tokens, ignore_eos=True, temperature=TEMPERATURE, top_k=TOP_K, top_p=TOP_P
    )

    async def grow(branches) -> None:
        for _ in range(rounds):
            await llm.extend(branches, params)

    kids, start = (
        llm.branch(random_prompt(random.Random(), PROMPT)).fork(BRANCHES),
        time.perf_counter(),
    )
    await (asyncio.gather(*map(grow, kids)) if apart else grow(kids))
    return time.perf_counter() - start


async def main() -> None:
    print("| calls of each | tokens a call | one call, s | coroutines, s | ratio |")
    print("| --- " * 5 + "|")
    async with AsyncLLM(MODELS["135M"], speculate=False) as llm:
        for rounds, tokens in ((1, 32), (8, 4), (32, 1)):
            run = partial(seconds, llm, rounds, tokens)
            pairs = [(await run(apart=False), await run(apart=True)) for _ in range(RUNS)]
            one, apart = map(min, zip(*pairs, strict=True))
            print(f"| {rounds} | {tokens} | {one:.2f} | {apart:.2f} | {apart / one:.2f} |")


if __name__ == "__main__":
    asyncio.run(main())
