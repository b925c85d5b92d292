"""A worker's copy of its client's branches. `trees.py` keeps it up to date."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass

from kvfork.engine.engine import Engine
from kvfork.engine.job import Start
from kvfork.engine.sequence import TokenSequence
from kvfork.text.tokens import Tokens


@dataclass(slots=True)
class _Branch:
    sequence: TokenSequence
    tokens: Tokens  # The client knows these, and sends only what differs from them.


class Branches:
    def __init__(self, tell: Callable[[Callable[[Engine], object]], object]) -> None:
        self._by_key: dict[int, _Branch] = {}
        self._tell = tell

    def __len__(self) -> int:
        return len(self._by_key)

    def start(self, key: int, length: int) -> Start:
        branch = self._by_key[key]
        return Start(branch.tokens.cut(length), branch.sequence)

    def plant(self, key: int, ids: "array[int]", salt: str | None, lora: str | None) -> None:
        tokens = Tokens(ids, salt=salt, lora=lora)
        self._by_key[key] = _Branch(TokenSequence(tokens), tokens)

    def fork(self, keys: list[int], source: int, length: int, shares: bool) -> None:
        """New branches with some of another's tokens. Without `shares`, a job gives them cache."""
        parent = self._by_key[source]
        tokens = parent.tokens.cut(length)
        children = [TokenSequence(tokens) for _ in keys]
        self._by_key.update(zip(keys, (_Branch(one, tokens) for one in children), strict=True))
        if shares:
            self._tell(lambda engine: engine.fork(parent.sequence, children))

    def write(self, key: int, keep: int, ids: "array[int]") -> None:
        branch = self._by_key[key]
        old = branch.tokens
        branch.tokens = Tokens(ids, old.cut(keep) if keep else None, None, old.salt, old.lora)

    def grow(self, key: int, keep: int, ids: "array[int]") -> None:
        """`write`, of tokens that a job has drawn. Their cache is found only by those very ones."""
        branch = self._by_key[key]
        if (drawn := branch.sequence.base).length == keep + len(ids) and drawn.ids(keep) == ids:
            branch.tokens = drawn
        else:  # It was aborted.
            self.write(key, keep, ids)

    def rebase(self, key: int, length: int) -> None:
        branch = self._by_key[key]
        tokens = branch.tokens.cut(length)
        self._tell(lambda engine: engine.rebase(branch.sequence, tokens))

    def free(self, key: int) -> None:
        sequence = self._by_key.pop(key).sequence
        self._tell(lambda engine: engine.free(sequence))
