"""A tree to save, and what it does once it is loaded."""

from dataclasses import asdict, replace

from release.draws import QUESTION

from kvfork import SamplingParams, StructuredOutputsParams

PARAMS = SamplingParams(seed=3, max_tokens=5, ignore_eos=True)
WHY = [{"role": "user", "content": "why?"}]


def grow(llm):
    """With a freed ancestor, a rewind, further turns, and a constraint that is half way."""
    root = llm.branch(QUESTION)
    kids = root.fork(3)
    kids[2].constrain(StructuredOutputsParams(regex="[0-9]{8}:[a-c]{2}"))
    llm.extend(kids, PARAMS)
    grandchildren = kids[0].fork(2)
    kids[0].free()
    for _ in range(2):
        grandchildren[0].append_messages(WHY)
        llm.extend(grandchildren[0], PARAMS)
    kids[1].rewind(2)
    return [root, *grandchildren, *kids[1:]]


def go_on(llm, tree):
    def described(branch):
        names = "token_ids", "token_logprobs", "text", "completion_text", "finished"
        parent = branch.parent and tree.index(branch.parent)
        return {name: getattr(branch, name) for name in names} | {"parent": parent}

    found = {"loaded": list(map(described, tree)), "score": llm.score(tree, [" yes"])}
    tree[1].append_messages(WHY)
    tree[4].rewind(1)
    tree = [*tree, *tree[0].fork(2), *tree[4].fork()]
    outputs = llm.extend(tree, replace(PARAMS, max_tokens=9))
    return found | {"outputs": list(map(asdict, outputs)), "grown": list(map(described, tree))}
