"""Blocks and scheduling, on a real model."""

import gc
import random

import pytest
from tiny import CONTEXT, VOCAB, assert_exact, prompt_of, save_tiny

from kvfork import SamplingParams, cow_memory_simulator
from kvfork.backends.runner import Runner


def fixed(n, max_tokens, **more):
    return SamplingParams(n=n, max_tokens=max_tokens, seed=1, ignore_eos=True, **more)


def tokens(results):
    return [[output.token_ids for output in result.outputs] for result in results]


@pytest.mark.parametrize("length", [1, 15, 16, 17, 32])
@pytest.mark.parametrize("block_size", [1, 16])
def test_each_sample_is_as_if_alone(make_llm, tiny_model, backend, length, block_size):
    llm = make_llm(backend=backend, block_size=block_size)
    [result] = llm.generate([prompt_of(length)], fixed(3, 20))
    assert_exact(tiny_model, result)
    assert result.memory == cow_memory_simulator(length, 3, [19] * 3, block_size)


def test_one_new_token_copies_nothing(make_llm):
    llm = make_llm()
    [result] = llm.generate([[5]], fixed(4, 1))
    assert [len(output.token_ids) for output in result.outputs] == [1] * 4
    assert llm.stats().cow_copies == result.memory["cow_events"] == 0


def test_the_prompt_is_computed_once(make_llm):
    llm = make_llm()
    llm.generate([prompt_of(200)], fixed(16, 10))
    assert llm.stats().tokens_computed == 200 + 16 * 9


@pytest.mark.parametrize("seed", range(8))
def test_memory_is_the_closed_form_for_uneven_samples(make_llm, seed):
    rng = random.Random(seed)
    size, length = rng.choice([1, 4, 16]), rng.randint(1, 60)
    params = fixed(6, 40, min_tokens=2, stop_token_ids=list(range(20, 50)))
    llm, unshared = make_llm(block_size=size), make_llm(block_size=size, share=False)
    for _ in range(2):  # The second time from the prefix cache.
        [result] = llm.generate([prompt_of(length)], params)
        lengths = [len(output.token_ids) - 1 for output in result.outputs]
        assert len(set(lengths)) > 1
        assert result.memory == cow_memory_simulator(length, 6, lengths, size)
    [baseline] = unshared.generate([prompt_of(length)], params)
    assert baseline.memory["total_physical_blocks"] == result.memory["total_logical_blocks"]
    assert baseline.memory["total_logical_blocks"] == result.memory["total_logical_blocks"]
    assert baseline.memory["cow_events"] == unshared.stats().cow_copies == 0


@pytest.mark.parametrize(("share", "peak"), [(True, 256), (False, 4224)])
def test_peak_blocks_of_a_long_prompt(make_llm, tmp_path, share, peak):
    llm = make_llm(save_tiny(tmp_path, max_position_embeddings=4096), num_blocks=10**4, share=share)
    llm.generate([prompt_of(2048)], fixed(32, 64))
    assert llm.stats().peak_blocks_used == peak


@pytest.mark.parametrize("options", [{}, {"share": False}, {"prefix_cache": False}], ids=str)
@pytest.mark.parametrize(
    ("length", "n", "new", "num_blocks"),
    [
        (100, 32, 12, 7),  # Room for the prompt and one sample.
        (20, 4, 10, 2),
        (20, 4, 10, 3),  # Runs out on the step of the fork.
        (28, 4, 10, 5),  # Runs out as the samples cross into a new block.
        (20, 3, 12, 2),  # Exactly the pool.
    ],
)
@pytest.mark.slow
@pytest.mark.grid(10)
def test_a_small_pool_changes_no_sample(make_llm, backend, options, length, n, new, num_blocks):
    params = fixed(n, new, repetition_penalty=1.3, frequency_penalty=0.5, presence_penalty=0.5)
    small = make_llm(backend=backend, num_blocks=num_blocks, **options)
    expected = make_llm(backend=backend).generate([prompt_of(length)], params)
    assert tokens(small.generate([prompt_of(length)], params)) == tokens(expected)
    assert small.stats().blocks_used == 0
    assert small.stats().preemptions > 0 or options == {"share": False}


def test_prompts_of_very_different_lengths(make_llm, tiny_model, backend):
    llm = make_llm(backend=backend, max_batch_tokens=100)
    for result in llm.generate([prompt_of(n) for n in (1, 480, 7, 260, 33)], fixed(2, 8)):
        assert_exact(tiny_model, result)


@pytest.mark.parametrize(
    ("prompts", "max_tokens", "error", "message"),
    [
        ([prompt_of(20)], 13, ValueError, "needs 33 tokens.*pool holds 32"),
        ([prompt_of(32)], None, ValueError, "needs 33 tokens.*pool holds 32"),
        ([prompt_of(CONTEXT + 1)], 1, ValueError, f"context holds {CONTEXT}"),
        ([[5], [6], []], 1, ValueError, "prompt 2: the prompt is empty"),
        (["a", ""], 1, ValueError, "prompt 1: the prompt is empty"),
        ([[5], [VOCAB]], 1, ValueError, f"prompt 1: token id {VOCAB} is outside"),
        ([[5], [-1]], 1, ValueError, "prompt 1: token id -1 is outside"),
        ([[5], [1.5]], 1, TypeError, "prompt 1: a token id must be an integer"),
        ([[5], None], 1, TypeError, "prompt 1"),
        (["\ud800"], 1, ValueError, "prompt 0.*surrogate"),
        (b"bytes", 1, TypeError, "prompts must be"),
    ],
)
def test_bad_prompts_are_refused_and_nothing_stays(make_llm, prompts, max_tokens, error, message):
    llm = make_llm(num_blocks=2)
    with pytest.raises(error, match=message):
        llm.generate(prompts, SamplingParams(max_tokens=max_tokens))
    llm.generate([prompt_of(20)], fixed(1, 12))
    assert llm.stats().tokens_computed == 31


@pytest.mark.parametrize(("num_blocks", "new"), [(2, 12), (100, CONTEXT - 20)])
def test_no_max_tokens_runs_to_the_end_of_the_pool_or_the_context(make_llm, num_blocks, new):
    [result] = make_llm(num_blocks=num_blocks).generate([prompt_of(20)], fixed(2, None))
    assert [(len(o.token_ids), o.finish_reason) for o in result.outputs] == [(new, "length")] * 2


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("at", range(5))
def test_a_failed_step_leaks_nothing(make_llm, monkeypatch, error, at):
    llm, prompts, run = make_llm(max_batch_tokens=32), [prompt_of(70), prompt_of(9)], Runner.launch
    calls = iter(range(100))

    def failing(*arguments):
        if next(calls) == at:
            raise error
        return run(*arguments)

    monkeypatch.setattr(Runner, "launch", failing)
    with pytest.raises(error):
        llm.generate(prompts, fixed(3, 6))
    assert llm.stats().blocks_used == 0
    assert llm.generate(prompts, fixed(3, 6)) == make_llm().generate(prompts, fixed(3, 6))


@pytest.mark.parametrize("taken", [0, 1, 7])
def test_a_dropped_stream_gives_its_blocks_back(make_llm, taken):
    llm = make_llm()
    stream = llm.stream(prompt_of(40), fixed(3, 50))
    for _ in range(taken):
        next(stream)
    del stream
    gc.collect()
    assert llm.stats().blocks_used == 0


def test_a_stream_and_other_calls_interleave(make_llm):
    llm = make_llm()
    [expected] = llm.generate([prompt_of(40)], fixed(1, 9))
    stream = llm.stream(prompt_of(40), fixed(1, 9))
    first = next(stream)
    llm.generate([prompt_of(5)], fixed(2, 30))
    assert [t for d in (first, *stream) for t in d.token_ids] == expected.outputs[0].token_ids


def test_a_closed_engine_says_so(make_llm):
    with make_llm() as llm:
        branch = llm.branch("abc")
        llm.extend(branch, fixed(1, 30))
    for call in (llm.generate, llm.branch, llm.beam_search):
        with pytest.raises(ValueError, match="closed"):
            call("abc")
    branch.free()
    assert llm.stats().blocks_used == 0
