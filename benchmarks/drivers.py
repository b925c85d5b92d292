"""Times one engine on one workload, in a process and an environment of its own.

Usage: drivers.py ENGINE MODEL WORKLOAD VOCAB THREADS
For each line of input it makes a run, and prints its seconds, the process's peak memory,
and for kvfork on a model with experts, how many of them each step used.
"""

import itertools
import json
import os
import random
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from workloads import TEMPERATURE, TOP_K, TOP_P, Workload, random_prompt

# Takes prompts, the samples of each and the new tokens of each; returns the tokens drawn in all.
Generate = Callable[[list[list[int]], int, int], int]


def kvfork_options(precision: str) -> dict[str, str]:
    """A type of file is not one: the model is then that file."""
    return {"quantization": precision} if precision in ("int8", "int4", "fp8") else {}


def kvfork(model: str, threads: int, _: Workload, **options) -> Generate:
    from kvfork import LLM, SamplingParams

    # No prompt comes twice, and no peer keeps a prefix cache or drafts here either.
    options |= {"prefix_cache": False, "speculate": False}
    llm = LLM(model, threads=threads, kv_memory="16GiB", **options)
    decoder = llm.client.ask(lambda engine: engine.runner.model)

    def counted(*arguments, forward=decoder.forward):
        forward(*arguments)
        if decoder.experts_used:
            generate.experts.append(decoder.experts_used)

    decoder.forward = counted

    def generate(prompts, n, new):
        generate.experts = []
        params = SamplingParams(
            n=n, max_tokens=new, ignore_eos=True, temperature=TEMPERATURE, top_k=TOP_K, top_p=TOP_P
        )
        results = llm.generate(prompts, params, progress=False)
        return sum(len(output.token_ids) for result in results for output in result.outputs)

    return generate


def openvino_sampler(folder: str, threads: int, prefix_cache: bool = False):
    """Returns a function from prompts, n and new tokens to each prompt's samples."""
    import numpy as np
    import openvino
    import openvino_genai

    capabilities = openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    properties = {
        "INFERENCE_NUM_THREADS": threads,
        # Its default is 8 bits.
        "KV_CACHE_PRECISION": "bf16" if "BF16" in capabilities else "f16",
    }
    scheduling = openvino_genai.SchedulerConfig()
    scheduling.cache_size = 1  # In GB.
    scheduling.max_num_batched_tokens = 512
    scheduling.enable_prefix_caching = prefix_cache
    pipeline = openvino_genai.ContinuousBatchingPipeline(folder, scheduling, "CPU", properties)

    seeds = itertools.count()

    def configure(n, new):
        config = openvino_genai.GenerationConfig()
        config.num_return_sequences, config.max_new_tokens = n, new
        config.do_sample = config.ignore_eos = True
        config.temperature, config.top_k, config.top_p = TEMPERATURE, TOP_K, TOP_P
        config.rng_seed = next(seeds)
        return config

    def sample(prompts, n, new):
        tensors = [openvino.Tensor(np.int64([prompt])) for prompt in prompts]
        results = pipeline.generate(tensors, [configure(n, new) for _ in prompts])
        return [result.m_generation_ids for result in results]

    return sample


def openvino(folder: str, threads: int, _: Workload) -> Generate:
    sample = openvino_sampler(folder, threads)
    return lambda *job: sum(len(tokens) for samples in sample(*job) for tokens in samples)


def llama_cpp(gguf: str, threads: int, workload: Workload, flash: bool) -> Generate:
    import llama_cpp as api

    api.llama_backend_init()
    model = api.llama_model_load_from_file(gguf.encode(), api.llama_model_default_params())
    longest, settings = max(32, *workload.lengths), api.llama_context_default_params()
    settings.kv_unified = True  # So that a copied sequence shares its cells.
    settings.flash_attn_type = int(flash)
    settings.n_threads = settings.n_threads_batch = threads
    settings.n_seq_max = max(4, workload.n)
    settings.n_ctx = longest + workload.n * workload.new + 256
    settings.n_batch = max(512, longest)
    context = api.llama_init_from_model(model, settings)
    cache, batch = api.llama_get_memory(context), api.llama_batch_init(settings.n_batch, 0, 1)
    chain = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
    api.llama_sampler_chain_add(chain, api.llama_sampler_init_top_k(TOP_K))
    api.llama_sampler_chain_add(chain, api.llama_sampler_init_temp(TEMPERATURE))
    api.llama_sampler_chain_add(chain, api.llama_sampler_init_top_p(TOP_P, 1))
    api.llama_sampler_chain_add(chain, api.llama_sampler_init_dist(1))

    def compute(tokens, positions, sequences, first_output):
        for row, token in enumerate(tokens):
            batch.token[row], batch.pos[row] = token, positions[row]
            batch.seq_id[row][0], batch.n_seq_id[row] = sequences[row], 1
            batch.logits[row] = row >= first_output
        batch.n_tokens = len(tokens)
        if api.llama_decode(context, batch):
            raise RuntimeError("llama_decode failed")

    def one_prompt(prompt, n, new):
        api.llama_memory_clear(cache, False)
        compute(prompt, range(len(prompt)), [0] * len(prompt), len(prompt) - 1)
        for sample in range(1, n):
            api.llama_memory_seq_cp(cache, 0, sample, -1, -1)
        steps = [[api.llama_sampler_sample(chain, context, -1) for _ in range(n)]]
        while len(steps) < new:
            compute(steps[-1], [len(prompt) + len(steps) - 1] * n, range(n), 0)
            steps.append([api.llama_sampler_sample(chain, context, row) for row in range(n)])
        return sum(map(len, steps))

    # One at a time: in a unified cache, every query is scored against every prompt's cells.
    return lambda prompts, n, new: sum(one_prompt(prompt, n, new) for prompt in prompts)


def load_transformers(name: str, threads: int):
    """In the dtype that is faster on this processor."""
    import torch
    from machine import has_bf16
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    dtype = torch.bfloat16 if has_bf16() else torch.float32
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def transformers(name: str, threads: int, _: Workload) -> Generate:
    import torch

    model = load_transformers(name, threads)

    @torch.inference_mode()
    def one_prompt(prompt, n, new):
        # Its best setting: the prompt is computed once by hand, and its cache repeated.
        cache = model(torch.tensor([prompt[:-1]]), logits_to_keep=1).past_key_values
        cache.batch_repeat_interleave(n)
        rows = torch.tensor([prompt] * n)
        sequences = model.generate(
            rows, attention_mask=torch.ones_like(rows), past_key_values=cache, min_new_tokens=new,
            max_new_tokens=new, do_sample=True, temperature=TEMPERATURE, top_k=TOP_K, top_p=TOP_P,
        )  # fmt: skip
        return sequences.numel() - rows.numel()

    return lambda prompts, n, new: sum(one_prompt(prompt, n, new) for prompt in prompts)


ENGINES = {
    "kvfork": kvfork,
    "kvfork-unshared": partial(kvfork, share=False),
    "openvino": openvino,
    "llama.cpp": partial(llama_cpp, flash=False),
    "llama.cpp-flash": partial(llama_cpp, flash=True),
    "transformers": transformers,
}


def ik_llama_cpp(gguf: str, threads: str, workload: Workload, flash: bool) -> dict:
    """One run of its own benchmark, which warms up first and leaves sampling out."""
    [prompt], steps = workload.lengths, workload.new - 1  # The prompt gives the first token.
    options = {
        "-m": gguf, "-t": threads, "-npp": prompt, "-npl": workload.n, "-ntg": steps,
        "-c": prompt + workload.n * workload.new + 256, "-fa": "on" if flash else "off",
    }  # fmt: skip
    command = [os.environ["IK_BATCHED_BENCH"], "-rtr", "-pps"]
    command += [str(part) for pair in options.items() for part in pair]
    with TemporaryDirectory() as folder:  # It writes a log where it runs.
        text = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, cwd=folder)
    row = [line for line in text.splitlines() if line.startswith("|")][-1]
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024
    return {"seconds": float(row.split("|")[9]), "peak_mib": peak}


def peak_mib() -> int:
    """Not `ru_maxrss`, which starts from the peak of the parent process."""
    words = Path("/proc/self/status").read_text().split()
    return int(words[words.index("VmHWM:") + 1]) // 1024


def main(engine: str, model: str, job: str, vocab: str, threads: str) -> None:
    workload, rng = Workload.parse(job), random.Random(0)
    name, _, precision = engine.partition(":")
    if name.startswith("ik_llama.cpp"):
        for _ in sys.stdin:
            run = ik_llama_cpp(model, threads, workload, name.endswith("-flash"))
            print(json.dumps(run), flush=True)
        return
    options = kvfork_options(precision) if name.startswith("kvfork") else {}
    generate = ENGINES[name](model, int(threads), workload, **options)
    for _ in sys.stdin:
        generate([random_prompt(rng, 32, int(vocab))], 4, 4)
        prompts = [random_prompt(rng, length, int(vocab)) for length in workload.lengths]
        start = time.perf_counter()
        drawn = generate(prompts, workload.n, workload.new)
        seconds = time.perf_counter() - start
        if drawn != len(prompts) * workload.n * workload.new:
            raise RuntimeError(f"{engine} drew {drawn} tokens")
        experts = getattr(generate, "experts", [])
        print(
            json.dumps({"seconds": seconds, "peak_mib": peak_mib(), "experts": experts}), flush=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
