"""On the Triton backends, nothing but the request decides a single bit of its result."""

from contextlib import suppress
from dataclasses import replace

import pytest
import torch
from any_drafts import AnyDrafts
from families import BEYOND_LLAMA, saved
from tiny import assert_exact, prompt_of, runner_of

from kvfork import SamplingParams

PROMPT = prompt_of(63)  # It forks inside its second span, and its samples go on into a third.
# Of three samples, two begin alike.
PARAMS = SamplingParams(n=3, seed=5, max_tokens=3, top_k=2, ignore_eos=True, top_logprobs=2)
CASES = [(name, "float32") for name in ["llama2", "qwen3", "ministral3", *BEYOND_LLAMA]]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.usefixtures("short_spans", "poisoned_memory")
@pytest.mark.parametrize(("name", "dtype"), [*CASES, ("qwen2", "bfloat16")])
def test_nothing_else_changes_a_bit(make_llm, device, name, dtype):
    """The interpreter is slow, so each engine differs from the first in many ways at once."""

    def engine(backend, **options):
        llm = make_llm(saved(name), backend=backend, device=device, dtype=dtype, **options)
        runner_of(llm).backend.cache.fill_(torch.nan)
        return llm

    [result] = engine("triton", num_blocks=64).generate([PROMPT], replace(PARAMS, n=4))
    if dtype == "float32":
        assert_exact(saved(name), result)

    llm = engine("triton-graphs", num_blocks=400, block_size=5, max_batch_tokens=43, merge=True)
    other = SamplingParams(max_tokens=2, presence_penalty=1, top_logprobs=3)
    _, beside = llm.generate([[*PROMPT[:20], 7], PROMPT], [other, PARAMS])
    assert beside.outputs == result.outputs[:3]
    assert llm.stats().tokens_merged
    sample = result.outputs[3]
    assert llm.logprobs(llm.branch(PROMPT), [sample.token_ids]) == [sample.token_logprobs]

    # The native backend quickly finds a pool in which a sample is preempted.
    for num_blocks in range(3, 64):
        options = {
            "block_size": 32,
            "share": False,
            "prefix_cache": False,
            "num_blocks": num_blocks,
        }
        with suppress(ValueError):
            llm = make_llm(saved(name), dtype=dtype, overlap=True, **options)
            if llm.generate([PROMPT], replace(PARAMS, n=2)) and llm.stats().preemptions:
                break
    llm = engine("triton", **options)
    assert llm.generate([PROMPT], replace(PARAMS, n=2))[0].outputs == result.outputs[:2]
    assert llm.stats().preemptions


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.usefixtures("short_spans", "poisoned_memory")
@pytest.mark.parametrize(
    ("name", "backend"), [("gemma3", "triton"), ("lfm2", "triton-graphs"), ("qwen3_5", "triton")]
)
def test_drafts_change_no_bit(make_llm, monkeypatch, device, name, backend):
    AnyDrafts(monkeypatch, right=0.6, most=5)
    params = replace(PARAMS, n=2, max_tokens=6, frequency_penalty=1)
    options = {"backend": backend, "device": device, "num_blocks": 64, "block_size": 4}
    plain, drafting = (make_llm(saved(name), **options, speculate=it) for it in (False, "auto"))
    assert plain.generate([PROMPT[:29]], params) == drafting.generate([PROMPT[:29]], params)
    assert 1 < drafting.stats().tokens_accepted < drafting.stats().tokens_drafted
