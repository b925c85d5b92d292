"""The engine's own costs at extreme sizes, on a model so small that little else shows."""

import contextlib
import io
import random
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

from workloads import best_time

from kvfork import LLM, BeamSearchParams, SamplingParams

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from tiny import save_tiny

VOCAB = 32_000


class Terminal(io.StringIO):
    def isatty(self) -> bool:
        return True


def tokens(count: int) -> list[int]:
    return random.choices(range(3, VOCAB), k=count)


def fixed(max_tokens: int, **more) -> SamplingParams:
    return SamplingParams(max_tokens=max_tokens, ignore_eos=True, **more)


def chain(llm: LLM, depth: int) -> list:
    branches = [llm.branch(tokens(16))]
    for _ in range(depth):
        branches += branches[-1].fork()
        branches[-1].append(tokens(8))
    return branches


def mebibytes(llm: LLM, action) -> float:
    tracemalloc.start()
    kept = action(), llm.stats()
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    del kept
    return size / 2**20


def ratio(action, plain, extreme) -> str:
    """Of sums, since a best time would leave the garbage collector out of the shorter runs."""
    action(plain)
    turns = [[best_time(partial(action, one), 1) for one in (plain, extreme)] for _ in range(8)]
    return f"{sum(b for _, b in turns) / sum(a for a, _ in turns):.2f} times the time"


def rows(llm: LLM):
    def unrun(depth):
        branches, start = chain(llm, depth), time.perf_counter()
        llm.extend(branches, fixed(1))
        return time.perf_counter() - start

    few, many = (min(unrun(depth) for _ in range(3)) for depth in (100, 400))
    yield (
        "one `extend` of a chain of 400 forks",
        f"{many:.2f} s, {many / few:.1f} times that of 100",
    )
    yield "a chain of 2,000 forks", f"{mebibytes(llm, partial(chain, llm, 2000)):.1f} MiB"

    root = llm.branch(tokens(32_000))
    llm.extend(root, fixed(1))
    yield "`fork(4096)` of 32,000 tokens", f"{mebibytes(llm, partial(root.fork, 4096)):.1f} MiB"

    def hundred_tokens(penalty):
        llm.extend(root.fork(), fixed(100, repetition_penalty=penalty))

    yield "`repetition_penalty` after 32,000 tokens, against none", ratio(hundred_tokens, 1, 1.2)

    def search(width):
        llm.beam_search([tokens(16)], BeamSearchParams(beam_width=width, max_tokens=16))

    yield "beam width 1,000, against 100", ratio(search, 100, 1000)

    def stream(stop):
        x = llm.tokenizer.convert_tokens_to_ids("x")
        list(llm.stream([5], fixed(2000, logit_bias={x: 100}, stop=stop)))

    stops = ["x" * 1023 + chr(200 + i) for i in range(64)]
    yield "64 stop strings of 1,024 characters, streamed, against none", ratio(stream, [], stops)

    def many(progress):
        with contextlib.redirect_stderr(Terminal()):
            llm.generate([tokens(4) for _ in range(4000)], fixed(4), progress=progress)

    yield "a progress bar over 4,000 prompts, against none", ratio(many, False, True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny(folder, vocab_size=VOCAB, max_position_embeddings=40_000)
        print("| case | cost |\n| --- | --- |")
        for case, cost in rows(LLM(model, speculate=False)):
            print(f"| {case} | {cost} |", flush=True)
