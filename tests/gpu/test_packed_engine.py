"""The whole engine on the Triton backends, with weights that stay packed."""

from dataclasses import replace
from itertools import cycle

import pytest
import torch
from families import saved
from gguf_files import converted
from loras import with_lora
from tiny import prompt_of

from kvfork import SamplingParams

PROMPT, PARAMS = prompt_of(18), SamplingParams(n=2, seed=0, max_tokens=2, ignore_eos=True)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def check(make_llm, model, limit, **options):
    """Tokens are drawn in a narrow tile, and scored with their prompt in a wide one."""
    llm = make_llm(model, backend="triton-graphs", prefix_cache=False, **options)
    outputs = llm.generate([PROMPT], PARAMS)[0].outputs
    tokens, found = [one.token_ids for one in outputs], [one.token_logprobs for one in outputs]
    assert llm.logprobs(llm.branch(PROMPT), tokens[:1]) == found[:1]
    plain = make_llm(model, backend="torch", **options)
    expected = plain.logprobs(plain.branch(PROMPT).fork(2), tokens)
    assert (torch.tensor(found) - torch.tensor(expected)).abs().max() < limit


@pytest.mark.parametrize(
    ("name", "quantization", "dtype", "limit"),
    [("qwen3_moe", "int4", "float32", 1e-3), ("qwen2", "fp8", "float16", 0.5)],
)
def test_quantised_models(make_llm, device, name, quantization, dtype, limit):
    check(make_llm, saved(name), limit, device=device, quantization=quantization, dtype=dtype)


def test_a_gguf_file_of_mixed_types(make_llm, device, tmp_path):
    kinds = cycle(["Q8_0", "Q4_0", "F16", "Q5_1", "IQ4_NL", "MXFP4"])
    path = converted("gpt_oss").retype(lambda _: next(kinds)).write(tmp_path / "model.gguf")
    check(make_llm, path, 0.05, device=device, dtype="float16")


def test_a_lora_on_packed_weights_that_are_released_and_loaded_again(make_llm, device):
    model, params = saved("qwen2"), replace(PARAMS, n=1, max_tokens=1, lora="it")
    found = []
    for backend in "torch", "triton-graphs":
        llm = make_llm(model, backend=backend, device=device, quantization="int8")
        llm.load_lora("it", with_lora(model, 1, r=2))
        found += llm.generate([PROMPT[:4]], params)[0].outputs
    assert found[1].token_logprobs == pytest.approx(found[0].token_logprobs, abs=1e-3)
    llm.release_cache(weights=True)
    llm.load_weights(model)
    assert llm.generate([PROMPT[:4]], params)[0].outputs == found[1:]
