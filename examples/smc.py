"""Sequential Monte Carlo: draw whole solutions in proportion to their probability to a power.

A low temperature sharpens each token's distribution, which is not the same. So it only proposes,
and each particle is weighted by the target over the proposal. One pass gives both logprobs.
"""

import re
from collections import Counter

import torch
from word_problems import NUMBER, as_chat, parse_arguments, same_number

from kvfork import LLM, Branch, SamplingParams

POWER, STEP_TOKENS = 2.0, 16
STEP = SamplingParams(temperature=1 / POWER, max_tokens=STEP_TOKENS, logprobs_mode="both", seed=0)


def resample(particles: list[Branch], weights: torch.Tensor) -> list[Branch]:
    """Systematically. A copy is a fork, and a particle with none gives its blocks back."""
    ends = (weights.cumsum(0) / weights.sum() * len(particles) + torch.rand(())).floor()
    copies = ends.clamp(max=len(particles)).diff(prepend=torch.zeros(1)).int().tolist()
    return [
        kid
        for one, count in zip(particles, copies, strict=True)
        if count
        for kid in one.fork(count)
    ]


def solve(llm: LLM, question: str, n: int, steps: int) -> Counter[str]:
    particles, log_weights = llm.branch(as_chat(question)).fork(n), torch.zeros(n).double()
    for _ in range(steps):
        outputs = llm.extend(particles, STEP)  # One that has finished gains nothing.
        gains = [POWER * one.cumulative_logprob - sum(one.sampling_logprobs) for one in outputs]
        log_weights += torch.tensor(gains)
        if all(one.finished for one in particles):
            break
        weights = log_weights.softmax(0)
        if 1 / weights.square().sum() < n / 2:  # The effective number of particles.
            particles, log_weights = resample(particles, weights), torch.zeros_like(log_weights)
    votes = Counter[str]()
    for particle, weight in zip(particles, log_weights.softmax(0).tolist(), strict=True):
        if particle.finished and (numbers := re.findall(NUMBER, particle.completion_text)):
            votes[numbers[-1].replace(",", "")] += weight
    return votes


args, problems = parse_arguments(__doc__)
torch.manual_seed(0)
right = 0
with LLM(args.model, merge=True) as llm:
    for question, answer in problems:
        votes = solve(llm, question, args.n, max(1, args.max_tokens // STEP_TOKENS))
        found, share = [*votes.most_common(1), (None, 0)][0]
        right += same_number(found, answer)
        print(f"expected {answer}, found {found} with {share:.0%} of the weight")
print(f"{right} of {len(problems)} right")
