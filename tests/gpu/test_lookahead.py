"""Steps that run ahead of the scheduler. On a CPU, PyTorch's operators stand in for the kernels."""

import random
import re

import numpy as np
import pytest
import torch
from decoder_cases import expected_states
from tiny import assert_exact, prompt_of, reference, reference_logits, runner_of

from kvfork import BeamSearchParams, SamplingParams, StructuredOutputsParams
from kvfork.backends.batch import Batch
from kvfork.backends.torch.backend import TorchBackend
from kvfork.backends.torch.decoder import TorchDecoder
from kvfork.backends.triton import lookahead, platform
from kvfork.backends.triton.graphs import GraphedDecoder
from kvfork.core.cache.kinds import Kind
from kvfork.sampling.draw import Draw


class Replaying(TorchDecoder):
    def replay(self, batch, tokens):
        batch.tokens[:] = tokens
        TorchDecoder.forward(self, batch)
        return True


@pytest.fixture
def make(make_llm, device, monkeypatch):
    """Makes an engine, and a list that gets "own" or "ahead" for each of its forward passes."""

    def open_tuned(self, spec, shape):
        backend = TorchBackend(shape, device, self._spare_blocks(shape))
        return lookahead.LookaheadRunner(Replaying(spec, backend), backend)

    def make(**options):
        if device.type == "cpu":
            monkeypatch.setattr(platform.TritonPlatform, "open_tuned", open_tuned)
        llm, passes = make_llm(backend="triton-graphs", device=device, **options), []
        model = runner_of(llm).model
        assert isinstance(model, Replaying | GraphedDecoder)
        runner_of(llm).backend.cache.fill_(torch.nan)
        forward, replay = model.forward, model.replay

        def noted_replay(batch, tokens=None):
            passes.extend([] if tokens is None else ["ahead"])
            return replay(batch, tokens)

        model.forward = lambda batch: passes.append("own") or forward(batch)
        model.replay = noted_replay
        return llm, passes

    return make


def params(n, max_tokens, **options):
    return SamplingParams(n=n, max_tokens=max_tokens, seed=0, ignore_eos=True, **options)


def test_steady_decoding_runs_ahead_across_blocks_and_as_samples_end(make, tiny_model):
    llm, passes = make(block_size=4)
    prompts = [prompt_of(length) for length in (5, 6, 7)]
    for result in llm.generate(prompts, [params(2, 9), params(3, 20), params(2, 14)]):
        assert_exact(tiny_model, result)
    assert passes == ["own"] * 4 + ["ahead"] * 17  # The last is in vain.


def test_a_step_with_too_few_spare_blocks_waits_its_turn(make, tiny_model, monkeypatch):
    monkeypatch.setattr(platform, "SPARE_TOKENS", 8)
    llm, passes = make(block_size=4)
    assert_exact(tiny_model, llm.generate([prompt_of(4)], params(3, 12))[0])
    assert passes == ["own"] * 4 + ["ahead"] + ["own", "ahead", "ahead", "ahead"] + passes[9:]


def decode(runner, tokens, steps):
    for _ in range(steps):
        at = len(tokens) - 1
        batch = Batch(
            np.int32(tokens[-1:]), np.int32([(at, 1, 1)]), np.int32([0, 1][: at // 4 + 1])
        )
        tokens.append(runner.run([], batch, [Draw(0)])[0][0])
    return tokens


def test_states_come_from_the_last_batch_and_not_from_a_guess(make, tiny_model):
    llm, passes = make(block_size=4)
    tokens = decode(runner_of(llm), [5], 5)
    assert passes[-1] == "ahead"
    expected = expected_states(reference(tiny_model), tokens[:-1])[-1]
    torch.testing.assert_close(runner_of(llm).hidden([0])[0].cpu(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("change", ["write", "copy"])
def test_a_change_to_the_cache_voids_the_guess(make, change):
    llm, passes = make(block_size=4)
    runner, first = runner_of(llm), np.int32([0])
    tokens = decode(runner, [5], 5)
    if change == "write":
        runner.write(Kind.FULL, first, first, runner.read(Kind.FULL, first, first + 1))
    else:
        runner.copy([(Kind.FULL, 0, 1)])
    decode(runner, tokens, 1)
    assert passes[-2:] == ["ahead", "own"]


@pytest.mark.parametrize("steps", [3, 5])
def test_logits_come_from_the_last_batch_and_not_from_a_guess(make, tiny_model, steps):
    llm, passes = make(block_size=4)
    runner = runner_of(llm)
    tokens = decode(runner, [5], steps)
    assert passes[-1] == "ahead"
    expected = reference_logits(tiny_model, tokens[:-1], tokens[-1:])[0]
    torch.testing.assert_close(runner.logits([0])[0].cpu(), expected, atol=1e-3, rtol=0)


def test_beams_are_not_guessed_at(make):
    llm, passes = make()
    llm.beam_search([prompt_of(5)], BeamSearchParams(beam_width=4, max_tokens=12, ignore_eos=True))
    assert set(passes) == {"own"}


@pytest.mark.parametrize("seed", range(12))
def test_wrong_guesses_change_nothing(make, make_llm, monkeypatch, seed):
    """Branches are forked, rewound and appended to between steps, in a pool that preempts."""
    monkeypatch.setattr(lookahead, "STREAK", 0)
    size = random.Random(seed).choice([1, 2, 4, 16])
    options = {"block_size": size, "num_blocks": 128 // size, "prefix_cache": seed % 2 == 0}

    def play(llm):
        rng, outputs = random.Random(seed), []
        branches = llm.branch(prompt_of(7)).fork(2)
        for _ in range(12):
            some = rng.sample(branches, rng.randint(1, len(branches)))
            outputs += llm.extend(some, [params(1, rng.randint(1, 6)) for _ in some])
            one, change = rng.choice(some), rng.randrange(4)
            if change == 0:
                branches += one.fork(2)
            elif change == 1:
                one.rewind(1)
                one.append([rng.randrange(5, 300)])
            elif change == 2:
                outputs += llm.generate([one.token_ids], params(2, 3))[0].outputs
        return outputs

    expected = play(make_llm(backend="torch", device="cpu", **options))
    llm, passes = make(**options)
    for found, output in zip(play(llm), expected, strict=True):
        assert found.token_ids == output.token_ids
        assert found.token_logprobs == pytest.approx(output.token_logprobs, abs=1e-3)
    assert "ahead" in passes


def test_shapes_and_processors_hold_while_it_runs_ahead(make, tiny_model):
    (llm, passes), shape = make(), StructuredOutputsParams(regex=r"\d{3}-[x-z]{6}")

    def no_y(_, logits):
        logits[llm.tokenizer.convert_tokens_to_ids("y")] = -torch.inf
        return logits

    shaped = params(3, 10, top_k=2, structured_outputs=shape, logits_processors=[no_y])
    results = llm.generate([prompt_of(5), prompt_of(6)], [shaped, params(2, 10)])
    assert "ahead" in passes
    assert all(re.fullmatch(r"\d{3}-[xz]{6}", output.text) for output in results[0].outputs)
    for result in results:
        assert_exact(tiny_model, result)
