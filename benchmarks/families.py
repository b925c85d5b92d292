"""Each family's shape against the machine's limit, and some against llama.cpp.

KVFORK_ISA=avx2 holds kvfork, llama.cpp and the measuring of the limit to AVX2.
"""

import argparse
import os
import shutil
from pathlib import Path

import machine
import peers
import shapes
from compare import fastest_peer, measure
from limit import Costs
from workloads import Workload

from kvfork.backends.cpu.backend import instruction_sets
from kvfork.backends.machine import default_threads

WORKLOADS = ["128/1/32", "128/8/32", "1024/32/32"]
WITH_PEER = ("gemma3-1b", "qwen3.5-0.8b", "lfm2-350m")
HEADING = (
    "| shape | layers | workload | GOP/s | GB/s | limit, s | kvfork, s | share | peak MiB "
    "| llama.cpp, s | ratio | its peak MiB |\n| --- | --- | --- " + "| ---: " * 9 + "|"
)


def checkpoint(name: str) -> Path:
    folder = peers.HOME / "shapes" / name
    if not (folder / "config.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        shapes.save(shapes.SHAPES[name].config(), folder)
    return folder


def line(name: str, row: dict, rates: dict) -> str:
    shape, engines = shapes.SHAPES[name], row["engines"]
    limit = Costs.of(shape.config()).limit(rates, Workload.parse(row["workload"]), row["experts"])
    ours, theirs = min(engines["kvfork"]["times"]), fastest_peer(engines)
    cells = [
        name, f"{shape.kept} of {shape.layers}", row["workload"], f"{rates['flops'] / 1e9:.0f}",
        f"{rates['bytes'] / 1e9:.1f}", f"{limit:.2f}", f"{ours:.2f}",
        f"{limit / ours:.0%}", f"{engines['kvfork']['peak_mib']:,}",
    ]  # fmt: skip
    peer = next((run for run in engines.values() if theirs in run["times"]), None)
    cells += (
        [f"{theirs:.2f}", f"{theirs / ours:.2f}x", f"{peer['peak_mib']:,}"] if peer else [""] * 3
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help="PROMPT/SAMPLES/NEW")
    parser.add_argument("--only", nargs="+", choices=shapes.SHAPES, default=list(shapes.SHAPES))
    parser.add_argument("--no-peer", action="store_true", help="leave llama.cpp out")
    parser.add_argument("--runs", type=int, default=3, help="the best counts")
    parser.add_argument("--keep", action="store_true", help="the checkpoints, of up to 7 GB each")
    args = parser.parse_args()

    rows = []
    for name in args.only:
        folder, engines = checkpoint(name), ["kvfork"]
        if name in WITH_PEER and not args.no_peer:
            engines += ["llama.cpp", "llama.cpp-flash"]
        for engine in engines:  # Nothing compiles while something is timed.
            peers.prepare(engine, str(folder))
        os.sync()  # Nor is anything being written.
        costs = Costs.of(shapes.SHAPES[name].config())
        for workload in args.workloads:
            rows.append((name, measure(str(folder), costs, workload, engines, args.runs)))
        if not args.keep:
            shutil.rmtree(folder)
    rates = machine.best([row["rates"] for _, row in rows])
    print(f"{default_threads()} threads, native-{instruction_sets()[0]}\n\n{HEADING}")
    print("\n".join(line(name, row, rates) for name, row in rows))


if __name__ == "__main__":
    main()
