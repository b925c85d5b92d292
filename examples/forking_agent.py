"""An agent that forks at each tool call: every distinct call is run, and followed to an answer."""

import argparse
import asyncio
import operator
from collections import Counter
from typing import Literal

from kvfork import AsyncLLM, Branch, SamplingParams

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculate(a: int, sign: Literal["+", "-", "*", "/"], b: int) -> str:
    """Do one step of arithmetic.

    Args:
        a: The first number.
        sign: The operation.
        b: The second number.
    """
    return "undefined" if (sign, b) == ("/", 0) else str(OPERATORS[sign](a, b))


async def explore(llm: AsyncLLM, branch: Branch, calls_left: int) -> Counter[str]:
    """Each fork keeps the tokens that it drew, so nothing before a result is computed again."""
    params = SamplingParams(temperature=0.8, max_tokens=args.max_tokens, seed=0)
    forks = branch.fork(args.n)
    outputs = await llm.extend(forks, params, tool_choice="calculate" if calls_left else "none")
    if not calls_left:
        return Counter(output.message["content"].strip() for output in outputs)
    distinct = {}
    for fork, output in zip(forks, outputs, strict=True):
        for call in output.message.get("tool_calls", []):  # A reply that was cut off has none.
            arguments = call["function"]["arguments"]
            answer = {"role": "tool", "tool_call_id": call["id"], "content": calculate(**arguments)}
            fork.append_messages([answer])
            distinct[f"{arguments} = {answer['content']}"] = fork
    for name in distinct:
        print("  " * (args.calls - calls_left) + name)
    found = await asyncio.gather(*(explore(llm, one, calls_left - 1) for one in distinct.values()))
    return sum(found, Counter())


async def main() -> None:
    async with AsyncLLM(args.model) as llm:
        root = llm.branch([{"role": "user", "content": args.question}], tools=[calculate])
        answers = await explore(llm, root, args.calls)
        print(f"{answers.total()} answers; the commonest: {answers.most_common(1)}")
        print(f"{llm.stats().tokens_computed} tokens were computed")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question", nargs="?", default="What is 12 * 7 + 5?")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
for flag, default in (("--n", 3), ("--calls", 2), ("--max-tokens", 96)):
    parser.add_argument(flag, type=int, default=default)
args = parser.parse_args()
asyncio.run(main())
