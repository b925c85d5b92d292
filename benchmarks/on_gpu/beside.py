"""kvfork beside vLLM, in turns, with as much cache each and fresh prompts for every run."""

import json
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from workloads import random_prompt

from kvfork import LLM, SamplingParams
from on_gpu import vllm_worker
from on_gpu.bench import PUBLISHED, Bench, config_of


class Workload(NamedTuple):
    prompts: int
    length: int
    n: int
    new: int
    target: float  # Times vLLM's speed, on a model with full attention and no experts.
    ragged: bool = False  # Each sample is a request, as RL frameworks send them, of its own length.

    def requests(self, seed: str, vocab: int) -> list[tuple[list[int], int, int]]:
        rng, lengths = random.Random(seed), random.Random(0)
        prompts = [random_prompt(rng, self.length, vocab) for _ in range(self.prompts)]
        if not self.ragged:
            return [(prompt, self.n, self.new) for prompt in prompts]
        spread = (lengths.lognormvariate(0, 0.7) for _ in range(self.prompts * self.n))
        news = [min(1 + int(self.new * factor), 5 * self.new) for factor in spread]
        return [(prompts[index // self.n], 1, new) for index, new in enumerate(news)]


WORKLOADS = {
    "best-of-64": Workload(1, 4096, 64, 128, 1.5),
    "rollouts": Workload(32, 512, 16, 192, 1.2),
    "long-prompt": Workload(1, 16_384, 128, 64, 3),
    "single": Workload(1, 128, 1, 128, 0.95),
    "prefill": Workload(48, 1024, 1, 1, 0.95),
    "ragged": Workload(32, 384, 8, 128, 1.2, ragged=True),
    "wide": Workload(128, 128, 8, 96, 1.2),
}
TINY_WORKLOADS = {"ragged": Workload(1, 3, 2, 1, 1, ragged=True)}
# GiB of cache for each engine, how many of vLLM fit beside kvfork, and whether the targets hold.
# Otherwise the target is to be ahead wherever n is 8 or more.
MODELS = {
    "qwen3-0.6b": (13, 3, True),
    "llama-3.1-8b": (15, 1, True),
    "qwen3-30b-a3b": (4, 1, False),
    "qwen3.5-0.8b": (15, 3, False),
}


class Vllm:
    def __init__(self, command: list[str], mode: str, folder: Path, cache_bytes: int) -> None:
        self.mode, self._log = mode, folder / f"{mode}.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, vllm_worker.__file__, mode, folder, str(cache_bytes)],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True, bufsize=1,
            )  # fmt: skip

    def start(self) -> bool:
        version = self.process.stdout.readline().strip()
        print(
            f"  vLLM, {self.mode}: {version or f'did not start: {self._last_words()}'}", flush=True
        )
        return bool(version)

    def time(self, requests: list) -> float:
        print(json.dumps(requests), file=self.process.stdin)
        if not (reply := self.process.stdout.readline()):
            raise RuntimeError(f"vLLM, {self.mode}, has ended: {self._last_words()}")
        return float(reply)

    def _last_words(self) -> str:
        return self._log.read_text(errors="replace").strip().rpartition("\n")[2][:300]


def beside(bench: Bench) -> None:
    """Seconds for each workload, beside each mode of vLLM. Temperature 1, no cut-off, no text."""
    name, modes = bench.arguments.model, bench.arguments.modes
    gib, together, _ = MODELS[name]
    name, cache_bytes = ("tiny", 1 << 20) if bench.tiny else (name, gib << 30)
    model = bench.model(name)
    if not model.config.tie_word_embeddings:  # Or all of a context's tokens pick the same experts.
        model.get_input_embeddings().weight.data.normal_()
    # It loads first, so that it times its tiles on an idle GPU.
    llm = bench.llm(model, "triton-graphs" if bench.tiny else "auto", kv_memory=cache_bytes)
    del model
    bench.tidy()
    bench.check(f"{name} runs on {llm.backend}", llm.backend == "triton-graphs")
    with llm, TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_config_for_vllm(name)))
        for first in range(0, len(modes), together):
            with ExitStack() as stack:
                rivals = []
                for mode in modes[first : first + together]:
                    rivals.append(Vllm(bench.arguments.vllm, mode, Path(folder), cache_bytes))
                    stack.enter_context(rivals[-1].process)
                _take_turns(bench, llm, [one for one in rivals if one.start()], name, first)


def _take_turns(bench: Bench, llm: LLM, rivals: list[Vllm], model: str, round_: int) -> None:
    engines = {"kvfork": partial(seconds_of, llm)} | {one.mode: one.time for one in rivals}
    for name, workload in (TINY_WORKLOADS if bench.tiny else WORKLOADS).items():
        vocab = config_of(model).vocab_size
        warm_up, *runs = (workload.requests(f"{name} {round_} {run}", vocab) for run in range(3))
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda engine, requests=warm_up: engine(requests), engines.values()))
        times = [[engine(requests) for engine in engines.values()] for requests in runs]
        ours, *theirs = map(min, zip(*times, strict=True))
        bench.report(f"{name}, kvfork", f"{ours:.3f} s")
        for rival, seconds in zip(rivals, theirs, strict=True):
            target = (
                workload.target if MODELS[bench.arguments.model][2] else workload.n >= 8 or None
            )
            target = 1 if rival.mode == "invariant" else target
            figures = f"{seconds:.3f} s, and kvfork is {seconds / ours:.2f} times as fast"
            bench.report(
                f"{name}, vLLM, {rival.mode}", figures, target and seconds / ours >= target
            )


def seconds_of(llm: LLM, requests: list) -> float:
    params = [SamplingParams(n=n, max_tokens=new, ignore_eos=True) for _, n, new in requests]
    generate = partial(llm.generate, [prompt for prompt, _, _ in requests], params, progress=False)
    return vllm_worker.timed(generate, requests)


def _config_for_vllm(name: str) -> dict:
    # With the published names of the settings, since transformers saves some under others.
    text = json.loads(config_of(name).to_json_string(use_diff=False)) | PUBLISHED[name].settings
    if text["model_type"] != "qwen3_5_text":
        return text
    # vLLM 0.26 knows this family only with its vision tower, which is then left out.
    return {
        "model_type": "qwen3_5",
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "text_config": text,
        "vision_config": {"depth": 1, "out_hidden_size": text["hidden_size"]},
        "tie_word_embeddings": text["tie_word_embeddings"],
    }
