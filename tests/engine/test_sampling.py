from collections import Counter

import pytest
import torch
import transformers as hf
from scipy.stats import chisquare
from tiny import END_OF_TURN, EOS, VOCAB, prompt_of, reference, reference_logits, reference_logprobs

from kvfork import BeamSearchParams, SamplingParams

PROMPT = prompt_of(12)


def draw(llm, prompts=(PROMPT,), **params):
    params = SamplingParams(**{"max_tokens": 12, "ignore_eos": True, **params})
    return [output for result in llm.generate(list(prompts), params) for output in result.outputs]


def ids(outputs):
    return [tuple(output.token_ids) for output in outputs]


def test_seeds(make_llm, backend):
    llm = make_llm(backend=backend)
    four = ids(draw(llm, n=4, seed=7))
    assert len(set(four)) == 4
    assert ids(draw(llm, [prompt_of(30), PROMPT], n=4, seed=7))[4:] == four
    assert not set(four) & set(ids(draw(llm, n=4, seed=8)))
    assert ids(draw(llm, [PROMPT] * 8, seed=7)) == ids(draw(llm, n=8, seed=7))
    assert ids(draw(llm, seed=0)) == ids(draw(make_llm(backend=backend), seed=0))
    assert len({*ids(draw(llm)), *ids(draw(llm)), *ids(draw(make_llm()))}) == 3


def test_an_equal_prompt_with_another_seed_does_not_renumber(make_llm):
    llm, params = make_llm(), [SamplingParams(seed=seed, max_tokens=9) for seed in (1, -(10**30))]
    assert llm.generate([PROMPT] * 2, params)[1] == llm.generate([PROMPT], params[1])[0]


@pytest.mark.parametrize(
    "params",
    [{"temperature": t} for t in (0, 1e-6, 1e-300)] + [{"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}],
    ids=str,
)
@pytest.mark.parametrize("mode", ["raw", "sampling"])
def test_greedy_and_its_neighbours(make_llm, tiny_model, backend, params, mode):
    outputs = draw(make_llm(backend=backend), n=3, logprobs_mode=mode, **params)
    greedy = reference_logits(tiny_model, PROMPT, outputs[0].token_ids).argmax(-1)
    assert ids(outputs) == [tuple(greedy.tolist())] * 3
    assert torch.tensor(outputs[0].token_logprobs).isfinite().all()


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 1.5},
        {"temperature": 0.7, "top_k": 20},
        {"top_k": 4},
        {"top_p": 0.8},
        {"min_p": 0.05},
        {"temperature": 1.3, "top_k": 100, "top_p": 0.9, "min_p": 0.02},
    ],
    ids=str,
)
@pytest.mark.slow
@pytest.mark.grid(6)
def test_first_tokens_follow_transformers_processors(make_llm, tiny_model, backend, params):
    warpers = {
        "temperature": hf.TemperatureLogitsWarper,
        "top_k": hf.TopKLogitsWarper,
        "top_p": hf.TopPLogitsWarper,
        "min_p": hf.MinPLogitsWarper,
    }
    scores = reference_logits(tiny_model, PROMPT, [0])
    for name, value in params.items():
        scores = warpers[name](value)(None, scores)
    expected = scores[0].double().softmax(0)

    llm = make_llm(backend=backend)
    outputs = draw(llm, [PROMPT] * 2, n=10_000, max_tokens=1, seed=0, **params)
    counts = torch.bincount(torch.tensor(ids(outputs))[:, 0], minlength=VOCAB).double()
    assert counts[expected == 0].sum() == 0
    common = expected * 20_000 >= 5
    observed, wanted = counts[common].tolist(), (expected[common] * 20_000).tolist()
    if expected[~common].sum() > 0:
        observed.append(counts[~common].sum().item())
        wanted.append(expected[~common].sum().item() * 20_000)
    assert chisquare(observed, wanted).pvalue > 1e-3

    [output] = draw(llm, max_tokens=1, top_logprobs=VOCAB, logprobs_mode="sampling", **params)
    kept = {token: p.log().item() for token, p in enumerate(expected) if p > 0}
    assert output.top_logprobs[0] == pytest.approx(kept, abs=1e-3)


def test_sampling_logprobs_are_a_trainers(make_llm, tiny_model, backend):
    [output] = draw(make_llm(backend=backend), temperature=0.6, logprobs_mode="sampling")
    expected = reference_logprobs(tiny_model, PROMPT, output.token_ids, temperature=0.6)
    assert output.token_logprobs == pytest.approx(expected, abs=1e-3)
    assert output.cumulative_logprob == pytest.approx(sum(expected), abs=1e-2)


def test_raw_logprobs_ignore_every_processor(make_llm, tiny_model, backend):
    [output] = draw(
        make_llm(backend=backend), temperature=0.5, top_k=3, top_logprobs=5, logit_bias={9: 4.0}
    )
    logprobs = reference_logits(tiny_model, PROMPT, output.token_ids).log_softmax(-1)
    for row, top, token, logprob in zip(
        logprobs, output.top_logprobs, output.token_ids, output.token_logprobs, strict=True
    ):
        assert list(top) == row.topk(5).indices.tolist()
        assert [logprob, *top.values()] == pytest.approx(row[[token, *top]].tolist(), abs=1e-3)


def test_repetition_penalty_is_transformers(make_llm, tiny_model, backend):
    llm = make_llm(backend=backend)
    [output] = draw(llm, temperature=0, repetition_penalty=1.8, max_tokens=60, min_tokens=60,
                    ignore_eos=False)  # fmt: skip
    expected = reference(tiny_model).generate(
        torch.tensor([PROMPT]), repetition_penalty=1.8, max_new_tokens=60, min_new_tokens=60
    )
    assert output.token_ids == expected[0, len(PROMPT) :].tolist()


def test_bias_presence_and_frequency(make_llm, tiny_model, backend):
    [output] = draw(
        make_llm(backend=backend), max_tokens=40, seed=0, presence_penalty=0.7,
        frequency_penalty=0.4, logit_bias={PROMPT[0]: 9.0}, logprobs_mode="sampling",
    )  # fmt: skip
    assert output.token_ids.count(PROMPT[0]) > 2
    for at, logits in enumerate(reference_logits(tiny_model, PROMPT, output.token_ids)):
        logits[PROMPT[0]] += 9
        for token, count in Counter(output.token_ids[:at]).items():
            logits[token] -= 0.7 + 0.4 * count
        expected = logits.log_softmax(0)[output.token_ids[at]].item()
        assert output.token_logprobs[at] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("token", [EOS, END_OF_TURN])
def test_each_eos_id_stops_but_not_before_min_tokens(make_llm, backend, token):
    llm = make_llm(backend=backend)
    [output] = draw(llm, ignore_eos=False, logit_bias={token: 100}, min_tokens=3)
    assert (output.token_ids[3:], output.finish_reason, output.stop_reason) == (
        [token],
        "stop",
        None,
    )
    [output] = draw(llm, logit_bias={token: 100})
    assert (output.token_ids, output.text, output.finish_reason) == ([token] * 12, "", "length")


def test_one_sample_stops_and_the_others_go_on(make_llm):
    llm = make_llm()
    free = draw(llm, n=4, seed=3)
    stop = next(t for t in free[1].token_ids if sum(t in o.token_ids for o in free) == 1)
    stopped = draw(llm, n=4, seed=3, stop_token_ids=[stop])
    assert [stopped[i] for i in (0, 2, 3)] == [free[i] for i in (0, 2, 3)]
    assert stopped[1].token_ids == free[1].token_ids[: free[1].token_ids.index(stop) + 1]
    assert (stopped[1].index, stopped[1].finish_reason, stopped[1].stop_reason) == (1, "stop", stop)


def test_best_of_keeps_the_best_mean_logprob(make_llm):
    llm, common = make_llm(), {"seed": 0, "stop_token_ids": list(range(20, 60))}
    everyone = draw(llm, n=8, **common)
    everyone.sort(key=lambda output: -output.cumulative_logprob / len(output.token_ids))
    best = draw(llm, n=3, best_of=8, **common)
    assert ids(best) == ids(everyone[:3])
    assert [output.index for output in best] == [0, 1, 2]
    with pytest.raises(ValueError, match="best_of"):
        llm.stream(PROMPT, SamplingParams(best_of=2))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("n", n) for n in (0, 10**9, 2.0, True, "2")],
        *[("temperature", t) for t in (-1, float("nan"), float("inf"), None)],
        ("best_of", 0), ("top_k", -2), ("top_p", 0), ("top_p", 1.1), ("min_p", 2), ("seed", 0.5),
        ("max_tokens", 0), ("min_tokens", 6), ("stop", [""]), ("stop", [3]), ("stop", 3),
        ("stop_token_ids", [VOCAB]), ("ignore_eos", "no"), ("repetition_penalty", 0),
        ("presence_penalty", 3), ("frequency_penalty", -3), ("logit_bias", {VOCAB: 1}),
        ("logit_bias", {1: float("nan")}), ("logit_bias", [1]), ("top_logprobs", -1),
        ("logprobs_mode", "cooked"),
    ],
)  # fmt: skip
def test_bad_parameters_are_named(make_llm, name, value):
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
        draw(make_llm(), **{"max_tokens": 5, name: value})


def test_params_come_one_for_all_or_one_each(make_llm):
    llm = make_llm()
    assert llm.generate([]) == []
    with pytest.raises(ValueError, match="1 params for 2"):
        llm.generate(["a", "b"], [SamplingParams()])
    with pytest.raises(TypeError, match="SamplingParams"):
        llm.generate("a", BeamSearchParams())
