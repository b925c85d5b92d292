"""Hits and balance of the router, in the planner: python benchmarks/routing.py TRACE

TRACE is Mooncake's conversation_trace.jsonl, or any trace with hash ids. It fails if routing keeps
under 90% of the hits of one pool of the same total size, or gives a worker over 1.3 times the mean
of tokens computed, or of requests. It also times the router itself.
"""

import argparse
import functools
import itertools
import sys
import time
from collections import deque
from pathlib import Path

from kvfork.arguments.sizes import parse_bytes
from kvfork.planner.cache_size import CacheSize
from kvfork.planner.metrics import ReplaySettings
from kvfork.planner.replay import replay
from kvfork.planner.traces import TraceSchema, read_trace
from kvfork.scheduler.router import Router

CACHE = CacheSize(131_072)  # Llama 3.1 8B at 16 bits.
LEAST_KEPT, MOST_LOAD = 0.9, 1.3


class RoundRobin(Router):
    def __init__(self, workers, *others):
        super().__init__(workers, *others)
        self.turns = itertools.cycle(range(workers))

    def route(self, keys, length, n=1):
        return super().route((), length, n, worker=next(self.turns))


def microseconds(workers, tokens, piece=16, requests=5000):
    """To route, start and finish a request, with full pools. Half of them are second turns."""
    router, names = Router(workers, piece, 100_000, 256), itertools.count()
    system, prompts = [*itertools.islice(names, 256 // piece)], []
    for _ in range(requests):
        prompts.append([*system, *itertools.islice(names, tokens // piece - len(system))])
        prompts.append([*prompts[max(-500, -len(prompts))][:-4], *itertools.islice(names, 4)])
    running = deque()
    for index, keys in enumerate(prompts):
        if index == requests:
            start = time.process_time()
        running += router.route(keys, tokens)
        router.started(running[-1])
        if len(running) > 4 * workers:
            router.finished(running.popleft())
    return (time.process_time() - start) / requests * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--workers", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--pools", nargs="+", default=["16GiB", "20GiB", "60GiB", "unlimited"])
    parser.add_argument("--block-size", type=int, default=64)
    parser.add_argument("--step-ms", type=float, default=25)
    parser.add_argument("--no-round-robin", action="store_true")
    args = parser.parse_args()
    traffic = read_trace(args.trace, TraceSchema({}, None))
    prompt_tokens = sum(request.prompt_length for request in traffic.requests)
    routers = {"router": Router} | ({} if args.no_round_robin else {"round robin": RoundRobin})

    @functools.cache
    def run(workers, blocks, router=Router):
        settings = ReplaySettings(1, args.block_size, blocks, args.step_ms, 8192, None, workers)
        return replay(traffic, CACHE, settings, "cow+prefix", lambda _: None, router)

    print("| workers | pool of each | one pool's hits | rule | hits | kept | tokens | requests |")
    print("| ---: | ---: | ---: | --- | ---: | ---: | ---: | ---: |")
    held = True
    for workers, pool in itertools.product(args.workers, args.pools):
        size = None if pool == "unlimited" else parse_bytes("pools", pool)
        blocks = size and CACHE.of_blocks(args.block_size).blocks_within(size)
        ideal = run(1, blocks and blocks * workers).prefix_hit_tokens
        for name, router in routers.items():
            found = run(workers, blocks, router)
            hits, load = found.prefix_hit_tokens, found.imbalance
            print(
                f"| {workers} | {pool} | {ideal / prompt_tokens:.1%} | {name} "
                f"| {hits / prompt_tokens:.1%} | {hits / (ideal or 1):.1%} "
                f"| {load.tokens_computed:.2f}x | {load.requests:.2f}x |",
                flush=True,
            )
            if found.preemptions or found.rejected:  # A preempted sequence hits its own blocks.
                print(f"{found.preemptions} preempted, {found.rejected} rejected", file=sys.stderr)
            even = max(load.tokens_computed, load.requests) <= MOST_LOAD
            held &= router is not Router or (hits >= LEAST_KEPT * ideal and even)

    for workers, tokens in itertools.product(args.workers, (2000, 32_000)):
        best = min(microseconds(workers, tokens) for _ in range(3))
        print(f"{workers} workers, {tokens:,} tokens: {best:.0f} us")
    sys.exit(0 if held else "routing falls short of its bounds")


if __name__ == "__main__":
    main()
