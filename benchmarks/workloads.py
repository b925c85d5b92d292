"""The jobs that are timed."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass

TEMPERATURE, TOP_K, TOP_P = 0.8, 50, 0.95
STANDARD = ["128/1/128", "128/8/128", "2048/32/64", "4096/64/64", "mixed/8/64"]
MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}


def best_time(action: Callable[[], object], runs: int = 5) -> float:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)


def random_prompt(rng: random.Random, length: int, vocab: int = 40_000) -> list[int]:
    return [rng.randrange(100, min(vocab, 40_000)) for _ in range(length)]


@dataclass(frozen=True)
class Workload:
    lengths: tuple[int, ...]
    n: int
    new: int

    @classmethod
    def parse(cls, text: str) -> "Workload":
        """PROMPT/SAMPLES/NEW, where a prompt of "mixed" is 16 of 100, 130, ... 550 tokens."""
        prompt, n, new = text.split("/")
        lengths = range(100, 551, 30) if prompt == "mixed" else [int(prompt)]
        return cls(tuple(lengths), int(n), int(new))
