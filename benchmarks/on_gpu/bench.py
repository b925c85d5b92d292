"""What the parts share: models of random weights, a clock, and the printing of results."""

import argparse
import gc
import random
import time
import traceback
from dataclasses import dataclass, replace

import torch
from shapes import FULL, SHAPES, SLIDING, Shape
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from workloads import TEMPERATURE, TOP_K, TOP_P

from kvfork import LLM, SamplingParams

BLOCK = 16
LINEAR = "linear_attention"
PUBLISHED = {
    "llama-3.2-1b": Shape("llama", 16, 16, 128_256, 2048, (32, 8), {
        "intermediate_size": 8192, "tie_word_embeddings": True}),
    "llama-3.1-8b": Shape("llama", 32, 32, 128_256, 4096, (32, 8), {"intermediate_size": 14_336}),
    "qwen3-0.6b": SHAPES["qwen3-0.6b"],
    "qwen3.5-0.8b": SHAPES["qwen3.5-0.8b"],
    # 12 of its 48 layers, so that two engines fit.
    "qwen3-30b-a3b": replace(SHAPES["qwen3-30b-a3b"], layers=12, kept=12),
    "llama": Shape("llama", 2, 2, 128_256, 4096, (32, 8), {"intermediate_size": 14_336}),
    "tiny": Shape("llama", 1, 1, 128, 32, (2, 1), {"intermediate_size": 48}),
}  # fmt: skip
# Each kind of layer that a family has, at the widths that are its defaults in transformers.
FAMILIES = {
    "gemma2": {"sliding_window": 512},
    "gemma3_text": {"layer_types": [SLIDING, FULL], "sliding_window": 512},
    "gemma4_text": {
        "num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2,
        "attention_k_eq_v": True, "num_global_key_value_heads": 2, "enable_moe_block": True,
        "num_experts": 32, "top_k_experts": 4, "moe_intermediate_size": 704,
    },
    "gpt_oss": {"num_local_experts": 32},
    "lfm2": {"full_attn_idxs": [1]},
    "mistral": {"sliding_window": 300},
    "phi3": {},
    "qwen3_5_text": {"layer_types": [LINEAR, FULL]},
    "qwen3_5_moe_text": {"layer_types": [LINEAR, FULL]},
    "qwen3_moe": {},
    "smollm3": {"no_rope_layer_interval": 2},
}  # fmt: skip
TINY_FAMILY = {
    "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1,
    "vocab_size": 100,
}  # fmt: skip


def config_of(name: str) -> PreTrainedConfig:
    if name in PUBLISHED:
        config = PUBLISHED[name].config()
        config.max_position_embeddings = 32_768
        return config
    family = name.removeprefix("tiny ")
    sizes = {"num_hidden_layers": 2, **({} if family == name else TINY_FAMILY)}
    return AutoConfig.for_model(family, **sizes | FAMILIES[family])


def prompt_of(name: str, length: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(3, config_of(name).vocab_size), k=length)


def params_of(samples: int, new: int, **more) -> SamplingParams:
    usual = {"temperature": TEMPERATURE, "top_k": TOP_K, "top_p": TOP_P, "seed": 0}
    return SamplingParams(n=samples, max_tokens=new, ignore_eos=True, **usual | more)


@dataclass(frozen=True)
class Bench:
    arguments: argparse.Namespace
    failures: object  # A count that all processes share.

    @property
    def tiny(self) -> bool:
        return self.arguments.tiny

    @property
    def device(self) -> torch.device:
        return torch.device("cpu" if self.tiny else "cuda:0")

    def attempt(self, name: str, action) -> None:
        try:
            action()
        except Exception:  # Time on a GPU is scarce, so the rest still runs.
            traceback.print_exc()
            self.check(f"{name} ran to its end", False)
        self.tidy()

    def check(self, label: str, passed: bool) -> None:
        self.failures.value += not passed
        print(f"  {'ok' if passed else 'FAILED'}: {label}", flush=True)

    def report(self, label: str, figures: str, met: bool | None = None) -> None:
        verdict = {None: "", True: " (target met)", False: " (TARGET MISSED)"}[met]
        print(f"  {label}: {'ran' if self.tiny else figures + verdict}", flush=True)

    def tidy(self) -> None:
        if not self.tiny:
            gc.collect()
            torch.cuda.empty_cache()

    def best(self, action, repeats: int = 1) -> float:
        """Seconds a call, the best of three rounds, of which the first warms up."""
        times = []
        for _ in range(1 if self.tiny else 3):
            self._wait()
            start = time.perf_counter()
            for _ in range(repeats):
                action()
            self._wait()
            times.append((time.perf_counter() - start) / repeats)
        return min(times)

    def model(self, name: str, dtype: torch.dtype = torch.bfloat16):
        """The same random weights in every dtype."""
        torch.manual_seed(0)
        plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
        options = {} if name in PUBLISHED else plain  # Fused attention has no caps or sinks.
        with self.device:
            model = AutoModelForCausalLM.from_config(
                config_of(name), dtype=torch.bfloat16, **options
            )
        return (model if dtype == torch.bfloat16 else model.to(dtype)).eval()

    def llm(self, model, backend: str = "triton-graphs", **options) -> LLM:
        self.tidy()
        if self.tiny and "kv_memory" not in options:
            options = {"num_blocks": 64} | options
        return LLM(model, device=str(self.device), backend=backend, speculate=False, **options)

    def _wait(self) -> None:
        if not self.tiny:
            torch.cuda.synchronize()
