"""The host's time for a decoding step on `triton-graphs`, beside an earlier commit.

python benchmarks/host.py f0aa05d

It needs no GPU: no kernel is launched and no graph replayed. The model has one thin layer with the
heads of an 8B model, so what is left is the engine, attention's tiling, and the filling of buffers.
"""

import argparse
import inspect
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from itertools import product
from statistics import fmean

ROWS, SHARED, STEPS, PROMPTS = (64, 512, 2048), (512, 32_768), 48, 16
H100_PROCESSORS, VOCAB = 132, 64


def stub_the_device() -> None:
    import torch

    from kvfork.backends.triton import attention_kernels, backend, graphs

    def launcher(kernel, grid):
        def launch(out, *_, **__):
            if torch.is_tensor(out) and out.dtype == torch.float64:  # The sampler's.
                out.zero_()[:, 0, 0] = torch.arange(len(out)) % VOCAB

        return launch

    type(attention_kernels.attend).__getitem__ = launcher
    # By its names in either commit.
    capturing = getattr(graphs, "Graphs", None) or graphs.Recorder
    capturing.capture = capturing.record = lambda _, action: action() or (lambda: None)
    sys.modules.get(
        "kvfork.backends.triton.launching", backend
    ).INTERPRETED_PROCESSORS = H100_PROCESSORS


def serve(folder: str) -> None:
    """For each case on its input, the mean milliseconds of some steps in which all rows decode."""
    import kvfork
    from kvfork.engine.engine import Engine

    stub_the_device()
    step, times = Engine.step, []

    def timed(engine):
        before, start = engine.scheduler.tokens_computed, time.perf_counter()
        worked = step(engine)
        times.append((engine.scheduler.tokens_computed - before, time.perf_counter() - start))
        return worked

    Engine.step = timed
    options = {"backend": "triton-graphs", "device": "cpu", "threads": 1, "num_blocks": 40_000}
    if "speculate" in inspect.signature(kvfork.LLM).parameters:
        options["speculate"] = False  # The stub draws one token over and over.
    llm = kvfork.LLM(folder, max_batch_tokens=4096, **options)
    for line in sys.stdin:
        rows, shared, prompts = json.loads(line)
        prefix = random.Random(shared).choices(range(VOCAB), k=shared)
        params = kvfork.SamplingParams(n=rows // prompts, max_tokens=STEPS + 12, ignore_eos=True)
        times.clear()
        llm.generate([prefix + [i] * i for i in range(prompts)], params, progress=False)
        steady = [seconds for tokens, seconds in times if tokens == rows][-STEPS - 4 : -4]
        assert len(steady) == STEPS
        print(1e3 * fmean(steady), flush=True)


def main() -> None:
    from beside import install
    from transformers import LlamaConfig, LlamaForCausalLM

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commit")
    parser.add_argument("--runs", type=int, default=3, help="the best counts")
    args = parser.parse_args()
    config = LlamaConfig(
        vocab_size=VOCAB, hidden_size=32, intermediate_size=8, num_hidden_layers=1, head_dim=2,
        num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=40_000,
    )  # fmt: skip
    with tempfile.TemporaryDirectory() as folder:
        model = LlamaForCausalLM(config).bfloat16()
        model.save_pretrained(folder)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        pipes["env"] = os.environ | {"TRITON_INTERPRET": "1"}
        then, now = (
            subprocess.Popen([python, __file__, "--serve", folder], **pipes)
            for python in (install(args.commit), sys.executable)
        )

        def ask(side, case):
            print(json.dumps(case), file=side.stdin, flush=True)
            return float(side.stdout.readline())

        print(f"| rows | shared tokens | prompts | {args.commit}, ms | now, ms | ratio |")
        print("| --- " * 6 + "|")
        with then, now:
            for case in product(ROWS, SHARED, (1, PROMPTS)):
                runs = [(ask(then, case), ask(now, case)) for _ in range(args.runs)]
                old, new = map(min, zip(*runs, strict=True))
                cells = " | ".join(f"{number:,}" for number in case)
                print(f"| {cells} | {old:.2f} | {new:.2f} | {old / new:.1f}x |", flush=True)


if __name__ == "__main__":
    serve(sys.argv[2]) if sys.argv[1:2] == ["--serve"] else main()
