"""Both logprobs, entropies, pruning, and stopping one sample of a stream."""

import asyncio
import json
from dataclasses import asdict, replace
from statistics import median

import pytest
import torch
from any_drafts import AnyDrafts
from families import saved
from tiny import prompt_of, reference_logits

from kvfork import AsyncLLM, SamplingParams, StructuredOutputsParams

PROMPT = prompt_of(21)
WINDOW = 4
PARAMS = SamplingParams(n=8, seed=0, max_tokens=16, ignore_eos=True, temperature=0.8, top_k=4)
MEASURED = replace(
    PARAMS, logprobs_mode="both", return_entropy=True, min_confidence=0, confidence_window=WINDOW
)


def windows(model, output):
    raw = reference_logits(model, PROMPT, output.token_ids).log_softmax(-1)
    return (-raw.topk(20).values.mean(1)).unfold(0, WINDOW, 1).mean(1)


def halving_threshold(outputs):
    return median(output.confidence for output in outputs)


def test_both_logprobs_and_entropies_are_transformers(make_llm, tiny_model, backend):
    llm = make_llm(backend=backend)
    [result], [plain] = llm.generate(PROMPT, MEASURED), llm.generate(PROMPT, PARAMS)
    for output, unasked in zip(result.outputs, plain.outputs, strict=True):
        assert output.token_ids == unasked.token_ids
        assert unasked.sampling_logprobs is unasked.token_entropies is unasked.confidence is None
        logits = reference_logits(tiny_model, PROMPT, output.token_ids)
        kept = logits.masked_fill(logits < logits.topk(4).values[:, -1:], -torch.inf)
        tokens = torch.tensor(output.token_ids)
        raw, drawn = (torch.distributions.Categorical(logits=x) for x in (logits, kept / 0.8))
        assert output.token_logprobs == pytest.approx(raw.log_prob(tokens).tolist(), abs=1e-3)
        assert output.sampling_logprobs == pytest.approx(drawn.log_prob(tokens).tolist(), abs=1e-3)
        assert output.token_entropies == pytest.approx(raw.entropy().tolist(), abs=1e-3)
        assert abs(output.confidence - windows(tiny_model, output).min()) < 1e-3
    json.dumps(asdict(result), allow_nan=False)


def test_a_sample_is_pruned_at_its_first_window_below_the_threshold(make_llm, tiny_model):
    llm = make_llm(prefix_cache=False)
    whole = llm.generate(PROMPT, MEASURED)[0].outputs
    params = replace(MEASURED, min_confidence=halving_threshold(whole))
    before, pruned = llm.stats().tokens_computed, llm.generate(PROMPT, params)[0].outputs
    for output, full in zip(pruned, whole, strict=True):
        below = (windows(tiny_model, full) < params.min_confidence).nonzero()
        length = WINDOW + int(below[0]) if len(below) else 16
        assert output.token_ids == full.token_ids[:length]
        assert output.finish_reason == ("pruned" if length < 16 else "length")
    assert {output.finish_reason for output in pruned} == {"pruned", "length"}
    drawn = sum(len(output.token_ids) - 1 for output in pruned)
    assert llm.stats().tokens_computed - before == len(PROMPT) + drawn

    [best] = llm.generate(PROMPT, replace(params, n=4, best_of=8))
    assert {output.finish_reason for output in best.outputs} == {"length"}
    [late] = llm.generate(PROMPT, replace(params, min_confidence=99, min_tokens=9))
    assert {(len(one.token_ids), one.finish_reason) for one in late.outputs} == {(9, "pruned")}
    [grown] = llm.extend(branch := llm.branch(PROMPT), replace(params, n=1, min_confidence=99))
    assert (grown.finish_reason, len(branch.token_ids)) == ("pruned", len(PROMPT) + WINDOW)
    [vote] = llm.vote(PROMPT, lambda _: "a", params, confidence=1)
    assert (vote.counts["a"], vote.cut_off) == (sum(o.finish_reason != "pruned" for o in pruned), 0)


@pytest.mark.parametrize("name", ["llama2", "qwen3_5"])
def test_what_is_pruned_and_measured_does_not_depend_on_load(make_llm, monkeypatch, name):
    AnyDrafts(monkeypatch)
    llm = make_llm(saved(name))
    least = halving_threshold(llm.generate(PROMPT, MEASURED)[0].outputs)
    params = replace(MEASURED, min_confidence=least)
    expected = llm.generate(PROMPT, params)[0].outputs
    for options in (
        {"num_blocks": 3},
        {"overlap": True, "max_batch_tokens": 5},
        {"speculate": True, "merge": True},
    ):
        other = make_llm(saved(name), **options)
        both = other.generate([PROMPT, prompt_of(9)], [params, PARAMS])
        assert [*map(asdict, both[0].outputs)] == [*map(asdict, expected)]
        unpruned = other.generate(PROMPT, replace(MEASURED, min_confidence=None))[0].outputs
        deltas = list(other.stream(PROMPT, params))
        for output, full in zip(expected, unpruned, strict=True):
            own = [delta for delta in deltas if delta.index == output.index]
            assert [x for one in own for x in one.token_entropies] == output.token_entropies
            assert full.token_entropies[: len(output.token_ids)] == output.token_entropies
            assert own[-1].finish_reason == output.finish_reason
            assert own[-1].confidence == output.confidence


class Reader:
    """Stops sample 1 after three tokens, and sample 2 before it has any."""

    def __init__(self, stream):
        self.stream, self.tokens, self.reasons = stream, [[], [], [], []], [[], [], [], []]
        stream.stop(2)

    def read(self, delta):
        self.tokens[delta.index] += delta.token_ids
        self.reasons[delta.index] += filter(None, [delta.finish_reason])
        if delta.index == 1 and len(self.tokens[1]) == 3:
            self.stream.stop(1)
        if delta.finish_reason:
            self.stream.stop(delta.index)  # It has ended, so this does nothing.

    def check(self, outputs):
        whole = [output.token_ids for output in outputs]
        assert self.tokens == [whole[0], whole[1][:3], [], whole[3]]
        assert self.reasons == [["length"], ["abort"], ["abort"], ["length"]]


@pytest.mark.parametrize("options", [{}, {"merge": True, "overlap": True}, {"num_blocks": 3}])
def test_one_sample_of_a_stream_is_stopped(make_llm, options):
    llm, params = make_llm(prefix_cache=False, **options), replace(MEASURED, n=4)
    reader = Reader(llm.stream(PROMPT, params))
    for delta in reader.stream:
        reader.read(delta)
    stats = llm.stats()
    assert stats.blocks_used == 0
    assert options or stats.tokens_computed == len(PROMPT) + 15 + 3 + 15
    reader.check(llm.generate(PROMPT, params)[0].outputs)
    with pytest.raises(ValueError, match="index must be at most 3"):
        reader.stream.stop(4)


@pytest.mark.parametrize("grammar", [None, StructuredOutputsParams(regex="[a-f]{40}")])
def test_a_stopped_sample_is_what_was_read_though_the_engine_is_ahead(make_llm, grammar):
    llm, params = make_llm(kind=AsyncLLM), replace(PARAMS, n=4, structured_outputs=grammar)

    async def main():
        reader = Reader(llm.stream(PROMPT, params))
        reader.read(await anext(reader.stream))
        [result] = await llm.generate(PROMPT, params)  # The stream's samples end meanwhile.
        async for delta in reader.stream:
            reader.read(delta)
        reader.check(result.outputs)
        await reader.stream.aclose()  # As `aclosing` does, though it has ended.

    asyncio.run(main())
    assert llm.stats().blocks_used == 0


@pytest.mark.parametrize(
    ("name", "value"),
    [("min_confidence", -1), ("confidence_window", 0), ("return_entropy", 1)],
)
def test_bad_parameters_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        SamplingParams(**{name: value})
