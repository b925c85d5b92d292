"""On the Triton backends, nothing but the request decides a single bit of its result."""

from contextlib import suppress
from dataclasses import replace

import pytest
import torch
from any_drafts import AnyDrafts
from families import DISTINCT, saved
from loras import logprobs_under, routes_under, with_lora
from tiny import assert_exact, prompt_of, reference, runner_of

from kvfork import SamplingParams

PROMPT = prompt_of(63)  # It forks inside its second span, and its samples go on into a third.
# Of three samples, two begin alike.
PARAMS = SamplingParams(n=3, seed=5, max_tokens=3, top_k=2, ignore_eos=True, top_logprobs=2)
BACKENDS = "triton", "triton-graphs"
CASES = [(name, "float32") for name in ["llama2", "qwen3", "ministral3", *DISTINCT]]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.usefixtures("short_spans", "poisoned_memory")
@pytest.mark.parametrize(("name", "dtype"), [*CASES, ("qwen2", "bfloat16")])
@pytest.mark.grid("qwen2", "gemma4_moe", "lfm2", "qwen3_5")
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
@pytest.mark.grid("gemma3", "lfm2")
def test_drafts_change_no_bit(make_llm, monkeypatch, device, name, backend):
    AnyDrafts(monkeypatch, right=0.6, most=5)
    params = replace(PARAMS, n=2, max_tokens=6, frequency_penalty=1)
    options = {"backend": backend, "device": device, "num_blocks": 64, "block_size": 4}
    plain, drafting = (make_llm(saved(name), **options, speculate=it) for it in (False, "auto"))
    assert plain.generate([PROMPT[:29]], params) == drafting.generate([PROMPT[:29]], params)
    assert 1 < drafting.stats().tokens_accepted < drafting.stats().tokens_drafted


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize(("name", "dtype"), [("qwen3_5_moe", "float32"), ("phi3", "float16")])
def test_adapters_and_routes(make_llm, device, name, dtype):
    """The graphs are captured before the wider adapter comes, and before the weights move."""
    options = {"device": device, "dtype": dtype, "num_blocks": 64}
    plain, graphs = (make_llm(saved(name), backend=it, **options) for it in BACKENDS)
    models = {"a": with_lora(saved(name), 1, r=2), "b": with_lora(saved(name), 2, r=20)}
    each = [replace(PARAMS, n=1, max_tokens=2, lora=lora) for lora in ("a", None, "b", "a")]
    prompts = [prompt_of(5, seed) for seed in range(4)]
    graphs.load_lora("a", models["a"])
    [alone] = graphs.generate(prompts[:1], each[0])
    graphs.release_cache(weights=True)
    graphs.load_weights(saved(name))
    for llm in graphs, plain:
        llm.load_lora("b", models["b"])
    results = graphs.generate(prompts, each)
    assert results[0] == alone
    assert plain.generate(prompts[1:2], each[1]) == results[1:2]
    routed = replace(each[2], return_routed_experts=name.endswith("moe"))
    [output] = plain.generate(prompts[2:3], routed)[0].outputs
    assert replace(output, routed_experts=None) == results[2].outputs[0]
    if output.routed_experts:
        assert output.routed_experts == routes_under(models["b"], prompts[2] + output.token_ids)
    for prompt, params, result in zip(prompts, each, results, strict=True):
        [output], model = result.outputs, models.get(params.lora) or reference(saved(name))
        expected = logprobs_under(model, prompt + output.token_ids)[-2:]
        assert output.token_logprobs == pytest.approx(expected, abs=0.05 if "16" in dtype else 1e-3)
