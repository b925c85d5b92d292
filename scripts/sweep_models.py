"""Try every causal language model of the installed transformers, as a tiny random model.

    python scripts/sweep_models.py [--write docs/models.md] [MODEL_TYPE ...]

Each runs in a process of its own, with limits on time and memory. The exit status is 1 if a
model gave wrong results or crashed.
"""

import argparse
import math
import multiprocessing
import resource
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import psutil
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "transformers_interop"))

from architectures import TOLERANCE, build_tiny, fork_error, own_logits

import kvfork.loading.fallback.model  # noqa: F401 (imported once, before the forks)
from kvfork import LLM

SECONDS, MEMORY, TIE = 60, 4 << 30, 1e-6
START, END = "<!-- sweep -->", "<!-- /sweep -->"


class Routing(torch.overrides.TorchFunctionMode):
    """Watches for a choice of experts so close that rounding decides it."""

    closest = math.inf

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.topk, torch.Tensor.topk) and args[0].ndim == 2:
            scores, count = args[0].sort(descending=True).values, result[0].shape[1]
            if count < scores.shape[1]:
                self.closest = min(self.closest, float((-scores.diff())[:, count - 1].min()))
        return result


def judge(kind: str, seed: int = 0) -> tuple[str, str]:
    try:
        model = build_tiny(kind, seed)
        if not own_logits(model, list(range(3, 60))).isfinite().all():
            return "not built", "its own logits are not finite"
    except Exception as error:
        return "not built", repr(error)
    try:
        llm = LLM(model, device="cpu", num_blocks=64, max_batch_tokens=24)
    except ValueError as error:
        return "refused", str(error).removeprefix(f"model_type {model.config.model_type!r} ")
    try:
        with Routing() as routing:
            error = fork_error(llm, model)
    except Exception as error:
        return "CRASHED", repr(error)
    if error > TOLERANCE and routing.closest < TIE and not seed:
        verdict, detail = judge(kind, seed=1)
        return verdict, f"{detail} (second seed; the first has experts {routing.closest:.0e} apart)"
    way = "native" if llm.implementation == "tuned" else "fallback"
    return way if error <= TOLERANCE else "WRONG", f"{error:.1e}"


def child(kind: str, pipe) -> None:
    limit = psutil.Process().memory_info().vms + MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    pipe.send(judge(kind))


def bounded(kind: str) -> tuple[str, str]:
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=child, args=(kind, writer))
    process.start()
    writer.close()
    try:
        return reader.recv() if reader.poll(SECONDS) else ("CRASHED", "out of time")
    except EOFError:
        return "CRASHED", "the process died"
    finally:
        process.kill()
        process.join()


def table(results: dict[str, tuple[str, str]]) -> str:
    groups = defaultdict(list)
    for kind, (verdict, detail) in results.items():
        reason = detail.removeprefix("is not supported: ").partition(":")[0]
        if reason.startswith("it has layers of type"):
            reason = "it has layers that are neither full nor sliding attention"
        if reason.startswith("it fails with"):
            reason = "its code fails on kvfork's attention"
        groups[f"refused: {reason}" if verdict == "refused" else verdict].append(f"`{kind}`")
    lines = [f"transformers {transformers.__version__}, {len(results)} model types:", ""]
    lines += ["| result | count | `model_type` |", "| --- | --- | --- |"]
    for name in sorted(groups, key=lambda name: (name != "tuned", name == "not built", name)):
        lines.append(f"| {name} | {len(groups[name])} | {', '.join(groups[name])} |")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", metavar="MODEL_TYPE")
    parser.add_argument("--write", type=Path, help="the page whose table to replace")
    args = parser.parse_args()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    judge("gpt2")  # Imports what the models share.
    results = {}
    for kind in args.kinds or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        verdict, detail = results[kind] = bounded(kind)
        print(f"{kind:28} {verdict:10} {' '.join(detail.split())[:160]}", flush=True)
    if args.write:
        before, _, rest = args.write.read_text().partition(START)
        args.write.write_text(f"{before}{START}\n{table(results)}\n{END}{rest.partition(END)[2]}")
    return any(verdict.isupper() for verdict, _ in results.values())


if __name__ == "__main__":
    sys.exit(main())
