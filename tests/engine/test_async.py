import asyncio
import inspect

import pytest
from steps import wait_until
from tiny import prompt_of

from kvfork import LLM, AsyncLLM, BeamSearchParams, SamplingParams

HI = [{"role": "user", "content": "hi"}]


def fixed(max_tokens, n=1):
    return SamplingParams(n=n, max_tokens=max_tokens, seed=1, ignore_eos=True)


@pytest.fixture
def llm(make_llm):
    return make_llm(kind=AsyncLLM)


def test_it_has_the_calls_and_the_arguments_of_llm():
    for name, function in inspect.getmembers(LLM, inspect.isfunction):
        theirs = inspect.signature(getattr(AsyncLLM, name))
        assert list(theirs.parameters) == list(inspect.signature(function).parameters)


def test_every_call_gives_what_llm_gives(make_llm, llm):
    async def play(llm, wait):
        kids = llm.branch(HI).fork(3)
        return [
            await wait(llm.generate(["abc", "abc"], fixed(9, n=2))),
            await wait(llm.generate([])),
            await wait(llm.chat(HI, fixed(9), chat_template_kwargs={"greeting": "yo"})),
            await wait(llm.beam_search("abc", BeamSearchParams(max_tokens=5))),
            await wait(llm.extend(kids, fixed(9))),
            await wait(llm.score(kids, ["a", "bc", ""])),
            await wait(llm.logprobs(kids[:1], ["abc"], temperature=2)),
            [kid.token_logprobs for kid in kids],
            llm.stats(),
        ]

    async def ready(value):
        return value

    async def streamed():
        return [delta async for delta in llm.stream(HI, fixed(9, n=2))]

    # `LLM` blocks a running loop, as in a notebook, but needs nothing of it.
    assert asyncio.run(play(llm, lambda call: call)) == asyncio.run(play(make_llm(), ready))
    assert asyncio.run(streamed()) == list(make_llm().stream(HI, fixed(9, n=2)))


def test_async_with_closes_it(llm):
    async def main():
        async with llm as entered:
            await entered.generate("abc", fixed(1))
        with pytest.raises(ValueError, match="closed"):
            await llm.generate("abc")

    asyncio.run(main())


def test_a_coroutine_for_each_branch_takes_the_steps_of_one_call(llm, steps):
    async def path(branch):
        return [(await llm.extend(branch, fixed(3)))[0].token_ids for _ in range(4)]

    async def main():
        roots = [llm.branch(prompt_of(40)) for _ in range(2)]
        for root in roots:
            await llm.extend(root, fixed(1))
        apart = await asyncio.gather(*map(path, roots[0].fork(64)))
        assert [len(batch.tokens) for batch in steps.batches[2:]] == [64] * 12
        whole = await llm.extend(roots[1].fork(64), fixed(12))
        assert [[t for part in one for t in part] for one in apart] == [o.token_ids for o in whole]

    asyncio.run(main())


async def read(stream):
    async for _ in stream:
        await asyncio.Event().wait()


@pytest.mark.parametrize(
    "work",
    [
        lambda llm, _: llm.generate([prompt_of(50)] * 2, fixed(400, n=3)),
        lambda llm, _: llm.beam_search([prompt_of(50)], BeamSearchParams(max_tokens=400)),
        lambda llm, _: read(llm.stream(prompt_of(50), fixed(400, n=3))),
        lambda llm, kids: llm.extend(kids, [fixed(2), fixed(400)]),
        lambda llm, kids: llm.score(kids, [prompt_of(400, seed) for seed in range(40)]),
    ],
    ids=["generate", "beams", "stream", "extend", "score"],
)
def test_cancelling_stops_the_work_and_leaves_branches_as_they_were(llm, steps, work):
    async def main():
        kids = llm.branch(prompt_of(14)).fork(2)
        await llm.extend(kids, fixed(3))
        before, tokens = llm.stats(), [kid.token_ids for kid in kids]
        steps.hold(after=20)
        task = asyncio.create_task(work(llm, kids))
        await asyncio.to_thread(steps.await_held)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert [kid.token_ids for kid in kids] == tokens
        kids[0].append([5])
        count = len(steps)
        steps.release()
        assert llm.stats().blocks_used == before.blocks_used
        assert len(steps) == count + 1
        assert len((await llm.extend(kids, fixed(3)))[1].token_ids) == 3

    asyncio.run(main())


def test_a_failed_step_fails_its_callers_and_the_next_call_works(llm, steps):
    async def main():
        branch = llm.branch("abc")
        steps.failures.append(MemoryError("no room"))
        calls = llm.extend(branch, fixed(3)), llm.generate("abc", fixed(3))
        errors = await asyncio.gather(*calls, return_exceptions=True)
        assert [str(error) for error in errors] == ["no room"] * 2
        assert len((await llm.extend(branch, fixed(3)))[0].token_ids) == 3

    asyncio.run(main())


def test_a_loop_that_closes_under_a_call_ends_it(llm, steps):
    loop = asyncio.new_event_loop()
    steps.hold()
    stream = llm.stream("abc", fixed(400))
    task = loop.create_task(anext(stream))
    loop.run_until_complete(asyncio.to_thread(steps.await_held))
    loop.close()
    task._log_destroy_pending = False
    steps.release()
    wait_until(lambda: not llm.stats().blocks_used)
    assert len(steps) == 1
    assert asyncio.run(llm.generate("abc", fixed(3)))[0].outputs[0].finish_reason == "length"
