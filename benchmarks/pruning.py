"""The tokens that DeepConf's pruning saves on GSM8K, and the accuracy with and without it.

A pruned sample is the start of the whole one with its seed. So each problem is drawn once, whole,
and kept in a folder; every rule is replayed on that; and `--check` has the engine prune for real.
"""

import argparse
import asyncio
import json
from collections import Counter
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean

import numpy as np
from workloads import MODELS

from kvfork import LLM, AsyncLLM, SamplingParams
from kvfork.grading.comparison import Answers, comparison_of

PARAMS = SamplingParams(n=16, temperature=0.7, max_tokens=400, seed=0)
WARM_UP = 4  # Samples that are drawn whole, and set the threshold.
KEEP = {"high": 90, "low": 10}  # The percentage of those that would pass it, as in the paper.
WINDOWS = 16, 64
AT_ONCE = 3  # Problems, so that steps stay full while one's last samples end.


def chat(problem: dict) -> list[dict]:
    return [{"role": "user", "content": problem["question"]}]


async def draw(llm: AsyncLLM, problems: dict[Path, dict]) -> None:
    left = iter([path for path in problems if not path.exists()])

    async def work() -> None:
        for path in left:
            [result] = await llm.chat(chat(problems[path]), replace(PARAMS, top_logprobs=20))
            samples = [
                {name: getattr(one, name) for name in ("text", "finish_reason", "token_logprobs")}
                | {"confidences": [-fmean(top.values()) for top in one.top_logprobs]}
                for one in result.outputs
            ]
            path.with_suffix(".new").write_text(json.dumps(samples))
            path.with_suffix(".new").replace(path)

    await asyncio.gather(*(work() for _ in range(AT_ONCE)))


def means(sample: dict, window: int) -> np.ndarray:
    size = min(window, len(sample["confidences"]))
    return np.convolve(sample["confidences"], np.ones(size) / size, "valid")


def threshold(samples: list[dict], window: int, keep: int) -> float:
    return float(np.percentile([means(one, window).min() for one in samples[:WARM_UP]], 100 - keep))


def length_under(sample: dict, window: int, least: float) -> int:
    below = np.flatnonzero(means(sample, window) < least)
    return min(len(sample["confidences"]), window + int(below[0]) if below.size else 1 << 30)


def credit(votes: list[tuple[dict, float]]) -> float:
    """A tie shares it."""
    sums = Counter()
    for sample, weight in votes:
        if sample["answer"] is not None:
            sums[sample["answer"], sample["right"]] += weight
    leaders = [right for (_, right), votes in sums.items() if votes == max(sums.values())]
    return fmean(leaders or [0])


def plain(samples: list[dict]) -> tuple[int, float]:
    return sum(len(one["confidences"]) for one in samples), credit([(one, 1) for one in samples])


def weighted(samples: list[dict], window: int) -> tuple[int, float]:
    return plain(samples)[0], credit([(one, means(one, window).min()) for one in samples])


def pruned(samples: list[dict], window: int, keep: int) -> tuple[int, float]:
    least = threshold(samples, window, keep)
    tokens = sum(length_under(one, window, least) for one in samples[WARM_UP:])
    lowest = [(one, means(one, window).min()) for one in samples]
    return plain(samples[:WARM_UP])[0] + tokens, credit([one for one in lowest if one[1] >= least])


def report(drawn: list[list[dict]]) -> None:
    rules = {f"majority of {n}": [plain(one[:n]) for one in drawn] for n in (16, 12, 8, 1)}
    for window in WINDOWS:
        rules[f"weighted, window {window}"] = [weighted(one, window) for one in drawn]
    for window, (name, keep) in product(WINDOWS, KEEP.items()):
        rules[f"DeepConf-{name}, window {window}"] = [pruned(one, window, keep) for one in drawn]
    print(f"{len(drawn)} problems\n| rule | tokens | saved | accuracy | against the first row |")
    print("| --- " + "| ---: " * 4 + "|")
    all_tokens, baseline = np.array(rules["majority of 16"]).T
    for name, rows in rules.items():
        tokens, right = np.array(rows).T
        error = 196 * np.std(right - baseline, ddof=1) / len(right) ** 0.5
        print(
            f"| {name} | {tokens.sum():,.0f} | {1 - tokens.sum() / all_tokens.sum():.0%} "
            f"| {right.mean():.1%} | {100 * (right - baseline).mean():+.1f} ± {error:.1f} |"
        )


def graded(samples: list[dict], problem: dict) -> list[dict]:
    answers, reference = Answers(math := comparison_of("math")), math.reference(problem["answer"])
    for one in samples:
        found = math.find(one["text"]) if one["finish_reason"] == "stop" else None
        one["answer"] = found and answers.canonical(found)
        one["right"] = bool(found) and math.same(reference, one["answer"])
    return samples


def check(llm: LLM, problem: dict, samples: list[dict]) -> None:
    window = WINDOWS[0]
    params = replace(
        PARAMS, min_confidence=threshold(samples, window, 10), confidence_window=window
    )
    [result] = llm.chat(chat(problem), params)
    for output, whole in zip(result.outputs, samples, strict=True):
        length = length_under(whole, window, params.min_confidence)
        assert output.token_logprobs == whole["token_logprobs"][:length]
    print("the engine prunes as the replay does:", Counter(o.finish_reason for o in result.outputs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", type=Path, help="GSM8K's JSON Lines")
    parser.add_argument("folder", type=Path, help="keeps the samples, so that a run can go on")
    parser.add_argument("--limit", type=int, help="problems to take")
    parser.add_argument("--part", type=int, nargs=2, metavar=("I", "OF"), help="only draw a share")
    parser.add_argument("--check", type=int, default=2, help="problems to prune in the engine")
    parser.add_argument("--model", choices=MODELS, default="1.7B")
    parser.add_argument("--quantization", default="int8")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    lines = [line for line in args.problems.read_text("utf-8-sig").split("\n") if line.strip()]
    folder = args.folder / f"{args.model}-{args.quantization}"
    folder.mkdir(parents=True, exist_ok=True)
    problems = [(folder / f"{at}.json", json.loads(one)) for at, one in enumerate(lines)]
    problems, (first, stride) = problems[: args.limit], args.part or (0, 1)
    options = {"quantization": args.quantization, "threads": args.threads, "merge": True}
    with AsyncLLM(MODELS[args.model], **options) as llm:
        asyncio.run(draw(llm, dict(problems[first::stride])))
    if args.part:
        return
    drawn = [graded(json.loads(path.read_text()), problem) for path, problem in problems]
    report(drawn)
    with LLM(MODELS[args.model], **options) as llm:
        for (_, problem), samples in zip(problems[: args.check], drawn, strict=False):
            check(llm, problem, samples)


if __name__ == "__main__":
    main()
