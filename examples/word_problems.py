"""The problems and the arguments that the examples share."""

import argparse
import json
from pathlib import Path

NUMBER = r"-?\d+(?:,\d{3})*(?:\.\d+)?"
BUILT_IN = [
    ("A crate holds 6 bricks. How many bricks do 4 crates hold?", "24"),
    ("A wall needs 50 bricks, and 20 are laid. How many are left to lay?", "30"),
]


def parse_arguments(
    description: str | None, **required: str
) -> tuple[argparse.Namespace, list[tuple[str, str]]]:
    """`required` are further flags, with their help."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("problems", nargs="?", type=Path, help="JSON Lines in GSM8K's form")
    parser.add_argument("--limit", type=int, default=5, help="problems to try")
    parser.add_argument("--n", type=int, default=16, help="samples or branches at a time")
    parser.add_argument("--max-tokens", type=int, default=200)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, meaning in required.items():
        parser.add_argument(f"--{name.replace('_', '-')}", required=True, help=meaning)
    args = parser.parse_args()
    if args.problems is None:
        return args, BUILT_IN[: args.limit]
    try:
        lines = args.problems.read_text(encoding="utf-8-sig").split("\n")
        rows = [json.loads(line) for line in lines if line.strip()][: args.limit]
        return args, [(r["question"], str(r["answer"]).split("####")[-1].strip()) for r in rows]
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f'{args.problems} is not JSON Lines of "question" and "answer": {error!r}')


def as_chat(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"{question}\nWork step by step, and end with the number."}]


def same_number(found: str | None, answer: str) -> bool:
    return found is not None and float(found.replace(",", "")) == float(answer.replace(",", ""))
