"""Checks and times the GPU path on random weights. It needs no network, build or install.

    python benchmarks/gpu.py [PART ...]    on a GPU of 80 GB, within eight minutes
    python benchmarks/gpu.py packed packed-speed --seconds 900       quantised weights
    python benchmarks/gpu.py --tiny        on the CPU, under Triton's interpreter; shows no timings

The exit status is 1 if a check fails. A speed that misses its target is only reported.
"""

import argparse
import multiprocessing
import os
import shlex
import signal
import sys
import time
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path

STARTED, ROOT = time.monotonic(), Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "src"), str(ROOT / "tests")]
if "--tiny" in sys.argv:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when a kernel is defined.

import torch  # noqa: E402
import transformers  # noqa: E402
import triton  # noqa: E402
from on_gpu import accuracy, beside, bits, quantised, timings  # noqa: E402
from on_gpu.bench import Bench  # noqa: E402
from on_gpu.vllm_worker import MODES  # noqa: E402

# The most telling first, each with its share of the time. What one leaves goes to the others.
PARTS = {
    "bits": (bits.bits, 6),
    "beside": (beside.beside, 10),
    "step": (timings.step, 2),
    "accuracy": (accuracy.accuracy, 2),
    "families": (accuracy.families, 2),
    "kernel": (timings.kernel, 1),
    "trees": (accuracy.trees, 1),
    "packed": (quantised.packed, 3),
    "packed-speed": (quantised.packed_speed, 3),
}
# They have as many kernels to compile and to time as all the others, so they run only if named.
SLOW = ("packed", "packed-speed")
SECONDS = 470


def run_part(name: str, bench: Bench) -> None:
    os.setsid()  # So that it can be ended together with what it starts.
    transformers.logging.disable_progress_bar()
    bench.attempt(name, partial(PARTS[name][0], bench))


def ends_in_time(name: str, bench: Bench, seconds: float, context) -> bool:
    """Each part has a process, which can be ended, and whose faults spoil no other's GPU."""
    (process := context.Process(target=run_part, args=(name, bench))).start()
    try:
        process.join(seconds)
        if process.exitcode:
            bench.check(f"{name} ended with status {process.exitcode}", False)
        return process.exitcode is not None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    add(
        "--model", choices=beside.MODELS, default="qwen3-0.6b", help="the shape to time beside vLLM"
    )
    add("--modes", nargs="+", choices=MODES, default=list(MODES), help="of vLLM")
    add("--vllm", type=shlex.split, default=[sys.executable], metavar="COMMAND",
        help="that starts a Python with vLLM (default: this one)")  # fmt: skip
    add("--seconds", type=float, default=SECONDS, help="for all parts together")
    add("--tiny", action="store_true", help="try the script itself, on the CPU")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no part is called {min(unknown)!r}; choose from {', '.join(PARTS)}")
    if not arguments.tiny and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA GPU; --tiny runs on the CPU")

    where = "CPU, interpreted, so no timings" if arguments.tiny else torch.cuda.get_device_name(0)
    versions = (f"{one.__name__} {one.__version__}" for one in (torch, triton, transformers))
    print(where, *versions, sep="; ", flush=True)
    if arguments.tiny:  # Once, and not in each part.
        import_module("transformers.models.llama.modeling_llama")
    context = multiprocessing.get_context("fork" if arguments.tiny else "spawn")
    names = arguments.parts or [name for name in PARTS if arguments.tiny or name not in SLOW]
    bench, cut = Bench(arguments, context.RawValue("i")), []
    for index, name in enumerate(names):
        print(f"{name}: {PARTS[name][0].__doc__}", flush=True)
        share = PARTS[name][1] / sum(PARTS[later][1] for later in names[index:])
        seconds = share * (STARTED + arguments.seconds - time.monotonic())
        if not ends_in_time(name, bench, seconds, context):
            print(f"  out of time after {seconds:.0f} s", flush=True)
            cut.append(name)
    failures = bench.failures.value
    print(
        f"{failures} checks failed" if failures else f"All checks{' that ran' * bool(cut)} passed"
    )
    if cut:
        print("Name these parts to give them the whole time:", *cut)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
