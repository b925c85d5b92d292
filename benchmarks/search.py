"""What merging, votes that stop early and saved branches spare. Run it on an idle machine."""

import argparse
import json
import random
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from workloads import MODELS, best_time, random_prompt

from kvfork import LLM, SamplingParams

NUMBER = r"-?\d+(?:,\d{3})*(?:\.\d+)?"
NAME = r"[A-Z]\w+"
COUNTRIES = (
    "Argentina Australia Austria Belgium Brazil Canada Chile China Colombia Cuba Denmark Egypt "
    "Ethiopia Finland France Germany Ghana Greece Hungary India Indonesia Iran Ireland Italy Japan "
    "Kenya Morocco Nepal Nigeria Norway Peru Poland Portugal Senegal Spain Sweden Switzerland "
    "Thailand Turkey Vietnam"
)


class Task(NamedTuple):
    name: str
    questions: list[str]
    answer: str  # Its pattern.
    max_tokens: int

    @property
    def chats(self) -> list[list[dict[str, str]]]:
        return [[{"role": "user", "content": question}] for question in self.questions]

    def params(self, n: int) -> SamplingParams:
        return SamplingParams(n=n, temperature=0.7, max_tokens=self.max_tokens, seed=0)


def tasks_of(problems: Path | None, limit: int | None) -> list[Task]:
    capitals = [f"What is the capital of {country}?" for country in COUNTRIES.split()]
    tasks = [Task("capitals", capitals, NAME, 16)]
    if problems:
        lines = problems.read_text("utf-8-sig").splitlines()
        asked = [json.loads(line)["question"] for line in lines if line.strip()][:limit]
        for name, request, tokens in (
            ("the number alone", "Answer with the number alone.", 16),
            ("worked solutions", "Work step by step, and end with the number.", 200),
        ):
            tasks.append(Task(name, [f"{one}\n{request}" for one in asked], NUMBER, tokens))
    return tasks


def cost(llm: LLM, action):
    """Its result, its seconds and the tokens that it computed, from an empty cache."""
    llm.release_cache()
    before, start = llm.stats().tokens_computed, time.perf_counter()
    result = action()
    return result, time.perf_counter() - start, llm.stats().tokens_computed - before


def merging(model: str, tasks: list[Task]) -> None:
    print("| 32 samples of | questions | tokens computed | merged | seconds | merged | ratio |")
    print("| --- " + "| ---: " * 6 + "|")
    with LLM(model, speculate=False) as apart, LLM(model, speculate=False, merge=True) as merged:

        def row(name: str, chats: list, params: SamplingParams, runs: int) -> None:
            rounds = [
                [cost(llm, partial(llm.chat, chats, params, progress=False)) for llm in order]
                for order in [(apart, merged), (merged, apart)] * runs
            ]
            rounds = [pair[::-1] if at % 2 else pair for at, pair in enumerate(rounds)]
            (plain, _, tokens), (same, _, fewer) = rounds[0]
            assert [one.outputs for one in plain] == [one.outputs for one in same]
            slow, fast = (median(pair[side][1] for pair in rounds) for side in (0, 1))
            ratio = median(pair[0][1] / pair[1][1] for pair in rounds)
            print(
                f"| {name} | {len(chats)} | {tokens:,} | {fewer:,} | {slow:.2f} | {fast:.2f} "
                f"| {ratio:.2f}x |",
                flush=True,
            )

        for task in tasks:
            if task.max_tokens <= 16:
                row(task.name, task.chats[:40], task.params(32), 1)
        noise = replace(tasks[0].params(32), temperature=1e3, ignore_eos=True)
        row("random tokens", tasks[0].chats[:1], noise, 10)


def voting(model: str, tasks: list[Task]) -> None:
    print("| task | questions | tokens at n = 40 | by vote | saved | samples a vote | agree |")
    print("| --- " + "| ---: " * 6 + "|")
    with LLM(model, speculate=False, merge=True) as llm:
        for task in tasks:
            chats, params = task.chats, task.params(40)
            fixed, _, tokens = cost(llm, partial(llm.chat, chats, params, progress=False))
            # This model runs on past a short answer, and its tasks cut it off there on purpose.
            vote = partial(llm.vote, chats, task.answer, params, cut_off=True, progress=False)
            votes, _, fewer = cost(llm, vote)
            agreed = sum(
                vote.answer == next(iter(result.vote(task.answer, cut_off=True)), None)
                for vote, result in zip(votes, fixed, strict=True)
            )
            samples = sum(len(vote.result.outputs) for vote in votes) / len(votes)
            print(
                f"| {task.name} | {len(chats)} | {tokens:,} | {fewer:,} | {1 - fewer / tokens:.0%} "
                f"| {samples:.1f} | {agreed} |",
                flush=True,
            )


def saving(model: str, _: list[Task]) -> None:
    """Either way, the clock stops when the branch has its next logprobs."""
    prompt = random_prompt(random.Random(0), 4096)
    with LLM(model, speculate=False, prefix_cache=False) as llm, TemporaryDirectory() as folder:
        path = Path(folder, "branch.safetensors")
        computing = best_time(lambda: llm.next_logprobs(llm.branch(prompt)), 2)
        llm.next_logprobs(branch := llm.branch(prompt))
        writing = best_time(lambda: llm.save(branch, path), 2)
        loading = best_time(lambda: llm.next_logprobs(llm.load(path)))
        print(
            f"4,096 tokens: computed in {computing:.2f} s, saved in {writing:.2f} s "
            f"({path.stat().st_size >> 20} MiB), loaded in {loading:.3f} s: "
            f"{computing / loading:.0f}x"
        )


def main() -> None:
    parts = {part.__name__: part for part in (merging, voting, saving)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="?", type=Path, help="JSON Lines with a question each")
    parser.add_argument("--limit", type=int, help="problems to take")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--model", choices=MODELS, default="135M")
    args = parser.parse_args()
    for name in args.only:
        parts[name](MODELS[args.model], tasks_of(args.problems, args.limit))
        print()


if __name__ == "__main__":
    main()
