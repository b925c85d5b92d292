"""Grades as one HTML file: the curves, the figures and the hardest problems."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.axes import Axes

from kvfork.files.pages import chart_svg, write_page
from kvfork.grading import summary
from kvfork.grading.grades import METRICS, Grades
from kvfork.grading.problems import Problems

# Each differs in more than its colour, since all three begin at one point.
_LINES = dict(zip(METRICS, [("#0072b2", "o-"), ("#d55e00", "s--"), ("#009e73", "^:")], strict=True))
_MOST_TICKS = 8


def write_report(
    path: Path, grades: Grades, source: Problems, settings: Mapping[str, object]
) -> None:
    passes, votes = grades.curve("pass@k"), grades.curve("maj@k")
    k = max(passes)
    headline = f"pass@1 is {passes[1].value:.1%}"
    if k > 1:
        headline += f", maj@{k} is {votes[k].value:.1%}, and pass@{k} is {passes[k].value:.1%}"
    write_page(
        path,
        "kvfork.grading",
        format_version=summary.FORMAT_VERSION,
        title=source.path.name,
        headline=headline,
        warnings=summary.warnings(grades, source),
        chart=chart_svg(lambda axes: _draw(axes, grades), "samples, k", "right (%)", width=4.4),
        table=summary.table(grades),
        intervals=summary.INTERVALS,
        counts=summary.counts(grades),
        hardest=grades.hardest,
        job=source.job,
        settings=settings,
    )


def _draw(axes: Axes, grades: Grades) -> None:
    for metric, (color, style) in _LINES.items():
        if curve := grades.curve(metric):
            values = [100 * mean.value for mean in curve.values()]
            lows, highs = ([100 * mean.interval[end] for mean in curve.values()] for end in (0, 1))
            axes.plot([*curve], values, style, label=metric, color=color, ms=4, clip_on=False)
            axes.fill_between([*curve], lows, highs, color=color, alpha=0.12, linewidth=0)
    ks = list(grades.curve("pass@k"))
    ticks = [k for k in ks[: -1 : -(-len(ks) // _MOST_TICKS)] if k * 1.4 < ks[-1]] + ks[-1:]
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_xticks([], minor=True)
    axes.set_ylim(top=min(100, axes.get_ylim()[1]))
