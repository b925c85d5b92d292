"""An agent that forks at each tool call: every distinct call is run, and followed to an answer."""

import argparse
import asyncio
import operator
from collections import Counter
from typing import Literal

from kvfork import AsyncLLM, SamplingParams

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculate(a: int, sign: Literal["+", "-", "*", "/"], b: int) -> str:
    """Do one step of arithmetic.

    Args:
        a: The first number.
        sign: The operation.
        b: The second number.
    """
    return "undefined" if (sign, b) == ("/", 0) else str(OPERATORS[sign](a, b))


async def explore(llm: AsyncLLM, messages: list[dict], calls_left: int) -> Counter[str]:
    """The n replies share the conversation's cache, and the prefix cache keeps it for theirs."""
    params = SamplingParams(n=args.n, temperature=0.8, max_tokens=args.max_tokens, seed=0)
    choice = "calculate" if calls_left else "none"
    [result] = await llm.chat(messages, params, tools=[calculate], tool_choice=choice)
    replies = [output.message for output in result.outputs]
    if not calls_left:
        return Counter(reply["content"].strip() for reply in replies)
    forks = {}
    for reply in replies:
        for call in reply.get("tool_calls", []):  # A reply that was cut off has none.
            arguments = call["function"]["arguments"]
            answer = {"role": "tool", "tool_call_id": call["id"], "content": calculate(**arguments)}
            forks[f"{arguments} = {answer['content']}"] = [*messages, reply, answer]
    for name in forks:
        print("  " * (args.calls - calls_left) + name)
    found = await asyncio.gather(*(explore(llm, fork, calls_left - 1) for fork in forks.values()))
    return sum(found, Counter())


async def main() -> None:
    async with AsyncLLM(args.model) as llm:
        answers = await explore(llm, [{"role": "user", "content": args.question}], args.calls)
        print(f"{answers.total()} answers; the commonest: {answers.most_common(1)}")
        print(f"{llm.stats().prefix_hit_tokens} tokens came from the cache")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question", nargs="?", default="What is 12 * 7 + 5?")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
for flag, default in (("--n", 3), ("--calls", 2), ("--max-tokens", 96)):
    parser.add_argument(flag, type=int, default=default)
args = parser.parse_args()
asyncio.run(main())
