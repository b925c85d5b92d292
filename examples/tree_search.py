"""Step-wise tree search: fork, write one step, score it, and keep the best branches."""

import re

from word_problems import NUMBER, as_chat, parse_arguments, same_number

from kvfork import LLM, Branch, SamplingParams

KEEP, STEP_TOKENS = 4, 40
STEP = SamplingParams(temperature=0.8, max_tokens=STEP_TOKENS, min_tokens=8, stop="\n", seed=0)


def judge(llm: LLM, branches: list[Branch]) -> list[float]:
    """The log-odds that the model approves of each. A trained verifier would go here."""
    probes = [branch.fork(1)[0] for branch in branches]
    for probe in probes:
        probe.append_messages([{"role": "user", "content": "Is this right so far? Yes or No."}])
    return [yes - no for yes, no in llm.score(probes, ["Yes", "No"])]


def search(llm: LLM, question: str, width: int, depth: int) -> list[Branch]:
    best = [llm.branch(as_chat(question))]
    for _ in range(depth):
        if all(branch.finished for branch in best):
            break
        fan_out = max(1, width // len(best))
        children = [c for b in best for c in ([b] if b.finished else b.fork(fan_out))]
        llm.extend(children, STEP)
        scores = dict(zip(children, judge(llm, children), strict=True))
        # Branches that nothing refers to any more give their blocks back.
        best = sorted(children, key=scores.get, reverse=True)[:KEEP]
    return best


args, problems = parse_arguments(__doc__)
right = 0
with LLM(args.model) as llm:
    for question, answer in problems:
        best = search(llm, question, args.n, depth=max(1, args.max_tokens // STEP_TOKENS))
        found = [None, *re.findall(NUMBER, best[0].completion_text)][-1]
        right += same_number(found, answer)
        print(f"expected {answer}, found {found}")
    print(llm.tree())
print(f"{right} of {len(problems)} right")
