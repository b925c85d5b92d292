"""A bounded load test of `kvfork serve` on loopback, against `LLM.generate`.

Clients with mixed n share a pool that is a quarter of their demand. In the first round a fifth of
them hang up; the others must get the answers that they get alone, and no block may stay in use.
A crowd of agents then does likewise on the Responses and Messages APIs, where some also stall or
send too much.
Then the same requests are timed through HTTP and through the library, in turns.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection

from agent_crowd import soak
from prometheus_client.parser import text_string_to_metric_families
from workloads import MODELS, TEMPERATURE, TOP_K, TOP_P, random_prompt

from kvfork import LLM, SamplingParams, cow_memory_simulator

TIMEOUT = 600


def make_requests(clients: int, new: int, round_: int) -> list[dict]:
    """Each round has the same sizes and other tokens, so that the prefix cache helps none."""
    sizes, tokens = random.Random(0), random.Random(round_)
    return [
        {
            "prompt": random_prompt(tokens, sizes.randint(16, 96)),
            "n": sizes.choice([1, 1, 2, 4, 8, 16]),
            "max_tokens": sizes.randint(new // 2, new),
            "seed": client,
            "temperature": TEMPERATURE,
            "top_k": TOP_K,
            "top_p": TOP_P,
            "ignore_eos": True,
        }
        for client in range(clients)
    ]


def demand(request: dict) -> int:
    n, prompt = request["n"], len(request["prompt"])
    return cow_memory_simulator(prompt, n, [request["max_tokens"]] * n, 16)["total_physical_blocks"]


def generate(llm: LLM, requests: list[dict]) -> list[list[tuple]]:
    params = [SamplingParams(**{k: v for k, v in r.items() if k != "prompt"}) for r in requests]
    results = llm.generate([request["prompt"] for request in requests], params, progress=False)
    return [[(o.text, o.token_logprobs) for o in result.outputs] for result in results]


@contextmanager
def serve(model: str, flags: list[str]) -> Iterator[int]:
    command = [sys.executable, "-m", "kvfork", "serve", model, "--port=0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                if match := re.search(r":(\d+)/v1$", line):
                    yield int(match[1])
                    return
                print(line, end="", file=sys.stderr)
            sys.exit("the server did not start")
        finally:
            server.terminate()


def ask(port: int, request: dict, stream: bool, patience: float | None) -> list[tuple] | None:
    """Each choice's text and logprobs; or None, from a client that hangs up after `patience`."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)) as connection:
        body = json.dumps(request | {"stream": stream, "logprobs": 0})
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        if patience is not None:
            time.sleep(patience)
            return None
        text = connection.getresponse().read().decode()
    texts, logprobs = [""] * request["n"], [[] for _ in range(request["n"])]
    for chunk in re.findall(r"^data: (\{.*)$", text, re.MULTILINE) if stream else [text]:
        for choice in json.loads(chunk)["choices"]:
            texts[choice["index"]] += choice["text"]
            logprobs[choice["index"]] += choice["logprobs"]["token_logprobs"]
    return list(zip(texts, logprobs, strict=True))


def crowd(port: int, requests: list[dict], *, hang_up: bool) -> list[list[tuple] | None]:
    """All clients at once, every other one streamed."""
    rng = random.Random(0)
    with ThreadPoolExecutor(len(requests)) as pool:
        answers = [
            pool.submit(
                ask, port, r, i % 2 == 0, rng.uniform(0, 4) if hang_up and i % 5 == 0 else None
            )
            for i, r in enumerate(requests)
        ]
    return [answer.result() for answer in answers]


def metrics(port: int) -> dict[str, float]:
    with closing(HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)) as connection:
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    return {s.name.removeprefix("kvfork_"): s.value for f in families for s in f.samples}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODELS["135M"])
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--new", type=int, default=24, help="the most tokens in a sample")
    parser.add_argument("--rounds", type=int, default=2, help="timed ones; the best counts")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()

    requests = make_requests(args.clients, args.new, 0)
    wanted = sum(map(demand, requests))
    blocks, tokens = wanted // 4, sum(r["n"] * r["max_tokens"] for r in requests)
    flags = [f"--num-blocks={blocks}", "--no-speculate", "--body-timeout=2"]
    flags += [f"--threads={args.threads}"] if args.threads else []
    with (
        serve(args.model, flags) as port,
        LLM(args.model, num_blocks=blocks, threads=args.threads, speculate=False) as llm,
    ):
        print(
            f"{args.clients} clients, {tokens:,} tokens, {blocks} of {wanted} blocks, {llm.backend}"
        )
        answers = crowd(port, requests, hang_up=True)
        stayed = [pair for pair in zip(requests, answers, strict=True) if pair[1]]
        exact = sum(generate(llm, [request]) == [answer] for request, answer in stayed)
        after = metrics(port)
        print(f"hung up        {len(requests) - len(stayed)}")
        print(f"as when alone  {exact} of {len(stayed)}")
        print(f"preemptions    {after['preemptions_total']:.0f}")
        print(f"blocks in use  {after['blocks_used']:.0f}", flush=True)

        sound = soak(port, llm, args.clients, args.new)
        left = metrics(port)["blocks_used"]
        print(f"blocks in use  {left:.0f}", flush=True)

        http, library, agree = [], [], sound and not left
        for round_ in range(1, args.rounds + 1):
            requests = make_requests(args.clients, args.new, round_)
            start = time.perf_counter()
            answers = crowd(port, requests, hang_up=False)
            middle = time.perf_counter()
            agree &= generate(llm, requests) == answers
            library.append(tokens / (time.perf_counter() - middle))
            http.append(tokens / (middle - start))
    if args.rounds:
        print(f"LLM.generate   {max(library):,.0f} tokens a second")
        print(f"through HTTP   {max(http):,.0f} tokens a second ({max(http) / max(library):.0%})")
        print(f"same answers   {agree}")
    return int(not agree or exact < len(stayed) or after["blocks_used"] > 0)


if __name__ == "__main__":
    sys.exit(main())
