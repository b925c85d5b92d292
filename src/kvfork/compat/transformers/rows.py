"""The next-token logits of a batch whose rows grow by one token a call."""

from collections import defaultdict
from functools import partial

import torch
from torch import Tensor

from kvfork.branch import Branch, nodes_of
from kvfork.client import blocking, calls
from kvfork.client.client import Client
from kvfork.text.chat import Chat

_TOKEN_BYTES = 4


class Rows:
    """A row is known by its tokens: equal rows are one branch, and beams find their parents."""

    def __init__(self, client: Client, padding: list[int], final_tokens: frozenset[int]) -> None:
        self._client = client
        self._padding = padding
        self._final_tokens = final_tokens
        self._open = list(range(len(padding)))
        self._branches: dict[bytes, Branch] = {}

    def logits(self, input_ids: Tensor) -> Tensor:
        ids, client = input_ids.to("cpu", torch.int32).numpy(), self._client
        if self._branches:
            left = [row for row in self._open if ids[row, -1] not in self._final_tokens]
            self._open = left or self._open[:1]  # On a GPU, transformers may run a step too many.
        keys = {row: ids[row, self._padding[row] :].tobytes() for row in self._open}
        distinct = list(dict.fromkeys(keys.values()))
        self._branches = self._grow(distinct) if self._branches else self._plant(distinct)
        call = calls.next_logits(nodes_of(client, list(self._branches.values())))
        found = dict(zip(self._branches, blocking.run(client, call), strict=True))
        filler = next(iter(found.values()))  # For the rows that have ended.
        return torch.stack([found[keys[row]] if row in keys else filler for row in range(len(ids))])

    def _plant(self, keys: list[bytes]) -> dict[bytes, Branch]:
        forest, handle = self._client.forest, partial(Branch, self._client)
        return {key: forest.plant(_tokens(key), Chat(), handle) for key in keys}

    def _grow(self, keys: list[bytes]) -> dict[bytes, Branch]:
        """Branches that have no child are dropped, which frees them."""
        families, grown = defaultdict[bytes, list[bytes]](list), dict[bytes, Branch]()
        for key in keys:
            families[key[:-_TOKEN_BYTES]].append(key)
        for key, children in families.items():
            parent = self._branches[key]
            forks = parent.fork(len(children) - 1) if len(children) > 1 else []
            grown.update(zip(children, [parent, *forks], strict=True))
        for key, branch in grown.items():
            branch.append(_tokens(key[-_TOKEN_BYTES:]))
        return grown


def _tokens(key: bytes) -> list[int]:
    return memoryview(key).cast("i").tolist()
