import asyncio
import json
import random
from dataclasses import asdict, replace
from fractions import Fraction
from math import comb

import pytest
import torch
from any_drafts import AnyDrafts
from families import saved
from tiny import EOS, prompt_of

from kvfork import AsyncLLM, SamplingParams
from kvfork.sampling.ballot import Ballot, WeightedBallot

PROMPTS = [prompt_of(30, seed) for seed in range(6)]
PARAMS = SamplingParams(n=40, seed=1, max_tokens=6, logit_bias={5: 30, 6: 29, EOS: 28.5})


def first_token(output):
    return None if output.token_ids[0] == EOS else output.token_ids[0]


def beta_mass_above_a_half(first, second):
    points = torch.linspace(0.5, 1, 200_001, dtype=torch.float64)
    shape = torch.tensor([first + 1.0, second + 1.0], dtype=torch.float64)
    return torch.trapezoid(torch.distributions.Beta(*shape).log_prob(points).exp(), points).item()


def chance_of_leading(first, second):
    trials = first + second + 1
    return 1 - Fraction(sum(comb(trials, heads) for heads in range(second + 1)), 2**trials)


def one_at_a_time(answers, confidence):
    """How many of the answers the rule reads."""
    for count in range(1, len(answers) + 1):
        given = [answer for answer in answers[:count] if answer is not None]
        first, second, *_ = *sorted(map(given.count, set(given)), reverse=True), 0, 0
        if first and chance_of_leading(first, second) >= confidence:
            break
    return count


@pytest.mark.parametrize(("first", "second"), [(1, 0), (4, 0), (3, 3), (9, 2), (25, 15)])
def test_the_chance_is_that_of_the_beta_distribution(first, second):
    ballot = Ballot(100, 1)
    for answer in random.Random(0).sample("a" * first + "b" * second, first + second):
        ballot.add(answer)
    assert ballot.confidence == float(chance_of_leading(first, second))
    assert ballot.confidence == pytest.approx(beta_mass_above_a_half(first, second))


@pytest.mark.parametrize(
    ("shares", "right", "samples"),
    [([0.9, 0.1], 0.995, 7), ([0.7, 0.3], 0.97, 18), ([0.5, 0.2, 0.2, 0.1], 0.95, 26)],
)
def test_the_rule_finds_a_known_leader_with_few_samples(shares, right, samples):
    rng, ballots = random.Random(0), [Ballot(40, 0.95) for _ in range(1000)]
    for ballot in ballots:
        while not ballot.closed:
            ballot.add(rng.choices(range(len(shares)), shares)[0])
    assert sum(ballot.counts.most_common(1)[0][0] == 0 for ballot in ballots) >= right * 1000
    assert sum(ballot.cast for ballot in ballots) <= samples * 1000


@pytest.mark.parametrize("name", ["llama2", "gemma3", "qwen3_5"])
def test_a_vote_reads_the_samples_of_generate_in_order_whatever_the_load(make_llm, name):
    llm = make_llm(saved(name))
    votes = llm.vote(PROMPTS, first_token, PARAMS)
    for vote, result in zip(votes, llm.generate(PROMPTS, PARAMS), strict=True):
        count = one_at_a_time([first_token(output) for output in result.outputs], 0.95)
        assert vote.result.outputs == result.outputs[:count]
        assert vote.counts.total() == sum(map(bool, map(first_token, vote.result.outputs)))
        assert vote.counts[vote.answer] == max(vote.counts.values())
        assert vote.confidence >= 0.95 or count == 40
    assert len({len(vote.result.outputs) for vote in votes}) > 1
    for options in ({"num_blocks": 3}, {"max_batch_tokens": 3, "prefix_cache": False}):
        for merge in (True, False):
            other = make_llm(saved(name), **options)
            again = other.vote(PROMPTS, first_token, PARAMS, merge=merge)
            assert [one.result.outputs for one in again] == [one.result.outputs for one in votes]
            assert other.stats().bytes_used == 0


@pytest.mark.parametrize("name", ["llama2", "lfm2"])
def test_the_prompt_is_computed_once_for_all_rounds(make_llm, name):
    llm, answers = make_llm(saved(name), prefix_cache=False), iter("ab" * 20)
    [vote] = llm.vote(PROMPTS[0], lambda _: next(answers), PARAMS, merge=False)
    assert (vote.counts, vote.answer, vote.confidence) == ({"a": 20, "b": 20}, "a", 0.5)
    drawn = sum(len(output.token_ids) - 1 for output in vote.result.outputs)
    assert llm.stats().tokens_computed == 30 + drawn


@pytest.mark.parametrize("name", ["llama2", "gemma3", "lfm2"])
@pytest.mark.parametrize("ahead", [64, 5])
def test_no_prefix_is_computed_twice_across_rounds(make_llm, monkeypatch, name, ahead):
    monkeypatch.setattr("kvfork.engine.jobs.vote.AHEAD", ahead)
    llm = make_llm(saved(name), prefix_cache=False)
    # The vote is tied until sample 8, and then closes where a round ends.
    [vote] = llm.vote(PROMPTS[0], lambda one: one.index < 8 and one.index % 2, PARAMS)
    drawn, stats = [output.token_ids for output in vote.result.outputs], llm.stats()
    distinct = len({tuple(one[:stop]) for one in drawn for stop in range(1, len(one))})
    apart = sum(len(one) - 1 for one in drawn)
    assert 8 < len(drawn) < 40
    assert stats.tokens_computed - 30 + stats.tokens_merged == apart > distinct
    assert stats.tokens_computed - 30 == distinct or ahead < len(drawn)
    assert vote.result.outputs == llm.generate(PROMPTS[0], PARAMS)[0].outputs[: len(drawn)]


@pytest.mark.parametrize("name", ["llama2", "gemma3", "qwen3_5"])
@pytest.mark.parametrize("seed", range(40))
@pytest.mark.grid(3)
def test_drawing_ahead_changes_no_vote_in_any_engine(make_llm, monkeypatch, name, seed):
    rng = random.Random(seed)
    AnyDrafts(monkeypatch, seed)
    monkeypatch.setattr("kvfork.engine.jobs.vote.AHEAD", rng.choice([2, 64]))
    more = rng.choice([{}, {"frequency_penalty": 1}, {"stop": ["\x05\x05"]}, {"top_k": 2}])
    params = replace(PARAMS, n=20, max_tokens=12, **more)
    expected = make_llm(saved(name)).vote(PROMPTS[:3], first_token, params, merge=False)
    flags = {one: rng.random() < 0.5 for one in ("overlap", "speculate", "prefix_cache")}
    sizes = {"num_blocks": rng.choice([12, 20, 200]), "max_batch_tokens": rng.choice([3, 64])}
    llm = make_llm(saved(name), block_size=4, share=seed % 5 != 4, **flags, **sizes)
    for vote, other in zip(llm.vote(PROMPTS[:3], first_token, params), expected, strict=True):
        assert (vote.result.outputs, vote.counts) == (other.result.outputs, other.counts)
    assert llm.stats().bytes_used == 0


@pytest.mark.parametrize("scale", [1e-200, 0.3, 1e200])
def test_equal_weights_decide_as_whole_votes_do(scale):
    rng = random.Random(0)
    for confidence in (0.875, 0.95, 0.999):
        plain, weighted = Ballot(500, confidence), WeightedBallot(500, confidence)
        while not plain.closed:
            plain.add(answer := rng.choices("abc", [5, 4, 3])[0])
            weighted.add(answer, scale)
            assert weighted.confidence == pytest.approx(plain.confidence, abs=1e-10)
            assert weighted.closed == plain.closed


def test_unequal_weights_count_as_their_effective_number():
    ballot = WeightedBallot(9, 1)
    for answer, weight in ("c", 1), ("b", 2), ("b", 1), ("a", 9):
        ballot.add(answer, weight)
    votes = 12**2 / (81 + 4 + 1)
    assert ballot.confidence == pytest.approx(beta_mass_above_a_half(votes * 0.75, votes * 0.25))


def test_weights_can_overturn_a_majority(make_llm):
    llm, params = make_llm(), replace(PARAMS, n=9, confidence_window=2)

    def third(output):
        return output.index % 3 == 0

    [vote] = llm.vote(PROMPTS[0], third, params, 1, weight=lambda o: torch.tensor(1 + 2 * third(o)))
    assert (vote.answer, vote.counts) == (True, {True: 9, False: 6})
    [vote] = llm.vote(PROMPTS[0], third, params, 1, weight="confidence")
    outputs = llm.generate(PROMPTS[0], replace(params, min_confidence=0))[0].outputs
    assert vote.counts[True] == sum(output.confidence for output in outputs[::3]) > 0
    assert vote.result.vote(third, weight="confidence") == vote.counts
    with pytest.raises(ValueError, match="needs samples with a min_confidence"):
        llm.generate(PROMPTS[0], params)[0].vote(third, weight="confidence")


def test_a_comparison_joins_the_spellings_of_one_answer(make_llm):
    spellings, params = ["7", "1,000", "7.0", "1000", "1000.00"], replace(PARAMS, n=5)
    [vote] = make_llm().vote(PROMPTS[0], lambda o: spellings[o.index], params, compare="math")
    assert (vote.answer, vote.counts) == ("1,000", {"1,000": 3, "7": 2})
    said = [
        replace(one, text=f"2 and 3 make {spellings[one.index]}.", finish_reason="stop")
        for one in vote.result.outputs
    ]
    result = replace(vote.result, outputs=said)
    assert result.vote(compare="math") == vote.counts
    thought = replace(said[0], text=r"\boxed{5}?</think>It is 7.", message={"content": "It is 7."})
    assert replace(result, outputs=[thought]).vote(compare="math") == {"7": 1}
    assert result.vote(r"make (\S+)", compare=lambda a, b: a[0] == b[0]) == {"1,000.": 3, "7.": 2}


def test_a_unanimous_vote_draws_four_samples(make_llm):
    llm, chat = make_llm(), [{"role": "user", "content": "abc"}]
    greedy = SamplingParams(n=40, temperature=0, max_tokens=8, ignore_eos=True)
    [vote] = llm.vote(chat, r"(?s).", greedy, cut_off=True)
    assert (len(vote.result.outputs), vote.confidence) == (4, 31 / 32)
    assert vote.counts == vote.result.vote(r"(?s).", cut_off=True)
    assert llm.stats().tokens_computed == len(vote.result.prompt_token_ids) + 7
    assert json.loads(json.dumps(asdict(vote)))["counts"] == {vote.answer: 4}
    assert len(llm.vote([chat, chat], "(?s).", greedy, confidence=1)[1].result.outputs) == 40


@pytest.mark.parametrize("max_tokens", [1, 6])
def test_a_vote_with_no_answers_ends_at_n(make_llm, max_tokens):
    llm = make_llm(kind=AsyncLLM)
    [vote] = asyncio.run(llm.vote(PROMPTS[0], "never", replace(PARAMS, max_tokens=max_tokens)))
    assert (vote.answer, vote.counts, vote.confidence) == (None, {}, 0)
    assert (len(vote.result.outputs), llm.stats().blocks_used) == (40, 0)


def test_an_answer_function_that_fails_ends_its_call_cleanly(make_llm):
    llm = make_llm()
    for answer, error in [
        (lambda output: 1 / (output.index - 2), ZeroDivisionError),
        (lambda output: output.token_ids, TypeError),
        (lambda output: llm.generate("abc"), RuntimeError),
        (lambda output: llm.stats(), RuntimeError),
    ]:
        with pytest.raises(error):
            llm.vote(PROMPTS, answer, PARAMS)
        assert llm.stats().blocks_used == 0
    assert len(llm.vote(PROMPTS, first_token, PARAMS)) == 6


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"confidence": 0}, "confidence"),
        ({"confidence": 95}, "confidence"),
        ({"answer": "("}, "regular expression"),
        ({"answer": 3}, "pattern or a function"),
        ({"answer": None}, "needs a pattern"),
        ({"compare": "maths"}, "did you mean 'math'"),
        ({"weight": "logprob"}, "weight"),
        ({"answer": id, "weight": lambda _: -1, "params": PARAMS}, "weight must be at least 0"),
        ({"params": SamplingParams(n=2, best_of=4)}, "best_of"),
    ],
)
def test_a_bad_vote_is_refused_by_name(make_llm, arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        make_llm().vote("abc", **{"answer": "a", **arguments})


def test_a_sample_that_was_cut_off_casts_no_vote_on_a_pattern(make_llm):
    llm, params = make_llm(), replace(PARAMS, n=13, max_tokens=2)
    [vote] = llm.vote(PROMPTS[0], r"(?s).", params, confidence=1)
    outputs, tally = vote.result.outputs, vote.result.vote(r"(?s).")
    cut = sum(output.finish_reason == "length" for output in outputs)
    answered = sum(output.finish_reason == "stop" and output.text != "" for output in outputs)
    assert 0 < cut == vote.cut_off == tally.cut_off < 13
    assert vote.counts.total() == tally.total() == answered
    assert vote.result.vote(r"(?s).", cut_off=True).total() == answered + cut
    [asked] = llm.vote(PROMPTS[0], r"(?s).", params, confidence=1, cut_off=True)
    assert (asked.counts.total(), asked.cut_off) == (answered + cut, 0)
    [none] = llm.vote(PROMPTS[0], r"(?s).", replace(params, ignore_eos=True))
    assert (none.answer, none.confidence, none.cut_off) == (None, 0, 13)
