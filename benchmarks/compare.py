"""kvfork against its peers and the machine's limit, at 16 bits. Run it on an idle machine.

KVFORK_ISA=avx2 holds every engine to AVX2.
"""

import argparse
import json
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from subprocess import PIPE, Popen
from tempfile import TemporaryFile

import machine
import peers
from drivers import ENGINES
from limit import Costs
from matplotlib.figure import Figure
from transformers import AutoConfig
from workloads import MODELS, STANDARD, Workload

from kvfork.backends.cpu.backend import instruction_sets
from kvfork.backends.machine import default_threads

HERE = Path(__file__).parent
# A run this many times slower than the fastest peer's best is not repeated: no luck closes that.
HOPELESS = 1.5


@contextmanager
def started(engine: str, model: str, workload: str, vocab: int) -> Iterator[Callable[[], dict]]:
    """Something that makes one run. Between runs the engine's process sleeps."""
    python, model = peers.prepare(engine, model)
    command = [
        python,
        HERE / "drivers.py",
        engine,
        model,
        workload,
        str(vocab),
        str(default_threads()),
    ]
    with (
        TemporaryFile("w+") as log,
        Popen(
            command, stdin=PIPE, stdout=PIPE, stderr=log, text=True, env=peers.environment()
        ) as process,
    ):

        def run() -> dict:
            print(file=process.stdin, flush=True)
            for line in process.stdout:
                if line.startswith('{"seconds"'):
                    return json.loads(line)
            log.seek(0)
            sys.exit(f"{engine} failed on {workload}:\n{log.read()[-2000:]}")

        yield run


def fastest_peer(engines: dict) -> float:
    times = [min(run["times"]) for name, run in engines.items() if not name.startswith("kvfork")]
    return min(times, default=math.inf)


def measure(
    model: str, costs: Costs, workload: str, engines: list[str], runs: int, bits: int = 16
) -> dict:
    """The machine's speed drifts, so the engines take turns, and it is measured around each round.

    `bits` are those of a weight.
    """
    results: dict[str, dict] = {}
    measured, experts = [], {}
    with ExitStack() as stack:
        runners, stacks = {}, {engine: stack.enter_context(ExitStack()) for engine in engines}
        for left in reversed(range(runs)):
            measured.append(machine.measure(bits))
            for engine in engines:
                if engine not in runners:
                    runners[engine] = stacks[engine].enter_context(
                        started(engine, model, workload, costs.spec.vocab)
                    )
                times = results.get(engine, {}).get("times", [])
                ours = engine.partition(":")[0] == "kvfork"
                if not ours and min(times, default=0) > HOPELESS * fastest_peer(results):
                    continue
                run = runners[engine]()
                results[engine] = {"times": [*times, run["seconds"]], "peak_mib": run["peak_mib"]}
                if engine == "kvfork":
                    experts[run["seconds"]] = run["experts"]
                print(workload, engine, run, file=sys.stderr, flush=True)
                if not left:  # Its memory is free for the next.
                    stacks[engine].close()
    rates = machine.best([*measured, machine.measure(bits)])
    used = experts[min(experts)] if experts else ()
    limit = costs.limit(rates, Workload.parse(workload), used)
    return {
        "workload": workload, "rates": rates, "limit": limit, "engines": results, "experts": used,
    }  # fmt: skip


def table(rows: list[dict]) -> str:
    lines = [
        "| workload | engine | seconds | runs | against the fastest peer | share of the limit "
        "| peak MiB |",
        "| --- | --- | ---: | ---: | ---: | ---: | ---: |",
    ]
    for row in rows:
        rates = f"{row['rates']['flops'] / 1e9:.0f} GOP/s, {row['rates']['bytes'] / 1e9:.1f} GB/s"
        lines.append(f"| **{row['workload']}** | limit at {rates} | {row['limit']:.2f} | | | | |")
        for engine, run in row["engines"].items():
            best, peer = min(run["times"]), fastest_peer(row["engines"])
            ratio = f"{peer / best:.2f}x" if peer < math.inf else ""
            lines.append(
                f"| | {engine} | {best:.2f} | {len(run['times'])} | {ratio} "
                f"| {row['limit'] / best:.0%} | {run['peak_mib']:,} |"
            )
    return "\n".join(lines)


def plot(rows: list[dict], title: str, path: Path) -> None:
    figure = Figure(figsize=(2.6 * len(rows) + 1.2, 2.8), layout="constrained")
    panels = figure.subplots(1, len(rows), sharey=True, squeeze=False)[0]
    for panel, row in zip(panels, rows, strict=True):
        names = list(row["engines"])
        colours = ["tab:blue" if name == "kvfork" else "silver" for name in names]
        bars = panel.barh(names, [min(row["engines"][n]["times"]) for n in names], color=colours)
        panel.bar_label(bars, fmt="%.1f", padding=2)
        panel.axvline(row["limit"], color="black", linestyle=":")
        panel.set(title=row["workload"], xlabel="seconds")
        panel.margins(x=0.22)
    panels[0].invert_yaxis()
    figure.suptitle(f"{title}. The dotted line is the machine's limit.")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=STANDARD, help="PROMPT/SAMPLES/NEW")
    parser.add_argument("--model", choices=MODELS, default="135M")
    quick = ["kvfork", "openvino", "llama.cpp", "llama.cpp-flash", "kvfork-unshared"]
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=quick)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--out", type=Path, default=HERE.parent / "build/benchmarks")
    args = parser.parse_args()

    model, rows = MODELS[args.model], []
    for engine in args.engines:  # Nothing compiles while something is timed.
        peers.prepare(engine, model)
    title = f"SmolLM2-{args.model}, {default_threads()} threads, native-{instruction_sets()[0]}"
    args.out.mkdir(parents=True, exist_ok=True)
    costs = Costs.of(AutoConfig.from_pretrained(model), every_row=True)
    for workload in args.workloads:
        rows.append(measure(model, costs, workload, args.engines, args.runs))
        (args.out / f"{args.model}.json").write_text(
            json.dumps({"format_version": 1, "rows": rows})
        )
        (args.out / f"{args.model}.md").write_text(f"{title}\n\n{table(rows)}\n")
        plot(rows, title, args.out / f"{args.model}.png")
    print(f"{title}\n\n{table(rows)}")


if __name__ == "__main__":
    main()
