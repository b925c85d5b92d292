import pytest
from tiny import assert_exact, prompt_of

from kvfork import SamplingParams

SHORT = SamplingParams(max_tokens=3, seed=0, ignore_eos=True)


@pytest.fixture
def hits(tiny_model):
    def hits(llm, *prompts, params=SHORT):
        before = llm.stats().prefix_hit_tokens
        for result in llm.generate(list(prompts), params):
            assert_exact(tiny_model, result)
        return llm.stats().prefix_hit_tokens - before

    return hits


def test_a_hit_leaves_a_token_to_compute(make_llm, backend, hits):
    llm = make_llm(backend=backend)
    assert [hits(llm, prompt_of(32)), hits(llm, prompt_of(32))] == [0, 16]
    assert hits(llm, [*prompt_of(32), 5]) == 32
    assert (llm.stats().blocks_used, llm.stats().blocks_cached) == (0, 2)


def test_an_evicted_prompt_misses(make_llm, hits):
    llm = make_llm(num_blocks=3)
    assert [hits(llm, prompt_of(40, seed)) for seed in (0, 0, 1, 0)] == [0, 32, 0, 0]


def test_a_hit_in_a_nearly_full_pool_is_not_also_free(make_llm, hits):
    llm = make_llm(num_blocks=4)
    hits(llm, prompt_of(49))
    assert hits(llm, prompt_of(10), prompt_of(49) + prompt_of(12)) == 48
    assert llm.stats().peak_blocks_used == 4


def test_only_exact_tokens_after_exact_tokens_hit(make_llm, hits):
    llm, first, second = make_llm(), [7] * 16, prompt_of(17)
    hits(llm, first + second)
    assert hits(llm, [7 + 256, *first[1:], *second]) == 0
    assert hits(llm, second) == 0


@pytest.mark.parametrize("max_batch_tokens", [20, 512])
def test_one_prompt_twice_in_a_batch(make_llm, backend, hits, max_batch_tokens):
    llm = make_llm(backend=backend, max_batch_tokens=max_batch_tokens)
    assert hits(llm, prompt_of(50), prompt_of(50)) == 48
    assert llm.stats().tokens_computed == 50 + 2 + 2 * 2


def test_generated_blocks_are_found_by_the_next_turn(make_llm, hits):
    llm = make_llm()
    [result] = llm.generate([prompt_of(20)], SamplingParams(n=2, max_tokens=45, ignore_eos=True))
    assert hits(llm, prompt_of(20) + result.outputs[1].token_ids + [5]) == 64


@pytest.mark.parametrize("options", [{"prefix_cache": False}, {"share": False}], ids=str)
def test_it_can_be_off(make_llm, hits, options):
    llm = make_llm(**options)
    assert hits(llm, prompt_of(40), prompt_of(40)) == llm.stats().blocks_cached == 0
