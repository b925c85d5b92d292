"""This checkout beside an earlier commit: the time of each case, and whether results are equal.

python benchmarks/beside.py d6d826a --only 128/8/128 tree
"""

import argparse
import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from cases import CASES
from peers import HOME

HERE = Path(__file__).parent


def install(commit: str) -> str:
    """The Python of a clone at that commit."""
    clone = HOME / commit
    if not clone.exists():
        subprocess.run(["git", "clone", "--quiet", "--no-checkout", HERE.parent, clone], check=True)
    subprocess.run(["git", "-C", clone, "checkout", "--quiet", commit], check=True)
    subprocess.run([clone / "scripts/setup", "server,triton"], check=True)
    return str(clone / ".venv/bin/python")


def measure(case: str, pythons: list[str], runs: int) -> list[list[dict]]:
    """Each side's runs. They take turns, and turns at going first, so drift reaches them alike."""
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        commands = ([python, HERE / "cases.py", case] for python in pythons)
        sides = [stack.enter_context(subprocess.Popen(command, **pipes)) for command in commands]
        for side in sides:
            side.stdout.readline()  # It has loaded and warmed up.
        results = {side: [] for side in sides}
        for run in range(runs):
            for side in sides[:: -1 if run % 2 else 1]:
                print(run, file=side.stdin, flush=True)
                results[side].append(json.loads(side.stdout.readline()))
    return list(results.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commit")
    parser.add_argument("--python", help="one that has that commit installed already")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    parser.add_argument("--runs", type=int, default=3, help="the best counts")
    args = parser.parse_args()
    pythons, differing = [args.python or install(args.commit), sys.executable], 0
    print(f"| case | {args.commit}, s | now, s | ratio | equal bits |\n" + "| --- " * 5 + "|")
    for case in args.only:
        sides = measure(case, pythons, args.runs)
        then, now = (min(run["seconds"] for run in side) for side in sides)
        digests = [[run["digest"] for run in side] for side in sides]
        equal = "" if None in digests[0] else "yes" if digests[0] == digests[1] else "NO"
        differing += equal == "NO"
        print(f"| {case} | {then:.3g} | {now:.3g} | {then / now:.2f}x | {equal} |", flush=True)
    return int(differing > 0)


if __name__ == "__main__":
    sys.exit(main())
