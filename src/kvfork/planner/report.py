"""The plan as one HTML file that needs nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from kvfork.files.pages import chart_svg, write_page
from kvfork.planner import summary
from kvfork.planner.curves import Curve, Curves
from kvfork.planner.summary import GIB, Plan

# Colours that the colour-blind can tell apart, and dashes where two policies coincide.
_LINES = {
    "unshared": ("#d55e00", "-"),
    "cow": ("#0072b2", "-"),
    "cow+prefix": ("#35b890", "--"),
}
_TIME_UNITS = (("days", 86_400_000), ("hours", 3_600_000), ("minutes", 60_000), ("seconds", 1000))


@dataclass(frozen=True)
class _Chart:
    title: str
    svg: str
    caption: str


def write_report(path: Path, plan: Plan, curves: Curves, title: str) -> None:
    write_page(
        path,
        "kvfork.planner",
        format_version=summary.FORMAT_VERSION,
        title=title,
        answer=summary.answer(plan),
        scope=summary.scope(plan),
        charts=[
            _memory_over_time(plan),
            _saving_by_n(plan, curves.by_n),
            _saving_by_block_size(plan, curves.by_block_size),
            _preemptions(plan, curves.by_memory),
            *([_load_by_worker(plan)] if plan.focus.settings.workers > 1 else []),
        ],
        tables=[(summary.caption(plan, r.settings), summary.table(plan, r)) for r in plan.runs],
        notes=summary.notes(plan),
    )


def _memory_over_time(plan: Plan) -> _Chart:
    settings, policies = plan.focus.settings, plan.focus.policies
    span = max(len(metrics.timeline) * metrics.interval_ms for metrics in policies.values())
    unit, ms = next((u for u in _TIME_UNITS if span >= 3 * u[1]), _TIME_UNITS[-1])

    def draw(axes: Axes) -> None:
        for policy, metrics in policies.items():
            edges = [i * metrics.interval_ms / ms for i in range(len(metrics.timeline) + 1)]
            sizes = [size / GIB for size in metrics.timeline]
            color, dashes = _LINES[policy]
            axes.stairs(sizes, edges, label=policy, color=color, linestyle=dashes, linewidth=1.1)
        if settings.num_blocks is not None:
            limit = plan.pool(settings) / GIB
            axes.axhline(limit, label="pool", color="#666", linestyle=":")
        axes.set_xlim(0, span / ms)

    svg = chart_svg(draw, f"time ({unit})", "live cache (GiB)", width=11)
    whose = " The line is of whichever worker is fullest." if settings.workers > 1 else ""
    return _Chart("Memory over time", svg, f"{summary.caption(plan, settings)}.{whose}")


def _load_by_worker(plan: Plan) -> _Chart:
    policy, metrics = [*plan.focus.policies.items()][-1]
    loads = {
        "tokens computed": [worker.tokens_computed for worker in metrics.workers],
        "requests": [worker.requests for worker in metrics.workers],
    }

    def draw(axes: Axes) -> None:
        edges = [worker - 0.5 for worker in range(len(metrics.workers) + 1)]
        for (label, load), color in zip(loads.items(), ("#0072b2", "#e69f00"), strict=True):
            mean = sum(load) / len(load) or 1
            axes.stairs([one / mean for one in load], edges, label=label, color=color)
        axes.set_xlim(edges[0], edges[-1])
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))

    caption = (
        f"With {policy}, the busiest worker computes {metrics.imbalance.tokens_computed:.2f} "
        "times the mean."
    )
    svg = chart_svg(draw, "worker", "load over the mean", width=11)
    return _Chart("Load by worker", svg, caption)


def _saving_by_n(plan: Plan, curve: Curve) -> _Chart:
    svg = _savings(curve, [run.settings.n for run in curve.runs], "samples per request, n")
    return _Chart("Saving against n", svg, f"In an unlimited pool. {_source(plan, curve)}")


def _saving_by_block_size(plan: Plan, curve: Curve) -> _Chart:
    sizes = [run.settings.block_size for run in curve.runs]
    peaks = [run.policies["cow"].peak_bytes for run in curve.runs]
    least, best = min(zip(peaks, sizes, strict=True))
    caption = f"With copy-on-write, blocks of {best} give the lowest peak"
    if best != sizes[-1]:
        caption += f"; blocks of {sizes[-1]} take {peaks[-1] / least - 1:.1%} more"
    svg = _savings(curve, sizes, "block size (tokens)")
    return _Chart("Saving against block size", svg, f"{caption}. {_source(plan, curve)}")


def _savings(curve: Curve, values: Sequence[int], label: str) -> str:
    def draw(axes: Axes) -> None:
        for policy in ("cow", "cow+prefix"):
            _line(axes, policy, values, [summary.saving(run, policy) or 0 for run in curve.runs])
        axes.set_xscale("log", base=2)
        axes.set_xticks(values, map(str, values))
        axes.set_xticks([], minor=True)
        axes.set_ylim(top=100)

    return chart_svg(draw, label, "peak saved (% of unshared)")


def _preemptions(plan: Plan, curve: Curve) -> _Chart:
    sizes = [plan.pool(run.settings) / GIB for run in curve.runs]

    def draw(axes: Axes) -> None:
        for policy in curve.runs[0].policies:
            _line(axes, policy, sizes, [run.policies[policy].preemptions for run in curve.runs])
        axes.set_ylim(top=max(1, axes.get_ylim()[1]))
        axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))

    # Few preemptions are not all good news: a policy that admits less queues more.
    waits = ", ".join(
        f"{summary.duration(metrics.wait_ms.p99)} for {policy}"
        for policy, metrics in curve.runs[0].policies.items()
    )
    caption = f"In the smallest pool, the p99 wait is {waits}. {_source(plan, curve)}"
    return _Chart(
        "Preemptions against memory", chart_svg(draw, "pool (GiB)", "preemptions"), caption
    )


def _source(plan: Plan, curve: Curve) -> str:
    if curve.requests == len(plan.traffic.requests):
        return "All requests were replayed."
    return f"Only the {curve.requests:,} requests that lead up to the peak were replayed."


def _line(axes: Axes, policy: str, x: Sequence[float], y: Sequence[float]) -> None:
    color, dashes = _LINES[policy]
    axes.plot(x, y, "o", label=policy, color=color, linestyle=dashes, markersize=4, clip_on=False)
