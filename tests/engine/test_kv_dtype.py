"""`kv_dtype="int8"` through the whole engine."""

from dataclasses import replace
from functools import partial

import pytest
from families import DISTINCT, saved
from tiny import VOCAB, prompt_of, reference_logprobs, runner_of, save_tiny

from kvfork import LLM, SamplingParams, plan
from kvfork.loading.trial import check_against

PROMPT = prompt_of(270)  # Past a span of keys.
PARAMS = SamplingParams(n=3, seed=5, max_tokens=12, ignore_eos=True)
BACKENDS = pytest.mark.parametrize("backend", ["native", "torch"])


def outputs(make_llm, model, **options):
    return make_llm(model, kv_dtype="int8", **options).generate([PROMPT], PARAMS)[0].outputs


def assert_close(model, outputs):
    errors = [
        abs(found - exact)
        for one in outputs
        for found, exact in zip(
            one.token_logprobs, reference_logprobs(model, PROMPT, one.token_ids), strict=True
        )
    ]
    assert 1e-5 < sorted(errors)[len(errors) // 2] < 0.1  # Rounding may change an expert.


@pytest.mark.parametrize("name", ["llama2", *DISTINCT])
def test_each_family_comes_close_and_nothing_changes_a_bit(make_llm, name):
    run = partial(outputs, make_llm, saved(name))
    assert_close(saved(name), expected := run())
    assert run(block_size=3, max_batch_tokens=77, threads=3, share=False) == expected
    assert run(num_blocks=19, threads=2) == expected


@pytest.mark.parametrize("name", ["gemma4", "gpt_oss", "qwen3_5"])
def test_the_torch_backend_comes_close(make_llm, name):
    assert_close(saved(name), outputs(make_llm, saved(name), backend="torch", block_size=3))


@BACKENDS
def test_the_adapter_comes_close(make_llm, tmp_path, backend):
    model = save_tiny(tmp_path, "gemma", head_dim=12)
    assert_close(model, outputs(make_llm, model, backend=backend))


@pytest.mark.parametrize("name", ["gemma2", "lfm2"])
def test_a_saved_cache_serves_the_torch_backend_at_another_block_size(make_llm, tmp_path, name):
    make = partial(make_llm, saved(name), backend="torch", kv_dtype="int8")
    llm, other, params = make(), make(block_size=5), replace(PARAMS, n=1, max_tokens=3)
    llm.extend(branches := llm.branch(PROMPT).fork(2), params)
    llm.save(branches, tmp_path / "tree")
    other.release_cache()
    other.extend(loaded := other.load(tmp_path / "tree"), params)
    llm.extend(branches, params)
    for found, expected in zip(loaded, branches, strict=True):
        assert found.token_logprobs == pytest.approx(expected.token_logprobs, abs=1e-2)
    assert other.stats().tokens_computed < 10


@BACKENDS
def test_kv_memory_holds_the_scales(make_llm, tmp_path, backend):
    model = save_tiny(tmp_path, head_dim=64, num_hidden_layers=2, num_key_value_heads=1)
    llm = make_llm(model, backend=backend, kv_dtype="int8", num_blocks=None, kv_memory="1MiB")
    stats, block = llm.stats(), 2 * 16 * (2 * 64 + 4)
    assert (stats.blocks_total, stats.bytes_total) == (2**20 // block, 2**20 // block * block)


@pytest.mark.parametrize("name", ["llama2", "gemma4", "qwen3_5"])
def test_the_planner_counts_the_same_bytes(make_llm, name):
    llm = make_llm(saved(name), kv_dtype="int8", num_blocks=40)
    llm.generate([PROMPT], PARAMS)
    trace = [{"prompt_length": len(PROMPT), "output_length": 12, "n": 3}]
    [run] = plan(trace, saved(name), kv_dtype="int8", num_blocks=40, max_batch_tokens=512)["runs"]
    assert run["settings"]["kv_memory"] == llm.stats().bytes_total
    assert run["policies"]["cow+prefix"]["peak_bytes"] == llm.stats().peak_bytes_used


def test_the_trial_of_a_backend_allows_for_codes_that_round_otherwise(make_llm):
    model = saved("llama2")
    tried, trusted = (
        runner_of(make_llm(model, kv_dtype="int8", backend=one)) for one in ("native", "torch")
    )
    check_against(tried, trusted, VOCAB)
    with pytest.raises(ValueError, match="their logprobs are"):
        check_against(tried, runner_of(make_llm(saved("qwen2"), backend="torch")), VOCAB)


def test_what_is_not_there_is_refused_by_name(tiny_model):
    with pytest.raises(ValueError, match="kv_dtype must be auto or int8, not 'fp8'"):
        LLM(tiny_model, kv_dtype="fp8")
