"""Several workers of one thread against one engine of one thread, and what the router costs.

It fails if two workers give under 1.8 times one engine's rate on rollouts, if they draw other
samples, or if the router adds 5% to a request's time.
"""

import argparse
import os
import random
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache
from multiprocessing import get_context
from tempfile import TemporaryDirectory

import psutil
from server import ask, serve
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from workloads import MODELS, TEMPERATURE, TOP_K, TOP_P, random_prompt

from kvfork import LLM, SamplingParams

ENGINE = {"threads": 1, "num_blocks": 4096, "speculate": False}
SAMPLING = {"temperature": TEMPERATURE, "top_k": TOP_K, "top_p": TOP_P, "ignore_eos": True}
# Prompts, their tokens, samples of each, and new tokens.
WORKLOADS = {"rollouts": (32, 128, 8, 32), "one large n": (1, 64, 256, 32)}
LEAST_GAIN, MOST_SHARE = 1.8, 0.05


def job(sizes: tuple[int, int, int, int], seed: int) -> tuple[list[list[int]], SamplingParams]:
    prompts, length, n, new = sizes
    rng, params = random.Random(seed), SamplingParams(n=n, max_tokens=new, seed=0, **SAMPLING)
    return [random_prompt(rng, length) for _ in range(prompts)], params


def timed(action, *arguments):
    start = time.perf_counter()
    return action(*arguments), time.perf_counter() - start


@cache
def own_engine(model: str) -> LLM:
    return LLM(model, **ENGINE)


def share_of(model: str, sizes: tuple[int, int, int, int], seed: int) -> None:
    own_engine(model).generate(*job(sizes, seed), progress=False)


def scaling(model: str, one: LLM, many: LLM, workers: int, runs: int) -> bool:
    """Processes that know nothing of each other, each with its share, show the machine's limit."""
    good, context = True, get_context("spawn")
    apart = [ProcessPoolExecutor(1, context) for _ in range(workers)]

    def all_apart(sizes, seed):
        running = [pool.submit(share_of, model, sizes, seed + at) for at, pool in enumerate(apart)]
        return [each.result() for each in running]

    all_apart((1, 8, 1, 1), 0)
    for name, (prompts, length, n, new) in WORKLOADS.items():
        share = (
            (prompts // workers, length, n, new) if prompts > 1 else (1, length, n // workers, new)
        )
        times = []
        for run in range(runs):
            given = job((prompts, length, n, new), run)
            (expected, alone), (found, together) = (
                timed(llm.generate, *given) for llm in (one, many)
            )
            good &= found == expected
            times.append((alone, together, timed(all_apart, share, 100 * run)[1]))
        alone, together, separate = map(min, zip(*times, strict=True))
        tokens = prompts * n * new
        print(
            f"{name:12} one engine {tokens / alone:,.0f} tokens a second; {workers} workers "
            f"{alone / together:.2f}x; separate processes {alone / separate:.2f}x",
            flush=True,
        )
        good &= name != "rollouts" or alone / together >= LEAST_GAIN
    for pool in apart:
        pool.shutdown()
    return good


def latency(one: LLM, many: LLM, runs: int) -> bool:
    """Of one request at a time, so that nothing hides what the router adds."""
    good = True
    for name, call in {
        "whole": lambda llm, prompts, params: llm.generate(prompts, params),
        "streamed": lambda llm, prompts, params: list(llm.stream(prompts[0], params)),
    }.items():
        added, busy = [], []
        for run in range(10 * runs):
            given = job((1, 128, 1, 32), 1000 + run + len(name) * 100)
            alone, before = timed(call, one, *given)[1], time.process_time()
            routed = timed(call, many, *given)[1]
            added.append(1 - alone / routed)
            busy.append((time.process_time() - before) / routed)
        print(
            f"128/1/32 {name:9} {routed * 1e3:.0f} ms, {statistics.median(added):.1%} of it more "
            f"than on one engine; the router's process is busy for {statistics.median(busy):.1%}",
            flush=True,
        )
        good &= statistics.median(added) < MOST_SHARE
    return good


def limit(model: str) -> None:
    """Tokens for each second of the router's CPU time, with a model that costs next to nothing."""
    config = AutoConfig.from_pretrained(model, num_hidden_layers=1, hidden_size=64)
    config.update({"intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1})
    prompts, params = job((64, 1024, 8, 256), 0)
    tokens = len(prompts) * params.n * params.max_tokens

    def report(name, cpu_seconds, action):
        before = cpu_seconds()
        action()
        print(
            f"limit, {name:17} {tokens / (cpu_seconds() - before):,.0f} tokens a second", flush=True
        )

    with TemporaryDirectory() as folder, ThreadPoolExecutor(len(prompts)) as pool:
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        AutoTokenizer.from_pretrained(model).save_pretrained(folder)
        with LLM(folder, data_parallel_size=2, **ENGINE | {"num_blocks": 1 << 14}) as llm:
            report("generate", time.process_time, lambda: llm.generate(prompts, params))
        with serve(folder, ["--ray", "--workers=2", "--threads=1", "--no-speculate"]) as port:
            [server] = [one for one in psutil.Process().children() if "serve" in one.cmdline()]
            bodies = [{"prompt": one, "n": 8, "max_tokens": 256, **SAMPLING} for one in prompts]
            for name, stream in ("server, whole", False), ("server, streamed", True):
                report(
                    name,
                    lambda: sum(server.cpu_times()[:2]),
                    lambda s=stream: list(pool.map(lambda body: ask(port, body, s, None), bodies)),
                )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODELS["135M"])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--runs", type=int, default=3, help="the best counts")
    args = parser.parse_args()
    with (
        LLM(args.model, **ENGINE) as one,
        LLM(args.model, data_parallel_size=args.workers, **ENGINE) as many,
    ):
        print(f"{one.backend}, {os.cpu_count()} CPUs", flush=True)
        good = scaling(args.model, one, many, args.workers, args.runs)
        good &= latency(one, many, args.runs)
    limit(args.model)
    return int(not good)


if __name__ == "__main__":
    sys.exit(main())
