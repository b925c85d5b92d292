"""Grades in words, in a table, and as JSON."""

from dataclasses import asdict
from typing import Any

from kvfork.grading.estimators import CONFIDENCE, Mean
from kvfork.grading.grades import METRICS, Grades
from kvfork.grading.problems import Problems

FORMAT_VERSION = 1
INTERVALS = f"In brackets are {CONFIDENCE:.0%} confidence intervals, over problems."


def as_json(grades: Grades, source: Problems, settings: dict[str, Any]) -> dict[str, Any]:
    curves = {metric: grades.curve(metric).items() for metric in METRICS}
    counts = "problems", "samples", "right", "cut_off", "no_answer", "never_right", "always_right"
    return {
        "format_version": FORMAT_VERSION,
        **{name: {str(k): mean.value for k, mean in curve} for name, curve in curves.items()},
        "confidence": CONFIDENCE,
        "intervals": {
            name: {str(k): mean.interval for k, mean in curve} for name, curve in curves.items()
        },
        "counts": {name: getattr(grades, name) for name in counts}
        | {
            "timeouts": grades.comparison.timeouts,
            "rows_with_error": source.errors,
            "rows_without_reference": source.unanswered,
        },
        "n": {"min": min(grades.sizes), "max": max(grades.sizes)},
        "warnings": warnings(grades, source),
        "settings": settings,
        "job": source.job,
        "hardest": [asdict(hard) for hard in grades.hardest],
    }


def as_text(grades: Grades, source: Problems) -> str:
    rows = table(grades)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["   ".join(map(str.rjust, row, widths)) for row in rows]
    lines += [INTERVALS, "", *(f"{name:<10} {text}" for name, text in counts(grades))]
    return "\n".join(lines + [f"{'warning':<10} {text}" for text in warnings(grades, source)])


def table(grades: Grades) -> list[list[str]]:
    """Its first row has the headings."""
    curves = {metric: curve for metric in METRICS if (curve := grades.curve(metric))}
    rows = [[str(k), *(_cell(curve[k]) for curve in curves.values())] for k in curves["pass@k"]]
    return [["k", *curves], *rows]


def _cell(mean: Mean) -> str:
    low, high = mean.interval
    return f"{mean.value:.1%} ({100 * low:4.1f} to {100 * high:4.1f})"


def counts(grades: Grades) -> list[tuple[str, str]]:
    def share(count: int) -> str:
        return f"{count:,} ({count / grades.samples:.1%})"

    never, always = grades.never_right, grades.always_right
    fate = "graded as they stand" if grades.reads_cut_off else "wrong, with no vote"
    hint = "" if grades.reads_cut_off else " (--cut-off grades them)"
    return [
        ("problems", f"{grades.problems:,}: {never:,} never right, {always:,} always"),
        ("samples", f"{grades.samples:,}: {share(grades.right)} right"),
        ("cut off", share(grades.cut_off) + (f": {fate}{hint}" if grades.cut_off else "")),
        ("no answer", share(grades.no_answer) + (": wrong, with no vote" * bool(grades.no_answer))),
    ]


def warnings(grades: Grades, source: Problems) -> list[str]:
    """Whatever makes the figures mean less than they seem to."""
    job, low, high = source.job, min(grades.sizes), max(grades.sizes)
    best_of, timeouts = job.get("best_of"), grades.comparison.timeouts
    cases = [
        (
            job.get("confidence") not in (None, 1),
            "the job had --confidence, so each vote stopped once its samples agreed. "
            "They are no fair draws, and every figure is biased",
        ),
        (
            isinstance(best_of, int) and best_of > low,
            f"the job had --best-of {best_of}, and kept only the likeliest samples. "
            "They are no fair draws, and every figure is biased",
        ),
        (
            low < high,
            f"rows have from {low:,} to {high:,} samples, so k stops at a power of two in all",
        ),
        (source.errors, f'rows that have an "error" are left out: {source.errors:,}'),
        (source.unanswered, f"rows with no {source.field!r} are left out: {source.unanswered:,}"),
        (
            source.torn or source.path.suffix == ".unfinished",
            f"the job is unfinished, and only its first {source.rows:,} rows are here",
        ),
        (
            source.lists,
            f"rows whose {source.field!r} is a list have its JSON as their one reference, "
            f"not a choice of its items: {source.lists:,}",
        ),
        (source.mixed, "the rows are of several jobs, and each counts as a problem of its own"),
        (timeouts, f"comparisons that timed out or crashed count as unequal: {timeouts:,}"),
        (not grades.curve("best@k"), "there is no best@k, since some samples have no logprob"),
    ]
    return [text for applies, text in cases if applies]
