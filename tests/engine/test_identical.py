"""On the native backend, nothing but the request decides a single bit of its result."""

import pytest
from tiny import prompt_of, save_tiny

from kvfork import SamplingParams

PROMPT = prompt_of(501)  # The samples cross into a third span of keys.


@pytest.fixture(scope="module", params=[None, 300], ids=["full", "window"])
def model(request, tmp_path_factory):
    return save_tiny(
        tmp_path_factory.mktemp("long"), "mistral", sliding_window=request.param,
        max_position_embeddings=1024, num_attention_heads=6, head_dim=40, intermediate_size=700,
    )  # fmt: skip


def params(n=4, **more):
    return SamplingParams(
        n=n, seed=5, max_tokens=24, ignore_eos=True, top_p=0.9, top_logprobs=2, **more
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.slow
@pytest.mark.grid(4)
def test_nothing_else_changes_a_bit(make_llm, model, isa, dtype):
    def engine(**options):
        return make_llm(model, backend=f"native-{isa}", dtype=dtype, **options)

    llm = engine()
    expected = llm.generate([PROMPT], params())[0].outputs
    for options in [
        {"share": False},
        {"prefix_cache": False},
        {"max_batch_tokens": 3},
        {"max_batch_tokens": 77},
        *({"block_size": size} for size in (1, 3, 24, 48, 512)),
        {"num_blocks": 33},
        {"num_blocks": 35, "prefix_cache": False},
        {"threads": 2},
        {"threads": 13},
    ]:
        assert engine(**options).generate([PROMPT], params())[0].outputs == expected, options
    assert llm.generate([PROMPT], params(n=70))[0].outputs[:4] == expected
    assert llm.stats().prefix_hit_tokens == 496
    others = [prompt_of(9), [*PROMPT[:300], 7], PROMPT, prompt_of(600)]
    assert engine().generate(others, params())[2].outputs == expected

    fresh, sample = engine(prefix_cache=False), expected[3]
    assert fresh.logprobs(fresh.branch(PROMPT), [sample.token_ids]) == [sample.token_logprobs]
    whole = fresh.branch(PROMPT + sample.token_ids[:-1])
    assert fresh.logprobs(whole, [sample.token_ids[-1:]]) == [sample.token_logprobs[-1:]]


def test_logprobs_at_a_temperature_are_those_drawn_with(make_llm):
    llm = make_llm()
    warm = SamplingParams(max_tokens=20, temperature=0.7, logprobs_mode="sampling")
    output = llm.generate("abc", warm)[0].outputs[0]
    assert llm.logprobs(llm.branch("abc"), [output.token_ids], 0.7) == [output.token_logprobs]


def test_a_tree_is_the_same_with_or_without_cache_and_eviction(make_llm):
    def grow(llm):
        level = [llm.branch(prompt_of(70))]
        kept = list(level)
        for _ in range(3):
            level = [kid for branch in level for kid in branch.fork(3)]
            llm.extend(level, SamplingParams(seed=1, max_tokens=11, ignore_eos=True))
            kept += level
        return [(branch.token_ids, branch.token_logprobs) for branch in kept]

    expected = grow(make_llm())
    assert len({tuple(tokens) for tokens, _ in expected}) == 40
    for num_blocks in (7, 12, 2048):
        for options in ({}, {"prefix_cache": False}, {"share": False}):
            assert grow(make_llm(num_blocks=num_blocks, **options)) == expected
