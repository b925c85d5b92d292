"""The jobs that are timed, and the least time that a machine could take for each."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass

TEMPERATURE, TOP_K, TOP_P = 0.8, 50, 0.95
STANDARD = ["128/1/128", "128/8/128", "2048/32/64", "4096/64/64", "mixed/8/64"]
MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}


def best_time(action: Callable[[], object], runs: int = 5) -> float:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)


def random_prompt(rng: random.Random, length: int) -> list[int]:
    return [rng.randrange(100, 40_000) for _ in range(length)]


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


@dataclass(frozen=True)
class Costs:
    """Of a Llama-family model with 16-bit weights and cache."""

    layer_weights: int
    head_weights: int
    flops_per_key: int
    bytes_per_key: int

    @classmethod
    def of(cls, config) -> "Costs":
        layers, hidden = config.num_hidden_layers, config.hidden_size
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        layer = hidden * (2 * queries + 2 * keys + 3 * config.intermediate_size)
        return cls(
            layers * layer, hidden * config.vocab_size, 4 * layers * queries, 4 * layers * keys
        )

    def step(self, rates: dict, tokens: int, outputs: int, attended: int, distinct: int) -> float:
        """The longer of a step's arithmetic and its reading."""
        flops = 2 * (tokens * self.layer_weights + outputs * self.head_weights)
        flops += attended * self.flops_per_key
        read = 2 * (self.layer_weights + self.head_weights) + distinct * self.bytes_per_key
        return max(flops / rates["flops"], read / rates["bytes"])

    def limit(self, rates: dict, workload: Workload) -> float:
        prompts, samples = sum(workload.lengths), workload.n * len(workload.lengths)
        triangles = sum(length * (length + 1) // 2 for length in workload.lengths)
        seconds = self.step(rates, prompts, len(workload.lengths), triangles, prompts)
        for drawn in range(1, workload.new):
            own = samples * drawn
            seconds += self.step(rates, samples, samples, workload.n * prompts + own, prompts + own)
        return seconds
