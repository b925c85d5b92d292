"""pass@k: the chance that one of k samples is right, estimated without bias from n of them."""

import re
from math import comb
from statistics import fmean

from word_problems import NUMBER, as_chat, parse_arguments, same_number

from kvfork import LLM, SamplingParams


def pass_at(k: int, n: int, right: int) -> float:
    """One minus the share of all choices of k samples that hold no right one."""
    return 1 - comb(n - right, k) / comb(n, k)


args, problems = parse_arguments(__doc__)
params = SamplingParams(n=args.n, temperature=0.8, max_tokens=args.max_tokens, seed=0)
with LLM(args.model, merge=True) as llm:
    results = llm.chat([as_chat(question) for question, _ in problems], params)
counts = []
for (_, answer), result in zip(problems, results, strict=True):
    found = [[None, *re.findall(NUMBER, output.text)][-1] for output in result.outputs]
    counts.append(sum(same_number(number, answer) for number in found))
    print(f"expected {answer}, found by {counts[-1]} of {args.n}")
for k in sorted({2**power for power in range(args.n.bit_length())} | {args.n}):
    print(f"pass@{k} {fmean(pass_at(k, args.n, right) for right in counts):.3f}")
print(f"{sum(map(bool, counts))} of {len(problems)} right")
