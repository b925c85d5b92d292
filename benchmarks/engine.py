"""kvfork alone: where a step's time goes, how cost grows, and an 8B model's layer."""

import argparse
import random
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import machine
import numpy as np
import torch
from limit import Costs, Group
from transformers import AutoConfig, LlamaConfig
from workloads import MODELS, TEMPERATURE, TOP_K, TOP_P, Workload, best_time, random_prompt

from kvfork import LLM, SamplingParams
from kvfork.backends.batch import Batch
from kvfork.backends.cpu.backend import NativeBackend, instruction_sets
from kvfork.backends.cpu.decoder import NativeDecoder
from kvfork.backends.layout import CacheShape
from kvfork.engine.engine import Engine
from kvfork.models.cache import KeysValues, caches_of
from kvfork.models.pieces import Piece
from kvfork.scheduler.kinds import Kind
from kvfork.scheduler.shared_runs import SharedRuns

PARAMS = SamplingParams(ignore_eos=True, temperature=TEMPERATURE, top_k=TOP_K, top_p=TOP_P)
PHASES = [
    (Engine, "step"),
    (NativeDecoder, "forward"),
    (NativeDecoder, "logits"),
    (NativeBackend, "sample"),
]


def forks_of(shared: int, samples: int, start: int, count: int) -> Batch:
    """Each runs `count` tokens from `start` on, after the same `shared` blocks of 16."""
    own = -(-(start + count) // 16) - shared
    table = [(0, shared, samples)] + [(shared, own, 1)] * (samples if own else 0)
    holders = np.tile(np.arange(samples, dtype=np.int32), 1 + bool(own))
    blocks = np.arange(shared + samples * own, dtype=np.int32)
    tokens = np.arange(samples * count, dtype=np.int32) % 32
    runs = SharedRuns(np.int32(table), holders, {Kind.FULL: blocks})
    return Batch(tokens, np.int32([(start, count, count)] * samples), runs)


def shares() -> None:
    """Of the decoding steps at 2048/32/64. Python is whatever the three native calls leave."""
    llm, spent = LLM(MODELS["135M"], speculate=False), Counter()
    prompt = random_prompt(random.Random(0), 2048)
    llm.generate([prompt], replace(PARAMS, max_tokens=1))

    def timed(name, function):
        def wrapper(*arguments):
            start = time.perf_counter()
            result = function(*arguments)
            spent[name] += time.perf_counter() - start
            return result

        return wrapper

    print("| sampling | ms a step | layers | head | sampling | Python |\n" + "| --- " * 6 + "|")
    for label, top_k in (("top-k and top-p", TOP_K), ("top-p alone", 0)):
        spent.clear()
        with ExitStack() as stack:
            for owner, name in PHASES:
                stack.enter_context(patch.object(owner, name, timed(name, getattr(owner, name))))
            llm.generate([prompt], replace(PARAMS, n=32, max_tokens=64, top_k=top_k))
        step = spent.pop("step")
        parts = " | ".join(f"{t / step:.1%}" for t in (*spent.values(), step - spent.total()))
        print(f"| {label} | {step / 64 * 1e3:.0f} | {parts} |")


def scaling() -> None:
    llm = LLM(MODELS["135M"], prefix_cache=False, speculate=False)
    costs = Costs.of(AutoConfig.from_pretrained(MODELS["135M"]), every_row=True)
    rng, measured, times = random.Random(0), [], {}
    jobs = [f"512/{n}/16" for n in (1, 10, 40, 160, 640)]
    for job in jobs + [f"{length}/8/16" for length in (128, 2048, 8176)]:
        workload = Workload.parse(job)
        params = replace(PARAMS, n=workload.n, max_tokens=workload.new)
        run = partial(llm.generate, [random_prompt(rng, workload.lengths[0])], params)
        measured.append(machine.measure())
        times[job] = best_time(run, 3 if costs.limit(measured[0], workload) < 3 else 1)
    print("| workload | seconds | limit | share |\n" + "| --- " * 4 + "|")
    for job, seconds in times.items():
        limit = costs.limit(machine.best(measured), Workload.parse(job))
        print(f"| {job} | {seconds:.2f} | {limit:.2f} | {limit / seconds:.0%} |")


def layer() -> None:
    """One layer of Llama 3.1 8B's shape, with random weights, after 2,048 shared tokens."""
    config = LlamaConfig(
        hidden_size=4096, intermediate_size=14336, num_attention_heads=32, num_key_value_heads=8,
        num_hidden_layers=1, vocab_size=32,
    )  # fmt: skip
    costs = Costs.of(config, every_row=True)
    spec = costs.spec
    shape = CacheShape(caches_of(spec), 512, 16, torch.bfloat16)
    backend = NativeBackend(shape, instruction_sets()[0])
    model = NativeDecoder(spec, backend)
    model.load(Piece(name, torch.randn(shape) / 64) for name, shape in spec.shapes().items())

    batch = partial(forks_of, 128)
    model.forward(batch(1, 0, 2048))
    measured, times = [], {}
    for samples, count in ((1, 1), (8, 1), (32, 1), (64, 1), (1, 512)):
        measured.append(machine.measure())
        times[samples, count] = best_time(partial(model.forward, batch(samples, 2048, count)), 6)
    print("| step | ms | limit | share |\n" + "| --- " * 4 + "|")
    for (samples, count), seconds in times.items():
        limit = costs.step(machine.best(measured), [Group(samples, 2048, 2048, count)])
        label = f"{count} prompt tokens" if count > 1 else f"decoding, n = {samples}"
        print(f"| {label} | {seconds * 1e3:.1f} | {limit * 1e3:.1f} | {limit / seconds:.0%} |")


def tasks() -> None:
    """The attention tasks that 32 threads would get, with SmolLM2's 3 key-value heads."""
    shape = CacheShape((KeysValues(3, 64),), 1024, 16, torch.bfloat16)
    backend = NativeBackend(shape, instruction_sets()[0], 32)
    print("| step | tasks |\n| --- | --- |")
    for prompt, n in ((128, 8), (2048, 1), (2048, 32), (4096, 64)):
        batch = backend.convert(forks_of(prompt // 16, n, prompt, 1))
        attention = backend.kernels.Attention(backend.threads, batch)
        print(f"| {prompt} shared tokens, n = {n} | {attention.tasks(layer=0, heads=9)} |")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (shares, scaling, layer, tasks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().only:
        print(f"\n{name}\n")
        parts[name]()
