"""Seconds from `kvfork sample` to its first token, against its libraries' imports alone."""

import argparse
import subprocess
import sys
import time

from workloads import MODELS

LIBRARIES = "import torch; from transformers import AutoConfig, AutoTokenizer"


def first_line(*arguments: str) -> float:
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        seconds = time.perf_counter() - start
        process.communicate()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODELS["135M"])
    parser.add_argument("--runs", type=int, default=5, help="the best counts")
    args, flags = parser.parse_known_args()
    sample = ["sample", "Hello", "--model", args.model, "--stream", "--json", "--max-tokens", "1"]
    commands = {
        "kvfork --help": ["-m", "kvfork", "--help"],
        "the libraries' imports": ["-uc", f"{LIBRARIES}; print()"],
        "and kvfork's": ["-uc", f"{LIBRARIES}; from kvfork import LLM; print()"],
        "the first token": ["-m", "kvfork", *sample, *flags],
    }
    rounds = [[first_line(*one) for one in commands.values()] for _ in range(args.runs)]
    print("| up to | seconds |\n| --- | ---: |")
    for name, times in zip(commands, zip(*rounds, strict=True), strict=True):
        print(f"| {name} | {min(times):.2f} |")


if __name__ == "__main__":
    main()
