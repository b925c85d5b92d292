"""Monte Carlo tree search, with a coroutine for each walker. A node is a branch: a few lines of a
solution. A playout is worth the share of all playouts so far that agree with its answer."""

import asyncio
import math
import re
from collections import Counter
from dataclasses import dataclass, field, replace

from word_problems import NUMBER, as_chat, parse_arguments, same_number

from kvfork import AsyncLLM, Branch, SamplingParams

WALKERS, CHILDREN, EXPLORATION = 4, 3, 0.7
PLAYOUT = SamplingParams(temperature=0.8, seed=0)
STEP = replace(PLAYOUT, max_tokens=32, min_tokens=8, stop="\n")


@dataclass
class Node:
    branch: Branch
    children: list["Node"] = field(default_factory=list)
    opened: int = 0  # Children, with those that are still being written.
    visits: int = 0  # Counted on the way down, so that walkers spread out.
    answers: Counter[str] = field(default_factory=Counter)


def promise(node: Node, parent: Node, root: Node) -> float:
    agreeing = sum(count * root.answers[answer] for answer, count in node.answers.items())
    value = agreeing / max(1, root.answers.total()) / node.visits
    return value + EXPLORATION * math.sqrt(math.log(parent.visits) / node.visits)


async def walk(llm: AsyncLLM, root: Node, max_tokens: int) -> None:
    path = [node := root]
    root.visits += 1
    while node.opened >= CHILDREN and node.children:
        path.append(node := max(node.children, key=lambda one: promise(one, path[-1], root)))
        node.visits += 1
    if not node.branch.finished:
        node.opened += 1
        path.append(child := Node(node.branch.fork(1)[0], visits=1))
        await llm.extend(child.branch, STEP)
        node.children.append(child)
    with path[-1].branch.fork(1)[0] as playout:
        left = max_tokens - (len(playout.token_ids) - len(root.branch.token_ids))
        if left > 0 and not playout.finished:
            await llm.extend(playout, replace(PLAYOUT, max_tokens=left))
        for visited in path:
            visited.answers.update(re.findall(NUMBER, playout.completion_text)[-1:])


async def search(llm: AsyncLLM, question: str, playouts: int, max_tokens: int) -> str | None:
    root, left = Node(llm.branch(as_chat(question))), iter(range(playouts))

    async def walker() -> None:
        for _ in left:
            await walk(llm, root, max_tokens)

    await asyncio.gather(*(walker() for _ in range(WALKERS)))
    return max(root.answers, key=root.answers.get, default=None)


async def main() -> None:
    args, problems = parse_arguments(__doc__)
    async with AsyncLLM(args.model) as llm:
        found = await asyncio.gather(
            *(search(llm, q, args.n, args.max_tokens) for q, _ in problems)
        )
    pairs = [(number, answer) for number, (_, answer) in zip(found, problems, strict=True)]
    for number, answer in pairs:
        print(f"expected {answer}, found {number}")
    print(f"{sum(same_number(*pair) for pair in pairs)} of {len(problems)} right")


asyncio.run(main())
