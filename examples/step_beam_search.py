"""Step-level beam search: one model writes steps, and a process reward model keeps the best."""

import re

from word_problems import NUMBER, as_chat, parse_arguments, same_number

from kvfork import LLM, Branch, SamplingParams

KEEP, STEP_TOKENS = 4, 64
STEP = SamplingParams(temperature=0.8, max_tokens=STEP_TOKENS, stop="\n\n", seed=0)


def judge(prm: LLM, branches: list[Branch]) -> list[float]:
    """The log-odds that each is right so far. Their earlier steps are in its cache."""
    logits = prm.rewards(branches)
    return (logits[:, 0] if logits.shape[1] == 1 else logits[:, -1] - logits[:, 0]).tolist()


def search(policy: LLM, prm: LLM, question: str, width: int, depth: int) -> Branch:
    best = [policy.branch(as_chat(question))]
    for _ in range(depth):
        if not (growing := [branch for branch in best if not branch.finished]):
            break
        children = [c for b in growing for c in b.fork(max(1, width // len(growing)))]
        policy.extend(children, STEP)
        rivals = children + [branch for branch in best if branch.finished]
        scores = dict(zip(rivals, judge(prm, rivals), strict=True))
        best = sorted(rivals, key=scores.get, reverse=True)[:KEEP]
    return best[0]


args, problems = parse_arguments(
    __doc__, reward_model="one with a classification head, and the vocabulary of --model"
)
right = 0
with LLM(args.model) as policy, LLM(args.reward_model) as prm:
    for question, answer in problems:
        best = search(policy, prm, question, args.n, max(1, args.max_tokens // STEP_TOKENS))
        found = [None, *re.findall(NUMBER, best.completion_text)][-1]
        right += same_number(found, answer)
        print(f"expected {answer}, found {found}")
    print(f"the reward model computed {prm.stats().tokens_computed} tokens")
print(f"{right} of {len(problems)} right")
