"""Cache is shared only under one `cache_salt`."""

from dataclasses import replace

import pytest
from families import saved
from tiny import prompt_of

from kvfork import BeamSearchParams, SamplingParams

PROMPT, PARAMS = prompt_of(50), SamplingParams(seed=0, max_tokens=3, ignore_eos=True)
CALLS = {
    "generate": lambda llm, salt: llm.generate(PROMPT, replace(PARAMS, cache_salt=salt))[0].outputs,
    "stream": lambda llm, salt: list(llm.stream(PROMPT, replace(PARAMS, cache_salt=salt))),
    "vote": lambda llm, salt: llm.vote(PROMPT, "a", replace(PARAMS, cache_salt=salt))[0].counts,
    "beams": lambda llm, salt: (
        llm.beam_search(PROMPT, BeamSearchParams(max_tokens=2, cache_salt=salt))[0].outputs
    ),
    "extend": lambda llm, salt: llm.extend(llm.branch(PROMPT, cache_salt=salt).fork(2), PARAMS),
    "score": lambda llm, salt: llm.score(llm.branch(PROMPT, cache_salt=salt), [[5, 6]]),
    "a branch's tokens": lambda llm, salt: (
        llm.generate(llm.branch(PROMPT), replace(PARAMS, cache_salt=salt))[0].outputs
    ),
}


def hits(llm, call, *arguments):
    before = llm.stats().prefix_hit_tokens
    return call(*arguments), llm.stats().prefix_hit_tokens - before


@pytest.mark.parametrize("name", ["llama2", "mistral", "lfm2"])
@pytest.mark.parametrize("call", CALLS)
def test_only_an_equal_salt_hits_and_no_result_changes(make_llm, name, call):
    llm = make_llm(saved(name), num_blocks=128)
    found = [hits(llm, CALLS[call], llm, salt) for salt in ("a", "b", None, "a", "b", None)]
    assert [count for _, count in found] == [0, 0, 0, 48, 48, 48]
    assert all(result == found[0][0] for result, _ in found)


def test_a_branch_keeps_its_salt_through_rewinds_merging_and_a_file(make_llm, tmp_path):
    llm, other = make_llm(merge=True), make_llm()
    branches = [llm.branch([*PROMPT, 5, 6], cache_salt=salt) for salt in ("secret", "b")]
    for branch in branches:
        branch.rewind(2)
    llm.extend(branches, replace(PARAMS, temperature=0))
    assert llm.stats().tokens_computed == 2 * 52
    with pytest.raises(ValueError, match="cache_salt"):
        llm.extend(branches[0], replace(PARAMS, cache_salt="b"))
    llm.extend(branches[1], replace(PARAMS, cache_salt="b"))
    llm.save(branches[0], tmp_path / "tree")
    assert b"secret" not in (tmp_path / "tree").read_bytes()
    other.load(tmp_path / "tree")
    assert [hits(other, CALLS["generate"], other, salt)[1] for salt in (None, "secret")] == [0, 48]


@pytest.mark.parametrize("salt", ["", 5, b"a"])
def test_a_bad_salt_is_refused(make_llm, salt):
    for make in (SamplingParams, lambda **named: make_llm().branch("a", **named)):
        with pytest.raises((TypeError, ValueError), match="cache_salt"):
            make(cache_salt=salt)
