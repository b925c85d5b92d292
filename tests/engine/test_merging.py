"""Samples with the same tokens run as one, and no bit of a result shows it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from families import DISTINCT, saved
from tiny import EOS, check_pool, prompt_of

from kvfork import AsyncLLM, SamplingParams

PROMPT = prompt_of(37)
# Few tokens to choose from, so that samples coincide, part and end at every depth.
NARROW = SamplingParams(
    n=24, seed=3, max_tokens=7, top_logprobs=2, frequency_penalty=0.2,
    logit_bias={5: 30, 6: 28.5, EOS: 27.5},
)  # fmt: skip
ONE = replace(NARROW, n=1)


def distinct_prefixes(outputs):
    """Those that had to be computed, which a sample's last token never is."""
    return len({tuple(o.token_ids[:end]) for o in outputs for end in range(1, len(o.token_ids))})


@pytest.mark.parametrize("name", ["llama2", "mistral", *DISTINCT])
def test_only_the_prompt_and_the_distinct_prefixes_are_computed(make_llm, name):
    plain, merged = make_llm(saved(name)), make_llm(saved(name), merge=True)
    expected = plain.generate([PROMPT], NARROW)[0].outputs
    assert merged.generate([PROMPT], NARROW)[0].outputs == expected
    stats = merged.stats()
    assert stats.tokens_computed == 37 + distinct_prefixes(expected)
    assert stats.tokens_merged == plain.stats().tokens_computed - stats.tokens_computed > 20
    assert (plain.stats().tokens_merged, stats.bytes_used) == (0, 0)

    for options in ({"num_blocks": 3}, {"num_blocks": 5, "share": False}, {"max_batch_tokens": 2}):
        llm = make_llm(saved(name), merge=True, **options)
        assert llm.generate([PROMPT], NARROW)[0].outputs == expected, options
    streamed = [[] for _ in expected]
    for delta in merged.stream(PROMPT, NARROW):
        streamed[delta.index] += delta.token_logprobs
    assert streamed == [output.token_logprobs for output in expected]


def test_greedy_samples_hold_one_state(make_llm):
    llm = make_llm(saved("qwen3_5"), merge=True)
    llm.generate([PROMPT], SamplingParams(n=50, temperature=0, max_tokens=20, ignore_eos=True))
    assert (llm.stats().peak_states_used, llm.stats().tokens_computed) == (1, 37 + 19)


@pytest.mark.parametrize("name", ["llama2", "gemma3", "lfm2"])
@pytest.mark.parametrize("options", [{}, {"num_blocks": 4}, {"prefix_cache": False}], ids=str)
def test_siblings_in_one_extend_merge(make_llm, name, options):
    def grow(llm):
        kids = llm.branch(PROMPT).fork(24)
        for kid in kids[::2]:
            kid.append([9])
        lengths = [replace(ONE, max_tokens=1 + index % 4) for index in range(24)]
        outputs = [llm.extend(kids, params) for params in (lengths, ONE, lengths)]
        check_pool(llm)
        return outputs, [(kid.token_ids, kid.token_logprobs, kid.finished) for kid in kids]

    plain = make_llm(saved(name), **options)
    merged = make_llm(saved(name), merge=True, **options)
    assert grow(merged) == grow(plain)
    assert merged.stats().tokens_merged > 40
    assert merged.stats().bytes_used == 0


def test_an_extend_computes_each_distinct_prefix_once(make_llm):
    llm = make_llm(merge=True, prefix_cache=False)
    kids = llm.branch(PROMPT).fork(24)
    outputs = llm.extend(kids, ONE)
    before = llm.stats().tokens_computed
    assert before == 37 + distinct_prefixes(outputs)
    llm.score(kids, [[5]])
    assert llm.stats().tokens_computed == before + 24


@pytest.mark.parametrize("freed", [[0], [1], [0, 1, 2], [0, 1, 2, 3]], ids=str)
@pytest.mark.parametrize("step", [1, 4])
def test_freeing_a_merged_branch_ends_only_its_part(make_llm, steps, freed, step):
    greedy = SamplingParams(temperature=0, max_tokens=9, ignore_eos=True)
    [expected] = make_llm().generate([PROMPT], greedy)[0].outputs

    async def main():
        llm = make_llm(kind=AsyncLLM, merge=True, max_batch_tokens=20)
        kids = llm.branch(PROMPT).fork(4)
        steps.hold(step)
        task = asyncio.create_task(llm.extend(kids, greedy))
        await asyncio.to_thread(steps.await_held)
        for index in freed:
            kids[index].free()
        steps.release()
        return await task

    for index, output in enumerate(asyncio.run(main())):
        assert output.finish_reason == ("abort" if index in freed else "length")
        assert index in freed or output.token_logprobs == expected.token_logprobs


def test_a_failed_merged_extend_leaves_its_branches_as_they_were(make_llm, steps):
    llm = make_llm(merge=True)
    kids = llm.branch(PROMPT).fork(12)
    steps.hold(3)
    with ThreadPoolExecutor() as threads:
        call = threads.submit(llm.extend, kids, ONE)
        steps.await_held()
        steps.failures.append(KeyError("broken"))
        steps.release()
        with pytest.raises(KeyError):
            call.result()
    assert all(kid.token_ids == PROMPT for kid in kids)
    other = make_llm()
    assert llm.extend(kids, ONE) == other.extend(other.branch(PROMPT).fork(12), ONE)
