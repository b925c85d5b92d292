"""kvfork against its peers at 8 and 4 bits. Run it on an idle machine.

KVFORK_ISA=avx2 holds every engine but ik_llama.cpp to AVX2: build that one for it.
"""

import argparse
import os
from dataclasses import dataclass, replace
from pathlib import Path

import peers
from compare import measure
from limit import Costs
from machine import TILE_FLAGS
from transformers import AutoConfig
from workloads import MODELS

from kvfork.backends.cpu.backend import instruction_sets
from kvfork.backends.machine import default_threads


@dataclass(frozen=True)
class Width:
    own: str  # The precision of kvfork's and OpenVINO's own quantisers.
    gguf: str
    checkpoints: tuple[str, ...]

    def engines(self, ik: bool) -> list[str]:
        names = ["kvfork", "llama.cpp", "llama.cpp-flash", *["ik_llama.cpp-flash"] * ik]
        files = [f"{name}:{self.gguf}" for name in names]
        files += [f"kvfork:{kind}" for kind in self.checkpoints]
        return [f"kvfork:{self.own}", *files, f"openvino:{self.own}"]


WORKLOADS = ["128/1/32", "128/8/32", "1024/32/32"]
WIDTHS = {
    8: Width("int8", "Q8_0", ("fp8-blocks", "W8A8")),
    4: Width("int4", "Q4_K_M", ("awq", "gptq-act-order-128", "NVFP4")),
}
HEADING = (
    "| bits | workload | engine | seconds | share of the limit | peak MiB "
    "| over kvfork's own | over kvfork's on the file |\n| --- | --- | --- " + "| ---: " * 5 + "|"
)


def lines(bits: int, row: dict) -> str:
    limit, rates = row["limit"], row["rates"]
    best = {engine: min(run["times"]) for engine, run in row["engines"].items()}
    width, at = WIDTHS[bits], f"{rates['flops'] / 1e9:.0f} GOP/s, {rates['bytes'] / 1e9:.1f} GB/s"
    ours = [best.get(f"kvfork:{width.own}"), best.get(f"kvfork:{width.gguf}")]
    found = [f"| {bits} | **{row['workload']}** | limit at {at} | {limit:.2f} | | | | |"]
    for engine, seconds in best.items():
        ratios = " | ".join(f"{seconds / one:.2f}x" if one else "" for one in ours)
        peak = row["engines"][engine]["peak_mib"]
        found.append(
            f"| | | {engine} | {seconds:.2f} | {limit / seconds:.0%} | {peak:,} | {ratios} |"
        )
    return "\n".join(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help="PROMPT/SAMPLES/NEW")
    parser.add_argument("--bits", type=int, nargs="+", choices=WIDTHS, default=list(WIDTHS))
    parser.add_argument("--model", choices=MODELS, default="1.7B")
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's llama-batched-bench")
    parser.add_argument(
        "--without", nargs="+", default=[], metavar="ENGINE", help="leave these out"
    )
    parser.add_argument("--runs", type=int, default=3, help="the best counts")
    args = parser.parse_args()
    if args.ik:
        os.environ["IK_BATCHED_BENCH"] = str(args.ik.absolute())

    model, isa, jobs = MODELS[args.model], instruction_sets()[0], []
    for bits in args.bits:  # Nothing compiles or is written while something is timed.
        engines = WIDTHS[bits].engines(bool(args.ik))
        engines = [one for one in engines if not {one, one.partition(":")[0]} & {*args.without}]
        for engine in engines:
            peers.prepare(engine, model)
        costs = Costs.of(AutoConfig.from_pretrained(model), every_row=True)
        file = Path(peers.prepare(f"kvfork:{WIDTHS[bits].gguf}", model)[1])
        costs = replace(costs, weight_bytes=file.stat().st_size / costs.spec.parameters)
        jobs += [(bits, costs, workload, engines) for workload in args.workloads]
    os.sync()

    limit_note = "" if isa in TILE_FLAGS else ". The limit is that of float products."
    print(f"{default_threads()} threads, native-{isa}{limit_note}\n\n{HEADING}", flush=True)
    for bits, costs, workload, engines in jobs:
        print(lines(bits, measure(model, costs, workload, engines, args.runs, bits)), flush=True)


if __name__ == "__main__":
    main()
