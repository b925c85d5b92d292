"""Grade a batch job's samples: pass@k, maj@k and best-of-k, with confidence intervals."""

import argparse
import json
import os
import sys
from functools import partial
from pathlib import Path

from kvfork.arguments.checks import number
from kvfork.frontends.cli.terminal import printable
from kvfork.grading.comparison import SECONDS, compare_from_text, comparison_of
from kvfork.grading.finding import compile_pattern, last_match

_SETTINGS = ("answer_field", "compare", "pattern", "cut_off", "rank", "timeout")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("samples", type=Path, metavar="SAMPLES", help="what kvfork batch wrote")
    add("--answer-field", required=True, metavar="NAME", help="the input's field with the answer")
    add(
        "--compare",
        default="math",
        metavar="HOW",
        help="math (default), exact, or f(reference, answer) as module:f or file.py:f",
    )
    add("--pattern", metavar="REGEX", help="a sample's answer is its last match, or first group")
    add("--cut-off", action="store_true", help="grade a sample that was cut off, as it stands")
    add(
        "--rank",
        choices=("mean", "sum"),
        default="mean",
        help="of a sample's logprobs, for best@k (default: mean, as for --best-of)",
    )
    add(
        "--timeout",
        type=float,
        default=SECONDS,
        metavar="SECONDS",
        help=f"for one comparison (default {SECONDS:g})",
    )
    add("--json", action="store_true", help="print the figures as JSON")
    add("--html", type=Path, metavar="FILE", help="also write a page with curves and hard problems")


def run(args: argparse.Namespace) -> None:
    from tqdm import tqdm

    from kvfork.grading import summary
    from kvfork.grading.grades import Grades
    from kvfork.grading.problems import Problems

    if args.html:
        _check_page(args.html, args.samples)
    seconds = number("--timeout", args.timeout, above=0)
    comparison = comparison_of(compare_from_text(args.compare), seconds)
    pattern = None if args.pattern is None else compile_pattern(args.pattern, "--pattern")
    find = partial(last_match, pattern) if pattern else comparison.find
    source = Problems(args.samples, args.answer_field, args.rank)
    grades = Grades(comparison, find, args.cut_off)
    with tqdm(source, unit="row", disable=None, leave=False, delay=1) as problems:
        for problem in problems:
            grades.add(problem)

    settings = {name: getattr(args, name) for name in _SETTINGS}
    if args.html:
        from kvfork.grading.report import write_report

        write_report(args.html, grades, source, settings)
    if args.json:
        figures = summary.as_json(grades, source, settings)
        print(json.dumps(figures, indent=2))
        for warning in figures["warnings"]:
            print(f"kvfork grade: warning: {printable(warning)}", file=sys.stderr)
    else:
        print(printable(summary.as_text(grades, source)))


def _check_page(page: Path, samples: Path) -> None:
    """Before the work, which may take minutes."""
    if page.exists() and not page.is_file():
        raise ValueError(f"--html needs a file's name, and {page} is no regular file")
    if not (page.parent.is_dir() and os.access(page.parent, os.W_OK)):
        raise ValueError(f"cannot write {page}: {page.parent} is no folder that can be written to")
    if page.exists() and samples.exists() and page.samefile(samples):
        raise ValueError(f"--html would write over the samples in {samples}")
