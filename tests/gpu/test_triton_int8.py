"""The Triton backends' int8 cache."""

from functools import partial

import pytest
import torch
from attention_cases import batch_of
from families import saved
from int8_cases import check_fork, held, int8_shape, outlier_error
from tiny import prompt_of, runner_of

from kvfork import SamplingParams
from kvfork.backends.base import AttentionParams
from kvfork.backends.torch.backend import TorchBackend
from kvfork.backends.triton.backend import TritonBackend

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.usefixtures("short_spans")
@pytest.mark.parametrize(
    ("size", "kv_heads", "block_sizes", "dtype", "window", "softcap", "tolerance"),
    [
        (7, 1, (3, 16), torch.float32, None, None, 1e-5),  # In blocks of 3, nothing is aligned.
        (80, 2, (5,), torch.bfloat16, 20, 2.0, 3e-2),
        (512, 1, (16,), torch.float16, None, None, 1e-2),
    ],
)
def test_attention_is_dense_attention_on_what_the_cache_holds(
    device, size, kv_heads, block_sizes, dtype, window, softcap, tolerance
):
    make = partial(TritonBackend, device=device)
    params = AttentionParams(size**-0.5, window, softcap)
    runs = [check_fork(make, size, kv_heads, one, dtype, params, tolerance) for one in block_sizes]
    for results, decoded, prefilled in runs:
        assert torch.equal(decoded, prefilled)
        assert torch.equal(results, runs[0][0])


def test_an_outlier_costs_no_more_than_on_the_torch_backend(device):
    ours, theirs = (
        outlier_error(partial(kind, device=device), torch.bfloat16)
        for kind in (TritonBackend, TorchBackend)
    )
    assert ours < 1.1 * theirs


@pytest.mark.parametrize("kind", [TritonBackend, TorchBackend])
def test_a_head_that_is_not_finite_gets_a_scale_of_nan(device, kind):
    backend, rows = kind(int8_shape(1, 1, 16, 1, 4, torch.float32), device), torch.ones(4, 3, 16)
    rows[0, 1, 3], rows[1, 2, 5], rows[2, 2, 0], rows[3, 2, 0] = torch.nan, -torch.inf, 3e38, 1e-44
    backend.prepare(batch_of([([0], 0, 4)], 4))
    backend.attend(0, *rows.to(device).split(1, 1), AttentionParams(0.25))
    assert (~held(backend, [0], 4)[1].isfinite()).nonzero()[:, :2].tolist() == [[0, 0], [1, 1]]


@pytest.mark.usefixtures("short_spans", "poisoned_memory")
@pytest.mark.parametrize(("name", "second"), [("gemma4", "triton"), ("lfm2", "triton-graphs")])
def test_nothing_else_changes_a_bit(make_llm, device, name, second):
    """Between them they have norms of heads, windows, layers that read another's, and states."""

    def engine(backend, **options):
        llm = make_llm(saved(name), backend=backend, device=device, kv_dtype="int8", **options)
        runner_of(llm).backend.cache.fill_(torch.nan)
        return llm

    prompt, params = prompt_of(19), SamplingParams(n=2, seed=5, max_tokens=2, ignore_eos=True)
    llm, portable = engine("triton", num_blocks=32), engine("torch", num_blocks=32)
    outputs = llm.generate([prompt], params)[0].outputs
    for one in outputs:
        [expected] = portable.logprobs(portable.branch(prompt), [one.token_ids])
        assert one.token_logprobs == pytest.approx(expected, abs=0.02)

    llm = engine(second, num_blocks=64, block_size=3, max_batch_tokens=15)
    llm.release_cache()
    scored = llm.logprobs(llm.branch(prompt), [outputs[1].token_ids])
    assert scored == [outputs[1].token_logprobs]
