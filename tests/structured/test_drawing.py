"""Samples and beams under grammars, allowed tokens and logits processors."""

import asyncio
import itertools
import json
import re
import threading
from dataclasses import replace
from typing import Literal

import jsonschema
import pytest
import torch
from pydantic import BaseModel, Field
from tiny import (
    END_OF_TURN,
    EOS,
    VOCAB,
    assert_exact,
    reference_logits,
    reference_logprobs,
    save_tiny,
)
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from kvfork import LLM, AsyncLLM, BeamSearchParams, SamplingParams
from kvfork import StructuredOutputsParams as Grammar
from kvfork.structured import compiler


class Verdict(BaseModel, extra="forbid"):
    why: str = Field(max_length=6)
    mark: int = Field(ge=-5, le=12)
    mood: Literal["ça va", "😀", "日本"]
    flags: list[bool] = Field(max_length=2)


PATTERN = r" ?[β-ω]{2}-\d{1,3}(é|😀)?[^a-z]"
CHOICES = ["yes", "yes, and", " no", "日本語"]
JUDGES = [
    (Grammar(json=Verdict), lambda text: not jsonschema.validate(json.loads(text), SCHEMA)),
    (Grammar(regex=PATTERN), re.compile(PATTERN).fullmatch),
    (Grammar(choice=CHOICES), CHOICES.__contains__),
]
SCHEMA = Verdict.model_json_schema()


def draw(llm, prompt="abc", **settings):
    params = SamplingParams(**{"n": 8, "seed": 0, "max_tokens": 200, **settings})
    return llm.generate([prompt], params, progress=False)[0]


def assert_all_fit(llm, prompt="abc", n=16):
    for grammar, fits in JUDGES:
        outputs = draw(llm, prompt, n=n, temperature=1.5, structured_outputs=grammar).outputs
        assert {output.finish_reason for output in outputs} == {"stop"}
        assert [output.text for output in outputs if not fits(output.text)] == []
        assert len({output.text for output in outputs}) > 1


def ids(llm, text):
    return llm.tokenizer.convert_tokens_to_ids(list(text))


def sentencepiece():
    words = ["<s>", "</s>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [("▁", "n"), ("▁n", "o"), ("y", "e"), ("ye", "s"), ("▁", '"'), ("▁", "▁")]
    words += [*'▁abcnoyes"é', *map("".join, merges)]
    vocab = {word: i for i, word in enumerate(words)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(words[:3])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")


def test_every_sample_fits(make_llm, backend):
    assert_all_fit(make_llm(backend=backend), n=6)


@pytest.mark.parametrize("prompt", ["abc", [0]])
def test_with_sentencepiece_and_a_padded_vocabulary(make_llm, prompt):
    assert len(sentencepiece()) < VOCAB
    assert_all_fit(make_llm(tokenizer=sentencepiece()), prompt)


def test_with_a_tokenizer_that_is_larger_than_the_model(make_llm, tmp_path):
    assert_all_fit(make_llm(save_tiny(tmp_path, vocab_size=301)), "x")


@pytest.mark.slow
def test_a_real_model_fits(smol):
    with LLM(smol, num_blocks=512) as llm:
        assert_all_fit(llm, "Give a verdict, in JSON:\n", n=12)


def test_the_mask_is_before_top_k_and_raw_logprobs_are_before_it(make_llm, tiny_model, backend):
    llm = make_llm(backend=backend)
    digits = ids(llm, "0123456789")
    for rule in ({"structured_outputs": Grammar(regex=r"\d{4}")}, {"allowed_token_ids": digits}):
        assert_exact(tiny_model, draw(llm, max_tokens=4, **rule))
        result = draw(llm, max_tokens=4, top_k=3, top_logprobs=5, logprobs_mode="sampling", **rule)
        for output in result.outputs:
            rows = reference_logits(tiny_model, result.prompt_token_ids, output.token_ids)
            for row, top in zip(rows[:, digits], output.top_logprobs, strict=True):
                best = row.topk(3)
                assert list(top) == [digits[at] for at in best.indices]
                assert list(top.values()) == pytest.approx(best.values.log_softmax(0), abs=1e-3)


def test_each_instruction_set_masks_alike(make_llm, isa, monkeypatch):
    monkeypatch.setenv("KVFORK_ISA", isa)
    allowed = [3, 15, 16, 31, 32, 63, 64, VOCAB - 1]
    outputs = draw(make_llm(), max_tokens=20, temperature=1e3, allowed_token_ids=allowed).outputs
    assert {token for output in outputs for token in output.token_ids} == set(allowed)


def test_bits_depend_on_no_neighbour_and_no_preemption(make_llm):
    constrained = SamplingParams(
        n=6, seed=1, max_tokens=100, structured_outputs=Grammar(json=Verdict)
    )
    free = SamplingParams(n=3, seed=2, max_tokens=40)
    negated = replace(free, seed=3, logits_processors=[lambda _, logits: logits.neg_()])
    roomy, tight, each = make_llm(), make_llm(num_blocks=8), [constrained, free, negated]
    alone = [roomy.generate("abc", params)[0].outputs for params in each]
    assert [result.outputs for result in tight.generate(["abc"] * 3, each)] == alone
    assert tight.stats().preemptions
    texts = [""] * 6
    for delta in roomy.stream("abc", constrained):
        texts[delta.index] += delta.text
    assert texts == [output.text for output in alone[0]]
    best = roomy.generate("abc", replace(constrained, n=2, best_of=6))[0].outputs
    assert {output.text for output in best} <= set(texts)


def test_nothing_stops_a_sample_within_its_grammar(make_llm):
    llm = make_llm()
    [dash, x], grammar = ids(llm, "-x"), Grammar(regex=r"\d-\d{1,5}")
    eager = {"structured_outputs": grammar, "logit_bias": {EOS: 50, dash: 100}, "stop": ["-"]}
    for settings, length, last in [
        ({}, 3, EOS),
        ({"stop_token_ids": [dash]}, 3, dash),
        ({"min_tokens": 5}, 5, EOS),
        ({"min_tokens": 20}, 7, None),
        ({"ignore_eos": True}, 7, None),
    ]:
        for output in draw(llm, **eager, **settings).outputs:
            assert re.fullmatch(grammar.regex, output.text)
            assert (len(output.text), output.finish_reason) == (length, "stop")
            assert output.token_ids[length:] == [last] * (last is not None)
    assert draw(llm, max_tokens=2, **eager).outputs[0].finish_reason == "length"
    with pytest.raises(ValueError, match="allowed_token_ids has no token that the grammar"):
        draw(llm, structured_outputs=grammar, allowed_token_ids=[x])


@pytest.mark.parametrize("pattern", ["[0-3]{2}", "[0-3]{1,2}"])
def test_beams_find_the_likeliest_texts_of_a_grammar(make_llm, tiny_model, backend, pattern):
    llm, grammar = make_llm(backend=backend), Grammar(regex=pattern)
    [result] = llm.beam_search("abc", BeamSearchParams(beam_width=4, structured_outputs=grammar))
    digits, prompt = ids(llm, "0123"), result.prompt_token_ids
    last = digits + [EOS, END_OF_TURN] * ("," in pattern)
    scores = {
        pair: sum(reference_logprobs(tiny_model, prompt, list(pair))) / 2
        for pair in itertools.product(digits, last)
    }
    best = sorted(scores, key=scores.get, reverse=True)[:4]
    assert [tuple(output.token_ids) for output in result.outputs] == best
    assert [o.score for o in result.outputs] == pytest.approx([scores[b] for b in best], abs=1e-3)
    assert all(re.fullmatch(pattern, o.text) and o.finish_reason == "stop" for o in result.outputs)


def test_fewer_texts_than_beams(make_llm):
    params = BeamSearchParams(beam_width=8, structured_outputs=Grammar(choice=["1", "234"]))
    assert {o.text for o in make_llm().beam_search("abc", params)[0].outputs} == {"1", "234"}


def test_processors_see_their_own_sample_and_come_first(make_llm, tiny_model, backend):
    llm, seen = make_llm(backend=backend), []

    def count_up(tokens, logits):
        seen.append((tokens, logits.clone()))
        if tokens:
            logits[:] = -torch.inf
            logits[[tokens[-1] + 1, 7, 8]] = 0.0
        return logits

    rules = {"logit_bias": {7: -100}, "allowed_token_ids": [7, *range(100, 200)]}
    result = draw(llm, n=70, max_tokens=3, logits_processors=[count_up], **rules)
    starts = [output.token_ids[0] for output in result.outputs]
    assert len(set(starts)) > 1
    for start, output in zip(starts, result.outputs, strict=True):
        assert output.token_ids == [start, start + 1, start + 2] or start > 197
    assert_exact(tiny_model, replace(result, outputs=result.outputs[:4]))
    tokens, logits = seen[-1]
    expected = reference_logits(tiny_model, result.prompt_token_ids, [*tokens, 0])[-1]
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("processor", "error", "cause"),
    [
        (lambda tokens, logits: logits + 1 / (2 - len(tokens)), ZeroDivisionError, "division"),
        (lambda *_: exit(), RuntimeError, "SystemExit"),
        (lambda *_: None, TypeError, "return a tensor"),
        (lambda _, logits: logits[1:], ValueError, "320 logits"),
        (lambda _, logits: logits * torch.nan, ValueError, "NaN"),
        (lambda _, logits: logits - torch.inf, ValueError, "left no token"),
    ],
)
def test_a_bad_processor_fails_its_own_call_alone(make_llm, processor, error, cause):
    llm, params = make_llm(kind=AsyncLLM), SamplingParams(seed=0, max_tokens=6, ignore_eos=True)

    async def main():
        bad = llm.generate("abc", replace(params, logits_processors=[processor]))
        beside = await asyncio.gather(bad, llm.generate("abc", params), return_exceptions=True)
        return *beside, await llm.generate("abc", params)

    failure, beside, alone = asyncio.run(main())
    assert isinstance(failure, error)
    assert cause in str(failure)
    assert beside[0].outputs == alone[0].outputs


def test_special_tokens_can_be_kept(make_llm):
    llm, grammar = make_llm(), Grammar(grammar='start: "a" <s> "b" </s>')
    assert draw(llm, structured_outputs=grammar).outputs[0].text == "ab"
    [kept] = draw(llm, n=1, structured_outputs=grammar, skip_special_tokens=False).outputs
    assert (kept.text, kept.finish_reason, kept.token_ids[-1]) == ("a<s>b", "stop", EOS)


def test_async_calls_compile_off_the_loop(make_llm, monkeypatch):
    llm, threads, real = make_llm(kind=AsyncLLM), [], compiler.lark_of
    monkeypatch.setattr(
        compiler, "lark_of", lambda *given: threads.append(threading.get_ident()) or real(*given)
    )

    def only(text, kind=SamplingParams):
        return kind(structured_outputs=Grammar(choice=[text]))

    async def main():
        return [
            (await llm.generate("a", only("1")))[0].outputs[0].text,
            (await llm.beam_search("a", only("2", BeamSearchParams)))[0].outputs[0].text,
            (await llm.extend(llm.branch("a"), only("3")))[0].text,
            *[delta.text async for delta in llm.stream("a", only("4"))],
        ]

    assert asyncio.run(main()) == list("1234")
    assert len(threads) == 4
    assert threading.get_ident() not in threads


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"structured_outputs": {"regex": "a"}}, "must be StructuredOutputsParams"),
        ({"allowed_token_ids": []}, "is empty"),
        ({"allowed_token_ids": [VOCAB]}, "outside the vocabulary"),
        ({"allowed_token_ids": [EOS], "min_tokens": 1}, "min_tokens"),
        ({"logits_processors": [1]}, "must hold functions"),
    ],
)
def test_bad_settings(make_llm, settings, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        draw(make_llm(), **settings)


def test_a_stop_token_that_is_text_ends_a_sample_only_after_min_tokens(make_llm):
    llm = make_llm()
    token = llm.tokenizer.convert_tokens_to_ids("a")
    params = SamplingParams(
        structured_outputs=Grammar(regex="a+"),
        logit_bias={token: 100},
        stop_token_ids=[token],
        min_tokens=3,
    )
    [output] = llm.generate([[5]], params)[0].outputs
    assert (output.text, output.token_ids) == ("aaa", [token] * 4)
