"""The call that asks a classification head, for the library, the server and vLLM's interface."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvfork.backends.classifier import Classifier
from kvfork.client.calls import ResultCall
from kvfork.client.client import Client
from kvfork.client.forest import Node, descendants_first
from kvfork.engine.jobs.read import ReadJob
from kvfork.engine.jobs.read_tree import Ids, ReadTreeJob
from kvfork.models.classifier import ClassifierSpec


class Unplanted(NamedTuple):
    """Tokens that are no branch of this model's."""

    ids: Sequence[int]
    salt: str | None = None  # As `salt_of` gives it.
    lora: str | None = None


class RewardsCall(ResultCall[Tensor]):
    """Its result is on the host."""

    def __init__(self, client: Client, prompts: Sequence[Node | Unplanted]) -> None:
        spec, head = client.limits.need_classifier(), client.classifier
        assert head
        wanted = [one if isinstance(one, Node) else _unpadded(spec, one) for one in prompts]
        nodes = list(dict.fromkeys(one for one in wanted if isinstance(one, Node)))
        reads = {nodes[at]: _read(head, nodes[at]) for at in descendants_first(nodes)}
        scopes = defaultdict[tuple[str | None, str | None], list[Ids]](list)
        for one in wanted:
            if isinstance(one, Unplanted):
                scopes[one.salt, one.lora].append(tuple(one.ids))
        trees = {scope: ReadTreeJob(some, head, *scope) for scope, some in scopes.items()}

        def row(one: Node | Unplanted) -> Tensor:
            if isinstance(one, Node):
                return reads[one].row
            return trees[one.salt, one.lora].rows[tuple(one.ids)]

        def result() -> Tensor:
            none = torch.empty(0, len(spec.labels), dtype=torch.float32, device="cpu")
            return torch.stack(list(map(row, wanted))).cpu() if wanted else none

        super().__init__([*reads.values(), *trees.values()], result)


def activated(spec: ClassifierSpec, logits: Tensor) -> Tensor:
    """What vLLM calls `probs`, which follows the loss that transformers trains the head with."""
    if spec.problem_type == "regression":
        return logits
    apart = spec.problem_type == "multi_label_classification" or len(spec.labels) == 1
    return logits.sigmoid() if apart else logits.softmax(1)


def _unpadded(spec: ClassifierSpec, prompt: Unplanted) -> Unplanted:
    ids = tuple(prompt.ids)
    return prompt._replace(ids=ids[: spec.read_length(len(ids), reversed(ids))])


def _read(head: Classifier, node: Node) -> ReadJob:
    prompt = node.as_prompt()
    length = head.spec.read_length(prompt.tokens.length, reversed(prompt.tokens))
    return ReadJob(prompt._replace(tokens=prompt.tokens.cut(length)), "hidden", head)
