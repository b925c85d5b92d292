"""Several tasks fork, change, extend, free and cancel in one small pool, against transformers."""

import asyncio
import random

import pytest
from families import saved
from tiny import check_pool, reference_logprobs

from kvfork import AsyncLLM, SamplingParams

LONGEST, TASKS, OPERATIONS = 64, 4, 40
STOPS = range(100, 120)


class Trees:
    """`tokens` is what each live branch must read as, at any moment that a task can see it."""

    def __init__(self, llm, model, rng):
        self.llm, self.model, self.rng = llm, model, rng
        self.tokens, self.extending, self.drawn, self.seen = {}, set(), [], set()

    def some_tokens(self, most=20):
        return self.rng.choices([5, 6], k=self.rng.randint(0, most))  # Few kinds, for cache hits.

    async def task(self):
        operations = [self.root, self.fork, self.append, self.rewind, self.free, self.score]
        for _ in range(OPERATIONS):
            operation = self.rng.choice([*operations, self.fork, *[self.extend] * 4])
            if self.tokens:
                busy = [branch for branch in self.tokens if branch in self.extending]
                await operation(self.rng.choice(self.rng.choice([busy, []]) or list(self.tokens)))
            else:
                await self.root(None)
            assert all(branch.token_ids == tokens for branch, tokens in self.tokens.items())
            check_pool(self.llm)
            await asyncio.sleep(0)

    async def root(self, _):
        tokens = [5, *self.some_tokens()]
        self.tokens[self.llm.branch(tokens)] = tokens

    async def fork(self, branch):
        self.seen.add(("fork", branch in self.extending))
        self.tokens.update(dict.fromkeys(branch.fork(self.rng.randint(1, 3)), self.tokens[branch]))

    async def append(self, branch):
        added = self.some_tokens(min(20, LONGEST - len(self.tokens[branch])))
        self.change(branch, lambda: branch.append(added), self.tokens[branch] + added)

    async def rewind(self, branch):
        tokens = self.tokens[branch]
        keep = self.rng.randint(1, len(tokens))
        self.change(branch, lambda: branch.rewind(len(tokens) - keep), tokens[:keep])

    def change(self, branch, call, after):
        if branch in self.extending:
            with pytest.raises(ValueError, match="being extended"):
                call()
        else:
            call()
            self.tokens[branch] = after

    async def free(self, branch):
        del self.tokens[branch]
        branch.free()

    async def score(self, branch):
        before = self.tokens[branch]
        tokens = self.some_tokens(min(20, LONGEST - len(before)))
        [logprobs] = await self.llm.logprobs(branch, [tokens])
        self.drawn.append((before, tokens, logprobs))

    async def extend(self, _):
        task = asyncio.create_task(self.extend_some())
        if self.rng.random() < 0.3:
            for _ in range(self.rng.randint(1, 4)):
                await asyncio.sleep(0)
                self.llm.stats()  # Waits for a step, if one is running.
            task.cancel()
        await asyncio.wait([task])
        self.seen.add("cancelled" if task.cancelled() else task.result())

    async def extend_some(self):
        new = self.rng.randint(1, 18)
        fitting = [branch for branch, ids in self.tokens.items() if len(ids) + new <= LONGEST]
        branches = self.rng.sample(fitting, min(len(fitting), self.rng.randint(1, 4)))
        params = SamplingParams(max_tokens=new, seed=0, ignore_eos=True, stop_token_ids=STOPS)
        if self.extending.intersection(branches):
            with pytest.raises(ValueError, match="being extended"):
                await self.llm.extend(branches, params)
            return "refused"
        before = [self.tokens[branch] for branch in branches]
        self.extending.update(branches)
        try:
            outputs = await self.llm.extend(branches, params)
        finally:
            self.extending.difference_update(branches)
        for branch, tokens, output in zip(branches, before, outputs, strict=True):
            self.drawn.append((tokens, output.token_ids, output.token_logprobs))
            self.seen.add(output.finish_reason)
            assert (output.finish_reason == "abort") == (branch not in self.tokens)
            if branch in self.tokens:
                self.tokens[branch] = tokens + output.token_ids
                assert branch.token_logprobs[len(tokens) :] == output.token_logprobs
        return "extended"


@pytest.mark.parametrize(
    ("backend", "block_size", "name", "overlap"),
    [
        ("native", 1, "llama2", True),
        ("native", 3, "llama2", False),
        ("native", 16, "llama2", True),
        ("torch", 3, "llama2", True),
        ("native", 3, "gemma3", True),
        ("native", 3, "lfm2", True),
    ],
)
@pytest.mark.slow
@pytest.mark.grid("16", "gemma3", "lfm2")
def test_random_trees_from_several_tasks(make_llm, backend, block_size, name, overlap):
    model = saved(name)

    async def play(trees):
        await asyncio.wait_for(asyncio.gather(*(trees.task() for _ in range(TASKS))), 120)

    seen = set()
    for seed, policy in enumerate([{}, {}, {"prefix_cache": False}, {"share": False}]):
        rng = random.Random(f"{seed} {block_size}")
        sizes = {"num_blocks": 80 // block_size, "max_batch_tokens": rng.choice([7, 512])}
        llm = make_llm(
            model, AsyncLLM, overlap, backend=backend, block_size=block_size, **sizes, **policy
        )
        trees = Trees(llm, model, rng)
        asyncio.run(play(trees))
        for before, tokens, logprobs in trees.drawn:
            expected = reference_logprobs(model, before, tokens)
            assert logprobs == pytest.approx(expected, abs=1e-3)
        for branch in trees.tokens:
            branch.free()
        assert llm.stats().blocks_used == 0
        seen |= trees.seen
    assert seen >= {("fork", True), "cancelled", "refused", "abort", "length", "stop"}
