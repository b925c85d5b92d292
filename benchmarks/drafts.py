"""What drafts spare, in steps and in seconds. Run it on an idle machine."""

import argparse
import bisect
import inspect
import json
import random
import re
import subprocess
import time
from dataclasses import replace
from itertools import count
from pathlib import Path
from statistics import median
from typing import NamedTuple

import peers
from workloads import MODELS, TEMPERATURE, TOP_K, TOP_P, Workload, random_prompt

from kvfork import LLM, SamplingParams, StructuredOutputsParams
from kvfork.backends.machine import default_threads

SOLVING = SamplingParams(temperature=0.6, max_tokens=320, seed=0)
RANDOM = SamplingParams(temperature=TEMPERATURE, top_k=TOP_K, top_p=TOP_P, ignore_eos=True, seed=0)
FIELDS = {
    "full_name_of_the_main_person": {"type": "string", "maxLength": 30},
    "number_of_quantities_in_the_problem": {"type": "integer", "minimum": 0, "maximum": 99},
    "whether_the_problem_involves_money": {"type": "boolean"},
    "estimated_difficulty_for_a_student": {"enum": ["easy", "medium", "hard"]},
    "number_of_arithmetic_steps_required": {"type": "integer", "minimum": 0, "maximum": 99},
    "unit_in_which_the_answer_is_given": {"type": "string", "maxLength": 20},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS)}
_SALTS = map(str, count())


class Case(NamedTuple):
    name: str
    prompts: list  # Each has a call of its own.
    params: SamplingParams


def chat(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def apart(params: SamplingParams) -> SamplingParams:
    """In a scope of its own, where nothing is cached or remembered."""
    return replace(params, cache_salt=next(_SALTS))


def steps(model: str, problems: list[str]) -> None:
    names = "1", "8", "8, with 8 remembered"
    totals = {name: [0, 0, 0, 0] for name in names}
    with LLM(model, speculate=True) as llm:
        for problem in problems:
            eight = apart(replace(SOLVING, n=8))
            each = apart(SOLVING), eight, replace(eight, seed=1)
            for name, params in zip(names, each, strict=True):
                before = llm.stats()
                [result] = llm.generate([chat(problem)], params, progress=False)
                after, lengths = llm.stats(), [len(one.token_ids) for one in result.outputs]
                rejected = after.tokens_drafted - after.tokens_accepted
                rejected -= before.tokens_drafted - before.tokens_accepted
                new = max(lengths), after.steps - before.steps, sum(lengths), rejected
                totals[name] = [a + b for a, b in zip(totals[name], new, strict=True)]
    print("| samples | steps with no drafts | with drafts | ratio | times the rows |")
    print("| --- " + "| ---: " * 4 + "|")
    for name, (plain, drafted, tokens, rejected) in totals.items():
        ratio, rows = plain / drafted, 1 + rejected / tokens
        print(f"| {name} | {plain:,} | {drafted:,} | {ratio:.2f}x | {rows:.2f} |", flush=True)


def seconds(model: str, cases: list[Case], runs: int, **options) -> None:
    """The two engines take turns at each prompt, and the ratio is the median of the runs'."""
    print('| workload | tokens | speculate=False, s | "auto", s | ratio | drafted | kept |')
    print("| --- " + "| ---: " * 6 + "|")
    with LLM(model, speculate=False, **options) as plain, LLM(model, **options) as auto:
        for llm in plain, auto:
            llm.generate([[100] * 32], replace(RANDOM, n=4, max_tokens=4))
        for name, prompts, params in cases:
            times, before, tokens = {plain: [0.0] * runs, auto: [0.0] * runs}, auto.stats(), 0
            for run in range(runs):
                for at, prompt in enumerate(prompts):
                    own, results = apart(replace(params, seed=run)), []
                    for llm in (plain, auto)[:: (-1) ** (run + at)]:
                        start = time.perf_counter()
                        results += llm.generate([prompt], own, progress=False)
                        times[llm][run] += time.perf_counter() - start
                    assert results[0] == results[1]
                    tokens += sum(len(output.token_ids) for output in results[0].outputs)
            ratio = median(a / b for a, b in zip(times[plain], times[auto], strict=True))
            after = auto.stats()
            print(
                f"| {name} | {tokens // runs:,} | {median(times[plain]):.2f} "
                f"| {median(times[auto]):.2f} | {ratio:.2f}x "
                f"| {(after.tokens_drafted - before.tokens_drafted) // runs:,} "
                f"| {(after.tokens_accepted - before.tokens_accepted) // runs:,} |",
                flush=True,
            )


def lookup(model: str, cases: list[Case], depths: list[int]) -> None:
    """Its samples differ from kvfork's, so it is compared by the time of a token, with prefill."""
    from transformers import AutoTokenizer

    program, (_, gguf) = peers.lookup_program(), peers.prepare("llama.cpp", model)
    tokenizer = AutoTokenizer.from_pretrained(model)
    print("| workload | llama-lookup's longest draft | tokens | ms a token | ratio |")
    print("| --- " + "| ---: " * 4 + "|")
    for name, prompts, params in cases:
        totals = {depth: [0, 0.0] for depth in (0, *depths)}
        for prompt in prompts:
            text = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
            for depth, total in totals.items():
                options = {
                    "-m": gguf, "-p": text, "-t": default_threads(), "-n": params.max_tokens,
                    "-c": 4096, "--seed": 0, "--temp": params.temperature, "--top-k": 0,
                    "--top-p": 1, "--min-p": 0, "--spec-draft-n-max": depth,
                }  # fmt: skip
                command = [program, "--no-escape", *map(str, sum(options.items(), ()))]
                log = subprocess.run(command, capture_output=True, check=True).stderr
                spent = re.findall(rb"(?:en|de)coded +(\d+) tokens in +([\d.]+) seconds", log)
                total[0] += int(spent[1][0])
                total[1] += sum(float(part) for _, part in spent)
        for depth, (tokens, spent) in totals.items():
            ratio = totals[0][1] / totals[0][0] / (spent / tokens)
            print(f"| {name} | {depth} | {tokens:,} | {1e3 * spent / tokens:.1f} | {ratio:.2f}x |")


def gaining(problems: list[str]) -> list[Case]:
    file = "".join(inspect.getsourcelines(bisect)[0][:100])
    rewrite = (
        f"```python\n{file}```\nWrite out this whole file again, with one change: the docstring "
        'on its first line becomes "Binary search in sorted lists."'
    )
    fitting = replace(SOLVING, structured_outputs=StructuredOutputsParams(json=SCHEMA))
    described = [chat(f"Describe this problem in JSON.\n{one}") for one in problems[:4]]
    return [
        Case("one sample", [chat(one) for one in problems[:6]], SOLVING),
        Case(
            "rewriting 100 lines", [chat(rewrite)], SamplingParams(temperature=0, max_tokens=1400)
        ),
        Case("a schema with long keys", described, fitting),
    ]


def others(problems: list[str]) -> list[Case]:
    """Where drafts have little to offer."""
    cases, rng = [], random.Random(0)
    for text in "128/1/128", "128/8/128", "128/64/64", "2048/32/64":
        one = Workload.parse(text)
        params = replace(RANDOM, n=one.n, max_tokens=one.new)
        cases.append(Case(f"random, {text}", [random_prompt(rng, one.lengths[0])], params))
    hot = replace(RANDOM, temperature=2, top_k=0, top_p=1, max_tokens=128)
    cases.append(Case("128/1/128 at a temperature of 2", cases[0].prompts, hot))
    solving = [replace(SOLVING, n=n, max_tokens=128) for n in (8, 64)]
    return cases + [Case(f"a problem, n = {one.n}", [chat(problems[0])], one) for one in solving]


def main() -> None:
    parts = "steps", "seconds", "lookup", "others"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", type=Path, help="JSON Lines with a question, such as GSM8K")
    parser.add_argument("--limit", type=int, default=10, help="problems whose steps are counted")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--model", choices=MODELS, help="default: 1.7B, and 135M for the others")
    parser.add_argument("--quantization")
    parser.add_argument("--runs", type=int, help="default: 1, and 25 of the others")
    args = parser.parse_args()
    lines = args.problems.read_text("utf-8-sig").splitlines()
    problems = [json.loads(line)["question"] for line in lines if line.strip()]
    large, small = MODELS[args.model or "1.7B"], MODELS[args.model or "135M"]
    if "steps" in args.only:
        steps(large, problems[-args.limit :])
    if "seconds" in args.only:
        seconds(large, gaining(problems), args.runs or 1, quantization=args.quantization)
    if "lookup" in args.only:
        lookup(large, gaining(problems)[:2], [3, 16])
    if "others" in args.only:
        seconds(small, others(problems), args.runs or 25, quantization=args.quantization)


if __name__ == "__main__":
    main()
