"""What `beside.py` times. Only the public interface is used, so that any commit can run it.

Usage: cases.py CASE
For each seed on its input it makes a run, and prints its seconds and a digest of its results.
"""

import hashlib
import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from http.client import HTTPConnection
from statistics import median

from workloads import MODELS, STANDARD, TEMPERATURE, TOP_K, TOP_P, Workload, random_prompt

import kvfork

MODEL = MODELS["135M"]
PARAMS = kvfork.SamplingParams(ignore_eos=True, temperature=TEMPERATURE, top_k=TOP_K, top_p=TOP_P)
cleanup = ExitStack()


def timed(action):
    """From a function of a seeded generator that returns results, to a run."""

    def run(seed):
        start = time.perf_counter()
        results = action(random.Random(seed))
        seconds = time.perf_counter() - start
        text = json.dumps(results)
        return seconds, None if results is None else hashlib.sha256(text.encode()).hexdigest()

    return run


def drawn(outputs):
    """The first release's fields of outputs or deltas, since a later commit may add others."""
    names = "index text token_ids token_logprobs top_logprobs finish_reason stop_reason score"
    return [[getattr(one, name, None) for name in names.split()] for one in outputs]


def opened(model=MODEL, **options):
    llm = kvfork.LLM(model, **options)
    llm.generate([[100] * 32], replace(PARAMS, n=4, max_tokens=4))
    return llm


def sampling(text, model=MODEL, exact=True, **options):
    llm, workload = opened(model, **options), Workload.parse(text)

    def run(rng):
        prompts = [random_prompt(rng, length) for length in workload.lengths]
        params = replace(PARAMS, n=workload.n, max_tokens=workload.new, seed=0)
        results = llm.generate(prompts, params, progress=False)
        outputs = [one for result in results for one in result.outputs]
        return drawn(outputs) if exact else None

    return timed(run)


def tree():
    llm, params = opened(), replace(PARAMS, max_tokens=32, seed=0, repetition_penalty=1.1)

    def run(rng):
        level = [llm.branch(random_prompt(rng, 1024))]
        for _ in range(4):
            level = [child for node in level for child in node.fork(3)]
            llm.extend(level, params)
        return [[leaf.token_ids, leaf.token_logprobs] for leaf in level], llm.score(level, [" a b"])

    return timed(run)


def beams():
    llm, params = opened(), kvfork.BeamSearchParams(beam_width=16, max_tokens=64, ignore_eos=True)
    return timed(lambda rng: drawn(llm.beam_search([random_prompt(rng, 1024)], params)[0].outputs))


def stream():
    llm, params = opened(), replace(PARAMS, max_tokens=128, seed=0, stop=["never", "said"])
    return timed(lambda rng: drawn(llm.stream(random_prompt(rng, 128), params)))


def drop_in():
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    options = {"num_return_sequences": 8, "max_new_tokens": 128, "min_new_tokens": 128}
    options |= {"do_sample": True, "top_k": TOP_K, "top_p": TOP_P, "pad_token_id": 0}

    def run(rng):
        torch.manual_seed(0)
        ids = torch.tensor([random_prompt(rng, 128)])
        return model.generate(ids, custom_generate=kvfork.hf_generate, **options).tolist()

    return timed(run)


def planner(**options):
    def run(_):
        shape = {"prompt_length": 500, "output_length": 200, "n": 4, "requests": 3000}
        kvfork.plan(kv_bytes_per_token=1, policy="cow", **shape, **options)

    return timed(run)


def short_beside_flood(num_blocks, clients, prompt, n):
    """The median time of five short requests, a second apart, while large ones fill the server."""
    from server import ask, metrics, serve

    port = cleanup.enter_context(serve(MODEL, [f"--num-blocks={num_blocks}"]))

    def short(rng):
        start = time.perf_counter()
        request = {"prompt": random_prompt(rng, 16), "n": 1, "max_tokens": 8, "ignore_eos": True}
        ask(port, request, stream=False, patience=None)
        return time.perf_counter() - start

    def run(seed):
        rng = random.Random(seed)
        with ExitStack() as flood, ThreadPoolExecutor(5) as pool:
            for _ in range(clients):
                body = {"prompt": random_prompt(rng, prompt), "n": n, "max_tokens": 32}
                client = flood.enter_context(closing(HTTPConnection("127.0.0.1", port)))
                headers = {"Content-Type": "application/json"}
                client.request("POST", "/v1/completions", json.dumps(body), headers)
            waits = []
            for _ in range(5):
                time.sleep(1)
                waits.append(pool.submit(short, random.Random(rng.random())))
            seconds = median(wait.result() for wait in waits)
        while metrics(port)["blocks_used"]:
            time.sleep(0.1)
        return seconds, None

    return run


CASES = {
    **{text: partial(sampling, text) for text in STANDARD},
    "tree": tree,
    "beams": beams,
    "stream": stream,
    "drop-in": drop_in,
    "fallback": partial(sampling, "768/32/64", "distilbert/distilgpt2", exact=False),
    "torch": partial(sampling, "128/8/32", backend="torch", exact=False),
    "planner": partial(planner, request_rate=5),
    "planner-backlog": partial(planner, num_blocks=1000),
    "short-beside-wide": partial(short_beside_flood, 16_384, 4, 32, 256),
    "short-beside-tight": partial(short_beside_flood, 128, 6, 400, 16),
}

if __name__ == "__main__":
    with cleanup:
        run = CASES[sys.argv[1]]()
        print("ready", flush=True)
        for line in sys.stdin:
            seconds, digest = run(int(line))
            print(json.dumps({"seconds": seconds, "digest": digest}), flush=True)
