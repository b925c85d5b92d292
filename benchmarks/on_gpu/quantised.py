"""Weights that stay packed: their bits, their accuracy, and their speed against 16 bits."""

from functools import partial

import torch

from on_gpu.bench import Bench, config_of, params_of, prompt_of
from on_gpu.beside import TINY_WORKLOADS, WORKLOADS, seconds_of

QUANTIZATIONS = ("int8", "int4", "fp8")
TIMED = ("single", "best-of-64", "rollouts")
# Times the speed of 16 bits.
TARGETS = {("int4", "single"): 1.8, ("fp8", "best-of-64"): 1.3, ("fp8", "rollouts"): 1.3}
CACHE_BYTES = 15 << 30


def packed(bench: Bench) -> None:
    """Equal bits with each quantization, and logprobs against PyTorch's on the same codes."""
    for quantization in QUANTIZATIONS[-1 if bench.tiny else 0 :]:
        bench.attempt(quantization, partial(_check, bench, quantization))


def packed_speed(bench: Bench) -> None:
    """Seconds for each quantization on the 8B shape, against bfloat16."""
    name = "tiny" if bench.tiny else "llama-3.1-8b"
    model, vocab, plain = bench.model(name), config_of(name).vocab_size, {}
    workloads = TINY_WORKLOADS if bench.tiny else {key: WORKLOADS[key] for key in TIMED}
    options = {} if bench.tiny else {"kv_memory": CACHE_BYTES}
    for quantization in None, *QUANTIZATIONS[: 1 if bench.tiny else None]:
        with bench.llm(model, quantization=quantization, **options) as llm:
            for key, workload in workloads.items():
                # Prompts are fresh for each run, and the first run captures the graphs.
                runs = range(1 if bench.tiny else 3)
                seconds = min(
                    seconds_of(llm, workload.requests(f"{key} {run}", vocab)) for run in runs
                )
                ratio = plain.setdefault(key, seconds) / seconds
                target = TARGETS.get((quantization, key))
                figures = f"{seconds:.3f} s, {ratio:.2f} times as fast as bfloat16"
                label = f"{key}, {quantization or 'bfloat16'}"
                bench.report(label, figures, target and ratio >= target)


def _check(bench: Bench, quantization: str) -> None:
    # The prompt, one sample and many samples each run in another tile.
    name, length, many, new = ("tiny", 3, 2, 2) if bench.tiny else ("llama", 1013, 70, 24)
    model, prompt = bench.model(name), prompt_of(name, length)
    engine = partial(bench.llm, prefix_cache=False, num_blocks=64 if bench.tiny else 2048)
    with engine(model, quantization=quantization) as llm:
        outputs = llm.generate([prompt], params_of(many, new))[0].outputs
        drawn, found = [one.token_ids for one in outputs], [one.token_logprobs for one in outputs]
        alone = llm.generate([prompt], params_of(1, new))[0].outputs
        bench.check(f"{quantization}, alone, the same bits", alone == outputs[:1])
        scored = llm.logprobs(llm.branch(prompt).fork(many), drawn)
        bench.check(f"{quantization}, scored, the same bits", scored == found)

    def by_torch(model, quantization: str | None) -> torch.Tensor:
        with engine(model, "torch", quantization=quantization) as llm:
            return torch.tensor(llm.logprobs(llm.branch(prompt).fork(many), drawn))

    # The measure is what 16 bits cost PyTorch, or for activations in FP8, what weights in FP8 do.
    exact = by_torch(bench.model(name, torch.float32), quantization)
    other = by_torch(model, None if quantization == "fp8" else quantization)
    error, own = ((one - exact).square().mean().sqrt() for one in (torch.tensor(found), other))
    limit = 1e-3 + 2 * own.item()
    bench.check(f"{quantization}: off by {error:.1e}, limit {limit:.1e}", error.item() <= limit)
