"""kvfork against its peers at 16, 8 and 4 bits. Run it on an idle machine.

KVFORK_ISA=avx2 holds every engine but ik_llama.cpp to AVX2: build that one for it.
"""

import argparse
import os
from dataclasses import dataclass, replace
from pathlib import Path

import machine
import peers
from compare import measure
from limit import Costs
from transformers import AutoConfig
from workloads import MODELS, Workload

from kvfork.backends.cpu.backend import instruction_sets
from kvfork.backends.machine import default_threads


@dataclass(frozen=True)
class Width:
    model: str
    workloads: tuple[str, ...]
    own: str = ""  # The precision of kvfork's and OpenVINO's own quantisers.
    gguf: str = ""

    def engines(self, ik: bool) -> list[str]:
        if not self.own:
            return ["kvfork", "openvino", "llama.cpp", "llama.cpp-flash"]
        names = ["kvfork", "llama.cpp", "llama.cpp-flash", *["ik_llama.cpp-flash"] * ik]
        files = [f"{name}:{self.gguf}" for name in names]
        return [f"kvfork:{self.own}", *files, f"openvino:{self.own}"]


_QUANTISED = "128/1/32", "128/8/32", "1024/32/32"
WIDTHS = {
    16: Width("135M", ("128/1/128", "128/8/128", "2048/32/64", "mixed/8/64")),
    8: Width("1.7B", _QUANTISED, "int8", "Q8_0"),
    4: Width("1.7B", _QUANTISED, "int4", "Q4_K_M"),
}
HEADING = (
    "| bits | workload | engine | seconds | share of the limit | peak MiB "
    "| over kvfork's own | over kvfork's on the file |\n| --- | --- | --- " + "| ---: " * 5 + "|"
)


def lines(bits: int, row: dict, limit: float, rates: dict) -> str:
    best = {engine: min(run["times"]) for engine, run in row["engines"].items()}
    width, at = WIDTHS[bits], f"{rates['flops'] / 1e9:.0f} GOP/s, {rates['bytes'] / 1e9:.1f} GB/s"
    ours = [best.get(f"kvfork:{width.own}".rstrip(":")), best.get(f"kvfork:{width.gguf}")]
    found = [f"| {bits} | **{row['workload']}** | limit at {at} | {limit:.2f} | | | | |"]
    for engine, seconds in best.items():
        peer = not engine.startswith("kvfork")
        ratios = " | ".join(f"{seconds / one:.2f}x" if one and peer else "" for one in ours)
        peak = row["engines"][engine]["peak_mib"]
        found.append(
            f"| | | {engine} | {seconds:.2f} | {limit / seconds:.0%} | {peak:,} | {ratios} |"
        )
    return "\n".join(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="PROMPT/SAMPLES/NEW; by default, each width's")
    parser.add_argument("--bits", type=int, nargs="+", choices=WIDTHS, default=list(WIDTHS))
    parser.add_argument("--model", choices=MODELS, help="by default, 135M at 16 bits, else 1.7B")
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's llama-batched-bench")
    parser.add_argument(
        "--without", nargs="+", default=[], metavar="ENGINE", help="leave these out"
    )
    parser.add_argument("--runs", type=int, default=3, help="the best counts")
    args = parser.parse_args()
    if args.ik:
        os.environ["IK_BATCHED_BENCH"] = str(args.ik.absolute())

    isa, jobs = instruction_sets()[0], []
    for bits in args.bits:  # Nothing compiles or is written while something is timed.
        model = MODELS[args.model or WIDTHS[bits].model]
        engines = WIDTHS[bits].engines(bool(args.ik))
        engines = [one for one in engines if one.partition(":")[0] not in args.without]
        for engine in engines:
            peers.prepare(engine, model)
        costs = Costs.of(AutoConfig.from_pretrained(model), every_row=True)
        if kind := WIDTHS[bits].gguf:
            file = Path(peers.prepare(f"kvfork:{kind}", model)[1])
            costs = replace(costs, weight_bytes=file.stat().st_size / costs.spec.parameters)
        jobs += [
            (bits, model, costs, one, engines) for one in args.workloads or WIDTHS[bits].workloads
        ]
    os.sync()

    limit_note = "" if isa == "avx2" else ". The limit is that of float products."
    print(f"{default_threads()} threads, native-{isa}{limit_note}\n\n{HEADING}", flush=True)
    for bits, model, costs, workload, engines in jobs:
        tiles = {"flops": machine.integer_rates()[bits]} if isa == "avx2" else {}
        row = measure(model, costs, workload, engines, args.runs)
        rates = row["rates"] | tiles
        print(lines(bits, row, costs.limit(rates, Workload.parse(workload)), rates), flush=True)


if __name__ == "__main__":
    main()
