"""Checks and times the GPU path on random weights. It needs no network, build or install.

    python benchmarks/gpu.py [PART ...]    on a GPU of 80 GB
    python benchmarks/gpu.py --tiny        on the CPU, under Triton's interpreter; shows no timings

The exit status is 1 if a check fails. A speed that misses its target is only reported.
"""

import argparse
import gc
import itertools
import os
import random
import sys
import time
import traceback
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "src"), str(ROOT / "tests")]
if "--tiny" in sys.argv:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when a kernel is defined.

import torch  # noqa: E402
import transformers  # noqa: E402
import triton  # noqa: E402
from attention_cases import batch_of, check_random_tree, dense, shape_of  # noqa: E402
from limit import Costs, Group  # noqa: E402
from torch.nn.functional import scaled_dot_product_attention  # noqa: E402
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig  # noqa: E402
from workloads import TEMPERATURE, TOP_K, TOP_P  # noqa: E402

from kvfork import LLM, SamplingParams  # noqa: E402
from kvfork.backends.base import AttentionParams  # noqa: E402
from kvfork.backends.torch.backend import TorchBackend  # noqa: E402
from kvfork.backends.triton.backend import TritonBackend  # noqa: E402
from kvfork.backends.triton.graphs import Graphs  # noqa: E402

BLOCK = 16
BACKENDS = ("torch", "triton", "triton-graphs")
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 3e-2, torch.float16: 3e-3}
# Hidden size, intermediate size, layers, heads, key heads, vocabulary, and whether it is tied.
SHAPES = {
    "1B": (2048, 8192, 16, 32, 8, 128_256, True),
    "8B": (4096, 14336, 32, 32, 8, 128_256, False),
    "tiny": (32, 48, 1, 2, 1, 100, False),
}
SLIDING, FULL_LAYER, LINEAR = "sliding_attention", "full_attention", "linear_attention"
# Each kind of layer that a family has, at the widths that are its defaults in transformers.
FAMILIES = {
    "gemma2": {"sliding_window": 512},
    "gemma3_text": {"layer_types": [SLIDING, FULL_LAYER], "sliding_window": 512},
    "gemma4_text": {
        "num_hidden_layers": 4, "layer_types": [SLIDING, FULL_LAYER] * 2, "num_kv_shared_layers": 2,
        "attention_k_eq_v": True, "num_global_key_value_heads": 2, "enable_moe_block": True,
        "num_experts": 32, "top_k_experts": 4, "moe_intermediate_size": 704,
    },
    "gpt_oss": {"num_local_experts": 32},
    "lfm2": {"full_attn_idxs": [1]},
    "phi3": {},
    "qwen3_5_text": {"layer_types": [LINEAR, FULL_LAYER]},
    "qwen3_5_moe_text": {"layer_types": [LINEAR, FULL_LAYER]},
    "qwen3_moe": {},
    "smollm3": {"no_rope_layer_interval": 2},
}  # fmt: skip
TINY_FAMILY = {
    "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1,
    "vocab_size": 100,
}  # fmt: skip


@dataclass(frozen=True)
class Sizes:
    models: tuple[str, ...]  # Accuracy is checked on the first, and the targets are the last's.
    families: tuple[str, ...]
    trees: int
    kernel: tuple[tuple[int, int], ...]  # Prompt and samples. The targets are the last's.
    checked: tuple[int, int, int]  # Prompt, samples and new tokens.
    timed: tuple[int, int, int]
    repeats: int
    bandwidth_bytes: int


FULL = Sizes(
    ("1B", "8B"),
    tuple(FAMILIES),
    12,
    ((512, 16), (4096, 64), (4096, 256)),
    (1203, 11, 24),
    (4096, 64, 128),
    8,
    1 << 31,
)
TINY = Sizes(("tiny",), ("tiny lfm2",), 1, ((32, 2),), (3, 2, 2), (3, 2, 3), 1, 1 << 16)


def config_of(name: str) -> transformers.PreTrainedConfig:
    if (family := name.removeprefix("tiny ")) in FAMILIES:
        sizes = {"num_hidden_layers": 2, **({} if family == name else TINY_FAMILY)}
        return AutoConfig.for_model(family, **sizes | FAMILIES[family])
    hidden, intermediate, layers, heads, kv_heads, vocab, tied = SHAPES[name]
    return LlamaConfig(
        hidden_size=hidden, intermediate_size=intermediate, num_hidden_layers=layers,
        num_attention_heads=heads, num_key_value_heads=kv_heads, vocab_size=vocab,
        tie_word_embeddings=tied, max_position_embeddings=8192,
    )  # fmt: skip


class Bench:
    def __init__(self, sizes: Sizes, device: torch.device) -> None:
        self.sizes, self.device = sizes, device
        self.on_gpu, self.failures = device.type == "cuda", 0

    def trees(self) -> None:
        """Random fork trees against dense attention."""
        kinds = list(itertools.product((64, 128, 256, 512), TOLERANCES))[: self.sizes.trees]
        # Each tree starts with a whole pool of NaNs, which the interpreter would take minutes on.
        for backend in (TorchBackend, TritonBackend) if self.on_gpu else (TorchBackend,):
            for seed, (size, dtype) in enumerate(kinds):
                make = partial(backend, device=self.device)
                check_random_tree(make, seed, dtype, TOLERANCES[dtype], head_sizes=(size,))
                self.check(f"{backend.__name__}, heads of {size}, {dtype}", True)

    def kernel(self) -> None:
        """One layer of decoding attention, against PyTorch's fused one over unshared caches."""
        for prompt, samples in self.sizes.kernel:
            for shared, target in (True, 15), (False, 1 / 1.2):
                label = f"{prompt} {'shared' if shared else 'unshared'} tokens, {samples} samples"
                ours, fused = self._time_attention(label, prompt, samples, shared)
                figures = f"{ours * 1e6:.0f} us, fused {fused * 1e6:.0f} us: {fused / ours:.2f}x"
                has_target = (prompt, samples) == self.sizes.kernel[-1]
                self.report(label, figures, fused / ours >= target if has_target else None)

    def accuracy(self) -> None:
        """Logprobs against transformers on the same device, and synchronisations."""
        self._compare(self.sizes.models[0])

    def families(self) -> None:
        """The same, on a few layers of each other family."""
        for name in self.sizes.families:
            self.attempt(name, partial(self._compare, name))

    def engine(self) -> None:
        """End to end, against `share=False` and `transformers.generate`."""
        length, samples, new = self.sizes.timed
        bandwidth = self._bandwidth()
        self.report("memory", f"{bandwidth / 1e9:.0f} GB/s")
        for name in self.sizes.models:
            prompt, has_target = self._prompt(name, length), name == self.sizes.models[-1]
            average = Group(samples, length, length + new // 2)
            rates = {"flops": float("inf"), "bytes": bandwidth}
            reading = Costs.of(config_of(name)).step(rates, [average])
            model = self._model(name, torch.bfloat16)
            theirs, waves = self._time_generate(model, prompt)
            label = f"{name}, {length}/{samples}/{new}"
            self.report(f"{label}, transformers.generate", f"{theirs:.2f} s in {waves} wave(s)")
            runs = [(backend, True) for backend in BACKENDS] + [(BACKENDS[-1], False)]
            for backend, share in runs if self.on_gpu else runs[:1]:
                with self._llm(model, backend, self.sizes.timed, share=share) as llm:
                    start, whole = (
                        self._best(partial(llm.generate, [prompt], _params(samples, tokens)))
                        for tokens in (2, new)
                    )
                step, judged = (
                    (whole - start) / (new - 2),
                    has_target and (backend, share) == runs[2],
                )
                ours = f"{label}, {backend}{'' if share else ', share=False'}"
                figures = f"{whole:.2f} s, {theirs / whole:.1f}x transformers"
                self.report(ours, figures, theirs / whole >= 10 if judged else None)
                figures = f"{step * 1e3:.2f} ms, {step / reading:.2f}x reading everything once"
                self.report(f"{ours}, a step", figures, step / reading <= 1.5 if judged else None)

    def attempt(self, name: str, action) -> None:
        try:
            action()
        except Exception:  # Time on a GPU is scarce, so the rest still runs.
            traceback.print_exc()
            self.check(f"{name} ran to its end", False)
        self.tidy()

    def check(self, label: str, passed: bool) -> None:
        self.failures += not passed
        print(f"  {'ok' if passed else 'FAILED'}: {label}", flush=True)

    def report(self, label: str, figures: str, met: bool | None = None) -> None:
        verdict = {None: "", True: " (target met)", False: " (TARGET MISSED)"}[met]
        print(f"  {label}: {figures + verdict if self.on_gpu else 'ran'}", flush=True)

    def tidy(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def _compare(self, name: str) -> None:
        length, samples, new = self.sizes.checked
        prompt, exact = self._prompt(name, length), self._model(name, torch.float32)
        routes = any("experts" in key for key in exact.state_dict())
        for dtype in torch.float32, torch.bfloat16:
            theirs, wide = self._model(name, dtype), dtype == torch.float32
            share = 0.9 if routes and not wide else 1.0  # Rounding sends some to another expert.
            for backend in BACKENDS if self.on_gpu or wide else BACKENDS[:1]:
                with self._llm(theirs, backend, self.sizes.checked) as llm:
                    [result] = llm.generate([prompt], _params(samples, new))
                    drawn = [output.token_ids for output in result.outputs]
                    expected = self._logprobs(exact, prompt, drawn)
                    found = torch.tensor([output.token_logprobs for output in result.outputs])
                    error = (found - expected).abs().quantile(share).item()
                    # In 16 bits, the measure is how far transformers itself is from float32.
                    own = (self._logprobs(theirs, prompt, drawn) - expected).abs().quantile(share)
                    limit, label = 1e-3 + 2 * own.item(), f"{name}, {backend}, {dtype}"
                    passed = error <= limit and llm.implementation == "tuned"
                    self.check(f"{label}: off by {error:.1e}, limit {limit:.1e}", passed)
                    if self.on_gpu and not (routes and wide and backend == "torch"):
                        waits = _synchronisations(llm, prompt[:100], _params(samples, new))
                        self.check(f"{label}: {waits} waits within {new} steps", waits == 0)

    def _best(self, action, repeats: int = 1) -> float:
        """Seconds a call, the best of two rounds that follow one for warming up."""
        times = []
        for _ in range(3 if self.on_gpu else 1):
            self._wait()
            start = time.perf_counter()
            for _ in range(repeats):
                action()
            self._wait()
            times.append((time.perf_counter() - start) / repeats)
        return min(times)

    def _wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def _bandwidth(self) -> float:
        data = torch.ones(self.sizes.bandwidth_bytes // 4, device=self.device)
        copy = self._best(partial(torch.empty_like(data).copy_, data), self.sizes.repeats)
        return data.nbytes / min(copy / 2, self._best(data.sum, self.sizes.repeats))

    def _time_attention(self, label: str, prompt: int, samples: int, shared: bool):
        config, repeats = config_of(self.sizes.models[-1]), self.sizes.repeats
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        size, blocks, length = config.head_dim, prompt // BLOCK, prompt + BLOCK
        firsts = [0 if shared else i * blocks for i in range(samples)]
        own = firsts[-1] + blocks
        tables = [[*range(first, first + blocks), own + i] for i, first in enumerate(firsts)]
        # Calls take turns among layers, or a shared prefix would stay in the GPU's own cache.
        layers = repeats if shared else 1
        shape = shape_of(layers, kv_heads, size, own + samples, BLOCK, torch.bfloat16)
        backend, params = TritonBackend(shape, self.device), AttentionParams(size**-0.5)
        backend.cache.normal_()
        q, k, v = (
            backend.cache.new_empty(samples, count, size).normal_()
            for count in (heads, kv_heads, kv_heads)
        )
        q *= 3  # Sharp weights, so that the result is not an average close to zero.
        backend.prepare(batch_of([(table, length - 1, length) for table in tables], BLOCK))
        found = backend.attend(0, q, k, v, params).float().cpu()

        held = torch.tensor(tables, device=self.device)
        keys, values = (
            part[held].flatten(1, 2).transpose(1, 2).contiguous() for part in backend.keys_values(0)
        )
        for i in 0, samples - 1:
            alone = (part[i].transpose(0, 1).cpu() for part in (keys, values))
            error = (found[i] - dense(q[i : i + 1].cpu(), *alone, params)).abs().max().item()
            self.check(f"{label}, sample {i}: off by {error:.1e}", error < TOLERANCES[q.dtype])

        def attend() -> None:
            for turn in range(repeats):
                backend.attend(turn % layers, q, k, v, params)

        # As a graph, since launching the kernels from Python takes longer than running them.
        ours = self._best(Graphs(self.device).capture(attend), repeats) / repeats
        rivals = [  # The faster counts: a group's heads as heads, or as a sequence of queries.
            partial(scaled_dot_product_attention, q[:, :, None], keys, values, enable_gqa=True),
            partial(scaled_dot_product_attention, q.unflatten(1, (kv_heads, -1)), keys, values),
        ]
        return ours, min(self._best(rival, repeats) for rival in rivals)

    def _time_generate(self, model, prompt: list[int]) -> tuple[float, int]:
        _, samples, new = self.sizes.timed
        tokens = torch.tensor([prompt]).to(self.device)

        def generate(count: int, new: int) -> None:
            model.generate(
                tokens, attention_mask=torch.ones_like(tokens), num_return_sequences=count,
                do_sample=True, temperature=TEMPERATURE, top_k=TOP_K, top_p=TOP_P,
                min_new_tokens=new, max_new_tokens=new, pad_token_id=0,
            )  # fmt: skip

        for waves in 1, 2, 4, 8:
            try:
                generate(samples // waves, new)  # Kernels may be chosen anew for each length.
                self._wait()
                start = time.perf_counter()
                for _ in range(waves):
                    generate(samples // waves, new)
                self._wait()
                return time.perf_counter() - start, waves
            except torch.OutOfMemoryError:
                pass
            self.tidy()
        raise MemoryError("transformers.generate does not fit, even in 8 waves")

    def _model(self, name: str, dtype: torch.dtype):
        """The same random weights in every dtype."""
        torch.manual_seed(0)
        plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
        with self.device:
            options = {} if name in SHAPES else plain  # Fused attention has no caps or sinks.
            model = AutoModelForCausalLM.from_config(
                config_of(name), dtype=torch.bfloat16, **options
            )
        return (model.float() if dtype == torch.float32 else model).eval()

    def _llm(self, model, backend: str, job: tuple[int, int, int], **options) -> LLM:
        length, samples, new = job
        self.tidy()
        if not options.get("share", True):  # Otherwise the default pool, which is then checked too.
            options["num_blocks"] = (samples + 1) * ((length + new) // BLOCK + 1)
        elif not self.on_gpu:
            options["num_blocks"] = 64
        return LLM(model, device=str(self.device), backend=backend, prefix_cache=False, **options)

    def _prompt(self, name: str, length: int) -> list[int]:
        return random.Random(0).choices(range(3, config_of(name).vocab_size), k=length)

    @torch.inference_mode()
    def _logprobs(self, model, prompt: list[int], drawn: list[list[int]]) -> torch.Tensor:
        new = len(drawn[0])
        tokens = torch.tensor([prompt + own for own in drawn], device=self.device)
        logits = model(tokens[:, :-1], logits_to_keep=new, use_cache=False).logits.float()
        return logits.log_softmax(2).gather(2, tokens[:, -new:, None])[..., 0].cpu()


def _params(samples: int, new: int) -> SamplingParams:
    return SamplingParams(
        n=samples, max_tokens=new, temperature=TEMPERATURE, top_k=TOP_K, top_p=TOP_P, seed=0,
        ignore_eos=True,
    )  # fmt: skip


def _synchronisations(llm: LLM, prompt: list[int], params: SamplingParams) -> int:
    """Those that PyTorch makes by itself. Waiting for a step's event is not among them."""
    llm.generate([prompt], params)  # Capturing a graph waits too, once.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            llm.generate([prompt], params)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing CUDA operation" in str(one.message) for one in caught)


def main() -> int:
    parts = {
        part.__name__: part
        for part in (Bench.trees, Bench.kernel, Bench.accuracy, Bench.families, Bench.engine)
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}")
    parser.add_argument("--tiny", action="store_true", help="try the script itself, on the CPU")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no part is called {min(unknown)!r}; choose from {', '.join(parts)}")
    if not arguments.tiny and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA GPU; --tiny runs on the CPU")

    transformers.logging.disable_progress_bar()
    sizes, device = (TINY, "cpu") if arguments.tiny else (FULL, "cuda:0")
    where = "CPU, interpreted, so no timings" if arguments.tiny else torch.cuda.get_device_name(0)
    print(
        where, *(f"{m.__name__} {m.__version__}" for m in (torch, triton, transformers)), sep="; "
    )
    bench = Bench(sizes, torch.device(device))
    for name in arguments.parts or parts:
        print(f"{name}: {parts[name].__doc__}", flush=True)
        bench.attempt(name, partial(parts[name], bench))
    print(f"{bench.failures} checks failed" if bench.failures else "All checks passed")
    return int(bench.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
