"""What a search of the user's own is built from."""

import pytest
import torch
from families import saved
from tiny import prompt_of, reference, reference_logprobs, save_tiny

from kvfork import BeamSearchParams, SamplingParams

PROMPT = prompt_of(41)
PARAMS = SamplingParams(n=3, seed=0, max_tokens=9, ignore_eos=True)
KINDS = pytest.mark.parametrize("name", ["llama2", "gemma2", "qwen3_5"])


def assert_reads_as_transformers(llm, model):
    root = llm.branch(PROMPT)
    [kid] = root.fork(1)
    kid.append([7, 8, 9])
    branches = [kid, root, kid]
    logprobs, hidden = llm.next_logprobs(branches), llm.hidden_states(branches)
    for branch, *found in zip(branches, logprobs, hidden, strict=True):
        with torch.no_grad():
            out = reference(model)(torch.tensor([branch.token_ids]), output_hidden_states=True)
        expected = [out.logits[0, -1].log_softmax(0), out.hidden_states[-1][0, -1]]
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    assert llm.stats().tokens_computed <= 44 + 1 + 2
    torch.nn.Linear(hidden.shape[1], 1)(hidden).sum().backward()  # As a value head would.
    assert llm.next_logprobs([]).shape == (0, logprobs.shape[1])


@KINDS
def test_next_logprobs_and_hidden_states(make_llm, backend, name):
    assert_reads_as_transformers(make_llm(saved(name), backend=backend), saved(name))


@pytest.mark.slow
def test_next_logprobs_and_hidden_states_in_the_adapter(make_llm, tmp_path):
    model = save_tiny(tmp_path, "olmo2")
    llm = make_llm(model)
    assert llm.implementation == "transformers"
    assert_reads_as_transformers(llm, model)


@KINDS
def test_a_branch_is_a_prompt_whose_cache_is_there(make_llm, name):
    llm, plain = make_llm(saved(name), prefix_cache=False), make_llm(saved(name))
    branch, beams = llm.branch(PROMPT), BeamSearchParams(beam_width=2, max_tokens=5)
    expected = plain.generate([PROMPT, [7]], PARAMS)
    assert [r.outputs for r in llm.generate([branch, [7]], PARAMS)] == [r.outputs for r in expected]
    before = llm.stats().tokens_computed
    assert llm.generate(branch, PARAMS)[0].outputs == expected[0].outputs
    assert llm.stats().tokens_computed - before == 1 + 3 * 8
    assert list(llm.stream(branch, PARAMS)) == list(plain.stream(PROMPT, PARAMS))
    assert llm.beam_search(branch, beams)[0].outputs == plain.beam_search(PROMPT, beams)[0].outputs
    assert branch.token_ids == PROMPT
    with pytest.raises(ValueError, match="another LLM"):
        plain.generate(branch)
    branch.free()
    assert llm.stats().bytes_used == 0
    with pytest.raises(ValueError, match="freed"):
        llm.generate([branch])


@KINDS
@pytest.mark.parametrize("options", [{}, {"num_blocks": 4, "max_batch_tokens": 3}], ids=str)
def test_a_score_computes_what_continuations_share_once(make_llm, name, options):
    llm = make_llm(saved(name), prefix_cache=False, **options)
    stem = prompt_of(12)
    endings = [[5, 6, 7], [5, 6, 8, 9], [5], [], [6, 6], [5, 6, 7]]
    continuations = [*(stem + ending for ending in endings), stem[:4], [3, 4], []]
    [scores] = llm.score(llm.branch(PROMPT), continuations)
    expected = [sum(reference_logprobs(saved(name), PROMPT, one)) for one in continuations]
    assert scores == pytest.approx(expected, abs=1e-3)
    prefixes = {tuple(one[:end]) for one in continuations for end in range(1, len(one))}
    assert options or llm.stats().tokens_computed == 41 + len(prefixes)
    assert scores == [llm.score(llm.branch(PROMPT), [one])[0][0] for one in continuations]


def test_parents_and_children_are_the_nearest_live_ones(make_llm):
    root = make_llm().branch("abc")
    first, second = root.fork(2)
    grandchildren = first.fork(2)
    [third] = root.fork(1)
    root.fork(5)  # Nothing refers to these.
    assert (root.parent, first.parent, grandchildren[1].parent) == (None, root, first)
    assert (root.children, second.children) == ([first, second, third], [])
    first.free()
    assert (root.children, grandchildren[0].parent) == ([*grandchildren, second, third], root)
    del root
    assert third.parent is None
