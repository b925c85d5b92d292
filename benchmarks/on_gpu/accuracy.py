"""Attention against dense attention, and logprobs against transformers'."""

import itertools
import warnings
from functools import partial

import torch
from attention_cases import check_random_tree

from kvfork import LLM, SamplingParams
from kvfork.backends.torch.backend import TorchBackend
from kvfork.backends.triton.backend import TritonBackend
from on_gpu.bench import FAMILIES, Bench, params_of, prompt_of

BACKENDS = ("triton-graphs", "triton", "torch")
TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 3e-3, torch.float32: 1e-4}


def trees(bench: Bench) -> None:
    """Random fork trees against dense attention."""
    kinds = list(itertools.product((64, 128, 256, 512), TOLERANCES))[: 1 if bench.tiny else None]
    # Each tree starts with a whole pool of NaNs, which the interpreter would take minutes on.
    for backend in (TorchBackend,) if bench.tiny else (TritonBackend, TorchBackend):
        for seed, (size, dtype) in enumerate(kinds):
            make = partial(backend, device=bench.device)
            check_random_tree(make, seed, dtype, TOLERANCES[dtype], head_sizes=(size,))
            bench.check(f"{backend.__name__}, heads of {size}, {dtype}", True)


def accuracy(bench: Bench) -> None:
    """Logprobs against transformers on the same device, and synchronisations."""
    _compare(bench, "tiny" if bench.tiny else "llama-3.2-1b")


def families(bench: Bench) -> None:
    """The same, and equal bits, on a few layers of each other family."""
    for name in ["tiny lfm2"] if bench.tiny else FAMILIES:
        bench.attempt(name, partial(_compare, bench, name))


def _compare(bench: Bench, name: str) -> None:
    length, samples, new = (3, 2, 2) if bench.tiny else (1203, 11, 24)
    prompt, exact = prompt_of(name, length), bench.model(name, torch.float32)
    routes = any("experts" in key for key in exact.state_dict())
    for dtype in torch.bfloat16, torch.float32:
        theirs, wide = bench.model(name, dtype), dtype == torch.float32
        share = 0.9 if routes and not wide else 1.0  # Rounding sends some to another expert.
        for backend in BACKENDS[:1] if bench.tiny else BACKENDS:
            with bench.llm(theirs, backend, prefix_cache=False) as llm:
                [result] = llm.generate([prompt], params_of(samples, new))
                drawn = [output.token_ids for output in result.outputs]
                logprobs = [output.token_logprobs for output in result.outputs]
                expected = _logprobs(exact, prompt, drawn)
                error = (torch.tensor(logprobs) - expected).abs().quantile(share).item()
                # In 16 bits, the measure is how far transformers itself is from float32.
                own = (_logprobs(theirs, prompt, drawn) - expected).abs().quantile(share)
                limit, label = 1e-3 + 2 * own.item(), f"{name}, {backend}, {dtype}"
                passed = error <= limit and llm.implementation == "tuned"
                bench.check(f"{label}: off by {error:.1e}, limit {limit:.1e}", passed)
                if backend != "torch":
                    scored = llm.logprobs(llm.branch(prompt), drawn[-1:])
                    bench.check(f"{label}: scored alone, the same bits", scored == logprobs[-1:])
                if not bench.tiny and not (routes and wide and backend == "torch"):
                    waits = _synchronisations(llm, prompt[:100], params_of(samples, new))
                    bench.check(f"{label}: {waits} waits within {new} steps", waits == 0)


@torch.inference_mode()
def _logprobs(model, prompt: list[int], drawn: list[list[int]]) -> torch.Tensor:
    new = len(drawn[0])
    tokens = torch.tensor([prompt + own for own in drawn], device=model.device)
    logits = model(tokens[:, :-1], logits_to_keep=new, use_cache=False).logits.float()
    return logits.log_softmax(2).gather(2, tokens[:, -new:, None])[..., 0].cpu()


def _synchronisations(llm: LLM, prompt: list[int], params: SamplingParams) -> int:
    """Those that PyTorch makes by itself. Waiting for a step's event is not among them."""
    llm.generate([prompt], params)  # Capturing a graph waits too, once.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            llm.generate([prompt], params)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing CUDA operation" in str(one.message) for one in caught)
