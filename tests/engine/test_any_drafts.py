"""Whatever is drafted, nothing changes but the steps."""

import asyncio
from dataclasses import replace

import pytest
import torch
from any_drafts import AnyDrafts
from families import CASES, RECOMBINED, saved
from mixed_work import STOPPING, mixed_work, without_memory
from safetensors.torch import load_file
from tiny import assert_exact, check_pool, prompt_of, save_tiny

from kvfork import AsyncLLM, SamplingParams

KINDS = pytest.mark.parametrize("name", ["llama2", "gemma3", "lfm2"])
FIXED = SamplingParams(seed=0, max_tokens=40, ignore_eos=True)
FAMILIES = {kind: name for name, (kind, _) in CASES.items() if name not in RECOMBINED}


@pytest.mark.parametrize(("seed", "name"), list(enumerate(FAMILIES.values())))
@pytest.mark.grid("odd", "gemma3", "gpt_oss", "qwen3_5", "lfm2", "glm4_moe")
def test_no_output_delta_or_figure_of_memory_changes(make_llm, monkeypatch, name, seed):
    AnyDrafts(monkeypatch, seed)
    options = {"block_size": [1, 4, 16][seed % 3], "merge": seed % 2 == 0}
    options |= {"kv_dtype": "int8"} if seed % 5 == 0 else {}

    def run(cancelling=False, **more):
        llm = make_llm(saved(name), AsyncLLM, **options, **more)
        work = asyncio.run(asyncio.wait_for(mixed_work(llm, seed, cancelling=cancelling), 60))
        check_pool(llm)
        return work, llm.stats()

    expected, _ = run()
    for overlap in False, True:
        work, stats = run(speculate=True, overlap=overlap)
        assert work == expected
        assert 50 < stats.tokens_accepted < stats.tokens_drafted
        assert stats.bytes_used == stats.states_used == 0
    tight = {"num_blocks": 80 // options["block_size"], "max_batch_tokens": 24}
    work, stats = run(cancelling=True, speculate=True, overlap=seed % 4 < 3, **tight)
    assert without_memory(work) == without_memory(expected)
    assert stats.tokens_accepted > 0


@KINDS
@pytest.mark.parametrize("overlap", [False, True])
def test_samples_are_preempted_among_drafts(make_llm, monkeypatch, name, overlap):
    AnyDrafts(monkeypatch, most=4)
    prompts, params = [prompt_of(9), prompt_of(14)], replace(FIXED, n=6, presence_penalty=1)
    expected = make_llm(saved(name)).generate(prompts, params)
    llm = make_llm(saved(name), block_size=4, num_blocks=40, speculate=True, overlap=overlap)
    assert [one.outputs for one in llm.generate(prompts, params)] == [
        one.outputs for one in expected
    ]
    assert llm.stats().preemptions > 0
    assert llm.stats().tokens_accepted > 50


@KINDS
@pytest.mark.parametrize("right", [0, 0.7, 1])
def test_the_cache_holds_what_it_would_with_no_drafts(make_llm, monkeypatch, tmp_path, name, right):
    AnyDrafts(monkeypatch, right=right)

    def run(speculate):
        llm = make_llm(saved(name), block_size=4, speculate=speculate)
        branches = llm.branch(prompt_of(9)).fork(3)
        llm.extend(branches, STOPPING)
        llm.save(branches, tmp_path / "saved")
        [result] = llm.generate([prompt_of(10)], replace(FIXED, n=3))
        turns = [[*prompt_of(10), *output.token_ids, 5] for output in result.outputs]
        again, stats = llm.generate(turns, replace(FIXED, max_tokens=1)), llm.stats()
        cached = llm.client.ask(lambda engine: list(engine.scheduler.pool.index.keys.values()))
        counts = stats.tokens_computed, stats.prefix_hit_tokens, stats.cow_copies
        file = {name: tensor.tolist() for name, tensor in load_file(tmp_path / "saved").items()}
        return (again, counts, sorted(repr(content) for _, content in cached), file), stats

    (expected, plain), (found, stats) = run(False), run(True)
    assert found == expected
    assert stats.tokens_drafted > 50
    assert (stats.steps < 0.7 * plain.steps) == (right > 0)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("merge", [False, True])
def test_a_processor_sees_each_kept_token_once_and_in_order(make_llm, monkeypatch, overlap, merge):
    AnyDrafts(monkeypatch)
    seen = []

    def watch(tokens, logits):
        seen.append((tokens, logits.tolist()))
        return logits * 20  # Or else samples would not stay merged.

    def run(**options):
        seen.clear()
        llm = make_llm(merge=merge, **options)
        params = replace(FIXED, n=1 + merge, logits_processors=[watch], stop=["zz"])
        return llm.generate([prompt_of(5)], params), list(seen), llm.stats()

    expected, calls, plain = run()
    *found, stats = run(speculate=True, overlap=overlap)
    assert found[0] == expected
    assert sorted(found[1]) == sorted(calls)
    assert merge or found[1] == calls
    assert 15 < stats.tokens_accepted < stats.tokens_drafted
    assert stats.tokens_merged == plain.tokens_merged


def test_merged_samples_keep_drafts_together(make_llm, monkeypatch):
    AnyDrafts(monkeypatch, right=1)
    plain, drafting = make_llm(merge=True), make_llm(merge=True, speculate=True)
    params = replace(FIXED, n=5, temperature=0, frequency_penalty=0.5)
    assert plain.generate([[5]], params) == drafting.generate([[5]], params)
    assert drafting.stats().tokens_merged == plain.stats().tokens_merged == 4 * 39
    assert drafting.stats().steps < 10


@KINDS
def test_a_branch_rewinds_as_cheaply_past_drafts(make_llm, monkeypatch, name):
    monkeypatch.setattr("kvfork.scheduler.kv_cache.checkpoints.MOST_RECOMPUTED", 16)
    AnyDrafts(monkeypatch, right=1)

    def run(speculate):
        llm = make_llm(saved(name), block_size=4, speculate=speculate, prefix_cache=False)
        branch = llm.branch(prompt_of(9))
        outputs = llm.extend(branch, replace(FIXED, max_tokens=70))
        for count in 20, 25:
            branch.rewind(count)
            outputs += llm.extend(branch, replace(FIXED, max_tokens=2))
        return outputs, llm.stats().tokens_computed

    assert run(False) == run(True)


@pytest.mark.parametrize("name", ["llama2", "gemma3", "qwen3_5", "fallback"])
def test_backends_whose_bits_depend_on_the_batch_draft_only_when_told_to(make_llm, tmp_path, name):
    model = save_tiny(tmp_path, "olmo2") if name == "fallback" else saved(name)
    params = replace(FIXED, n=2, max_tokens=16, top_k=5, presence_penalty=0.5)
    for speculate in "auto", True:
        llm = make_llm(
            model, backend="native" if name == "fallback" else "torch", speculate=speculate
        )
        [first], [again] = (llm.generate([prompt_of(9)], params) for _ in range(2))
        assert [one.token_ids for one in first.outputs] == [one.token_ids for one in again.outputs]
        assert_exact(model, again)
        assert (llm.stats().tokens_accepted > 10) == bool(llm.stats().tokens_drafted)
        assert bool(llm.stats().tokens_drafted) == (speculate is True)


@pytest.mark.parametrize("n", [1, 2])
def test_logits_that_are_not_finite_fail_a_sample_among_drafts_too(make_llm, monkeypatch, n):
    AnyDrafts(monkeypatch, right=1)
    llm, params = make_llm(speculate=True, merge=True), replace(FIXED, n=n, temperature=0)
    llm.generate([[5]], params)
    model = llm.client.ask(lambda engine: engine.runner.model)

    def spoilt(first, count, logits=model.logits):
        return logits(first, count).index_fill(0, torch.arange(count)[2:], torch.nan)

    monkeypatch.setattr(model, "logits", spoilt)
    with pytest.raises(FloatingPointError, match="not finite"):
        llm.generate([[5]], params)
    assert llm.stats().blocks_used == 0
