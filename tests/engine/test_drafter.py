"""Where drafts come from. With `speculate=True` they depend on the tokens alone."""

import asyncio
import random
from array import array
from dataclasses import replace
from string import ascii_lowercase, ascii_uppercase

import pytest
from families import saved
from tiny import VOCAB, prompt_of, reference, save_tiny

from kvfork import LLM, AsyncLLM, SamplingParams, StructuredOutputsParams
from kvfork.engine.drafts import drafter
from kvfork.structured.matcher import GrammarError

# The tiny model's samples are close to random, so only a copy of one makes good drafts.
FIXED = SamplingParams(seed=0, max_tokens=60, ignore_eos=True)
PROMPT = prompt_of(20)


@pytest.fixture
def llm(make_llm):
    return make_llm(speculate=True)


@pytest.fixture
def answer(make_llm):
    return make_llm().generate([PROMPT], FIXED)[0].outputs[0]


def steps_of(llm, action, *arguments):
    before = llm.stats().steps
    action(*arguments)
    return llm.stats().steps - before


def steps(llm, prompt=PROMPT, **changes):
    return steps_of(llm, llm.generate, [prompt], replace(FIXED, **changes))


def test_a_prediction_spares_steps_and_survives_an_edit(make_llm, answer):
    tokens = answer.token_ids
    for prediction, most in (tokens, 5), ([*tokens[:20], 7, 7, *tokens[25:]], 15), (PROMPT, 60):
        llm = make_llm(speculate=True)
        assert llm.generate([PROMPT], replace(FIXED, prediction=prediction))[0].outputs == [answer]
        stats = llm.stats()
        assert stats.steps == 60 - stats.tokens_accepted <= most
        assert stats.tokens_computed == 20 + 59


def test_equal_predictions_share_one_index_while_they_run(llm, answer):
    def indexes():
        return llm.client.ask(lambda engine: len(engine.drafter.predictions))

    params = replace(FIXED, prediction=answer.token_ids, temperature=100)
    streams = [llm.stream([5 + i], params) for i in range(4)]
    for stream in streams * 3:
        next(stream)
    assert indexes() == 1
    for stream in streams:
        stream.close()
    assert indexes() == 0


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2"])
def test_the_states_of_drafts_leave_the_prefix_cache_alone(make_llm, name):
    llm = make_llm(saved(name), speculate=True, num_blocks=200, block_size=4)
    steps(llm, prompt_of(41), max_tokens=1)
    steps(llm, few := [5, 6, 7], n=4, max_tokens=12, allowed_token_ids=few, prediction=few * 30)
    steps(llm, prompt_of(41), max_tokens=1)
    assert llm.stats().tokens_drafted > 0
    assert llm.stats().prefix_hit_tokens == 40


def test_a_prediction_may_be_text_of_any_length(make_llm, llm):
    digits = llm.tokenizer.encode("0123456789", add_special_tokens=False)
    params = replace(FIXED, allowed_token_ids=digits, temperature=5)
    [result] = make_llm().generate([PROMPT], params)
    params = replace(params, prediction=result.outputs[0].text + "x" * 10**6)
    assert llm.generate([PROMPT], params) == [result]
    assert llm.stats().steps < 15


@pytest.mark.parametrize(
    ("prediction", "error"),
    [([VOCAB], ValueError), ([-1], ValueError), ("\ud800", ValueError), (5, TypeError),
     ({"content": "a"}, TypeError), (["a"], TypeError)],
    ids=ascii,
)  # fmt: skip
def test_a_bad_prediction_is_refused_by_name(llm, prediction, error):
    with pytest.raises(error, match="prediction"):
        llm.generate([PROMPT], SamplingParams(prediction=prediction))


def test_what_cannot_be_had_is_refused_by_name(make_llm, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="prediction needs a tokenizer"):
        steps(make_llm(save_tiny(tmp_path, tokenizer=False)), prediction="a")
    with pytest.raises(ValueError, match=r"speculate must be .* not 'yes'"):
        make_llm(speculate="yes")
    monkeypatch.setattr("kvfork.loading.loader.native_drafter", lambda: None)
    with pytest.raises(ValueError, match="speculate=True needs kvfork's native code"):
        make_llm(speculate=True)
    assert steps(make_llm(speculate="auto")) == 60


def test_finished_samples_serve_an_equal_prompt_in_their_scope_alone(llm, tiny_model):
    first = steps(llm)
    assert first > 50
    llm.load_weights(reference(tiny_model))
    llm.release_cache()
    assert steps(llm) < 15
    assert steps(llm, cache_salt="other") == first
    assert steps(llm, cache_salt="other") < 15


def test_a_sibling_that_is_ahead_gives_drafts(llm):
    stream = llm.stream(PROMPT, FIXED)
    for _ in range(45):
        next(stream)
    assert steps(llm, max_tokens=45) < 15
    stream.close()


@pytest.mark.parametrize("idle", [0, drafter.IDLE_TOKENS])
def test_a_branch_drafts_from_its_relatives_and_from_what_was_appended(make_llm, monkeypatch, idle):
    monkeypatch.setattr(drafter, "IDLE_TOKENS", idle)
    llm, greedy = make_llm(speculate=True), replace(FIXED, temperature=0, frequency_penalty=2)
    first, second, third = llm.branch(PROMPT).fork(3)
    assert steps_of(llm, llm.extend, first, greedy) > 50
    assert steps_of(llm, llm.extend, second, greedy) < 15
    forced = replace(FIXED, logits_processors=[copying := Copying(prompt_of(60))])
    third.append(copying.tokens)
    llm.extend(third, replace(FIXED, max_tokens=3))
    assert steps_of(llm, llm.extend, third, forced) < 20


class Copying:
    """A logits processor under which the model repeats some tokens."""

    def __init__(self, tokens):
        self.tokens = tokens

    def __call__(self, drawn, logits):
        logits[self.tokens[len(drawn)]] = 1e4
        return logits


def test_the_prompt_gives_drafts(llm):
    prompt = prompt_of(300)
    assert steps(llm, prompt, logits_processors=[Copying(prompt[100:])]) < 20


def test_the_least_recently_used_prompts_are_forgotten(make_llm, monkeypatch):
    monkeypatch.setattr(drafter, "IDLE_TOKENS", 500)
    monkeypatch.setattr(drafter, "REMEMBERED_TOKENS", 1000)
    llm = make_llm(speculate=True)
    for seed in 0, 1, 2, 0, 3, 4:
        steps(llm, prompt_of(20, seed))
        assert llm.client.ask(lambda engine: engine.drafter.memory.size) <= 1500
    assert steps(llm, prompt_of(20, 0)) < 15
    assert steps(llm, prompt_of(20, 1)) > 50


def test_one_prompt_keeps_only_its_latest_samples():
    native, rng = drafter.native_drafter(), random.Random(0)
    memory, prompt = native.Memory(10**9, 0), array("i", rng.sample(range(10**6), 50))
    samples = [rng.choices(range(10**6), k=100_000) for _ in range(12)]

    def draft_after(tokens):
        proposer = native.Proposer(memory, b"key", array("i", tokens), [], 99)
        return native.propose([proposer], {}, 3, 0).tokens

    for sample in samples:
        proposer = native.Proposer(memory, b"key", prompt[-8:], drawn := [], 10**6)
        proposer.learn(array("i"), prompt)
        drawn += sample
        del proposer
    assert memory.size < 1 << 20
    assert draft_after(samples[0][:9]) == []
    assert draft_after(samples[-1][:9]) == samples[-1][9:12]
    assert draft_after(prompt[:9]) == list(prompt[9:12])


def test_tokens_that_a_grammar_forces_are_never_rejected(make_llm, llm):
    grammar = StructuredOutputsParams(regex=f"[12]{ascii_uppercase}[34]{ascii_lowercase}[56]")
    params = replace(FIXED, structured_outputs=grammar)
    [result] = llm.generate([[5]], params)
    assert [result] == make_llm().generate([[5]], params)
    assert llm.stats().tokens_drafted == llm.stats().tokens_accepted > 44
    assert llm.stats().steps < 8


@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize("kind", [LLM, AsyncLLM])
def test_a_stream_gives_every_delta_before_an_error_among_drafts(make_llm, tiny_model, kind, n):
    async def read(stream, deltas):
        async for delta in stream:
            deltas.append(delta)

    def before_the_error(speculate):
        llm, deltas = make_llm(tiny_model, kind, speculate=speculate, merge=True), []
        grammar = StructuredOutputsParams(regex="0123456789012345[xy]z{5000}")
        params = replace(FIXED, n=n, temperature=0, structured_outputs=grammar)
        stream = llm.stream([5], params)
        with pytest.raises(GrammarError):
            deltas.extend(stream) if kind is LLM else asyncio.run(read(stream, deltas))
        assert llm.stats().blocks_used == 0
        assert bool(llm.stats().tokens_drafted) == speculate
        return deltas

    assert len(expected := before_the_error(False)) == 16 * n
    assert before_the_error(True) == expected


def test_a_step_with_few_rows_to_spare_gives_them_to_the_longest_sample(make_llm, steps):
    llm = make_llm(speculate=True, max_batch_tokens=6)
    each = [replace(FIXED, max_tokens=20), FIXED]
    llm.generate([[5], [6]], each)
    first = len(steps)
    llm.generate([[5], [6]], each)
    assert [batch.chunks[:, 1].tolist() for batch in steps.batches[first + 2 :][:4]] == [[1, 5]] * 4


def test_rows_overlap_beside_one_that_waits_for_its_drafts(make_llm, steps):
    hot = replace(FIXED, temperature=100)
    known = make_llm().generate([[5]], FIXED)[0].outputs[0].token_ids
    llm, first = make_llm(speculate=True, overlap=True, max_num_seqs=512), len(steps)
    collected = []
    runner = llm.client.ask(lambda engine: engine.runner)
    runner.collect = lambda step, collect=runner.collect: (
        collected.append(len(steps) - first) or collect(step)
    )
    llm.generate([[5 + i] for i in range(301)], [replace(FIXED, prediction=known), *[hot] * 300])
    assert [len(batch.chunks) for batch in steps.batches[first + 1 :][:4]] == [301, 300, 301, 300]
    assert collected[1:4] == [3, 4, 5]  # Each after the next was launched.
