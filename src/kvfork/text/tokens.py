"""Lists of token ids that never change, and share what they begin with."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from typing import Any


def salt_of(cache_salt: str | None) -> str | None:
    """A digest, since a user's salt is a secret, and saved branches hold this."""
    return cache_salt and sha256(cache_salt.encode(errors="surrogatepass")).hexdigest()


class Tokens:
    """Those of `parent`, and then a run of its own. Adding and cutting copy nothing."""

    __slots__ = (
        "_depth", "_ids", "_jump", "_logprobs", "group", "length", "lora", "mask", "parent",
        "salt", "start",
    )  # fmt: skip

    def __init__(
        self,
        ids: Iterable[int] = (),
        parent: "Tokens | None" = None,
        logprobs: Sequence[float] | None = None,
        salt: str | None = None,
        lora: str | None = None,
    ) -> None:
        """Tokens share cache only within one `salt` and `lora`, which descendants inherit."""
        self.salt: str | None = parent.salt if parent else salt
        self.lora: str | None = parent.lora if parent else lora
        self._ids = array("i", ids)
        self._logprobs = None if logprobs is None else array("d", logprobs)
        self.parent = parent
        self.start: int = parent.length if parent else 0
        self.length: int = self.start + len(self._ids)
        self.mask: Any = None  # The repetition penalty's memo.
        self.group: bytes | None = None  # The drafter's: the key under which it has learnt the run.
        # Jumps of skew-binary lengths reach any ancestor in a logarithmic number of moves.
        self._depth: int = parent._depth + 1 if parent else 0
        self._jump: Tokens | None = parent
        near = parent._jump if parent else None
        if parent and near and near._jump and parent._depth + near._jump._depth == 2 * near._depth:
            self._jump = near._jump

    def plus(self, ids: Sequence[int], logprobs: Sequence[float] | None = None) -> "Tokens":
        """`logprobs` are those of tokens that were drawn."""
        return Tokens(ids, self, logprobs) if ids else self

    def cut(self, length: int) -> "Tokens":
        """The first `length` tokens."""
        run = self.run_with(length - 1)
        if run.length == length:
            return run
        view = Tokens((), run.parent, salt=run.salt, lora=run.lora)
        view._ids, view._logprobs, view.length = run._ids, run._logprobs, length
        view.group = run.group
        return view

    def common(self, other: "Tokens") -> int:
        """How many first tokens are one and the same, by descent. Equal ids do not count."""
        a: Tokens | None = self
        b: Tokens | None = other
        while a and b:
            if a._ids is b._ids:
                return min(a.length, b.length)
            a, b = (a.parent, b) if a._depth > b._depth else (a, b.parent)
        return 0

    def ids(self, start: int = 0, stop: int | None = None) -> "array[int]":
        stop = self.length if stop is None or stop > self.length else stop
        if self.start <= start <= stop:
            return self._ids[start - self.start : stop - self.start]
        found = array("i")
        for run in self._runs(start, stop):
            found += run._ids[max(0, start - run.start) : min(stop, run.length) - run.start]
        return found

    def logprobs(self) -> list[float | None]:
        """None where a token was supplied."""
        found: list[float | None] = []
        for run in self._runs(0, self.length):
            count = run.length - run.start
            found += [None] * count if run._logprobs is None else run._logprobs[:count]
        return found

    def own(self) -> "tuple[array[int], array[float] | None]":
        """The ids and logprobs of its run, which may go on past its end. Its cuts share these."""
        return self._ids, self._logprobs

    def run_with(self, position: int) -> "Tokens":
        """The ancestor whose own run has the token at `position`."""
        run = self
        while run.start > position and run.parent:
            run = run._jump if run._jump and run._jump.length > position else run.parent
        return run

    def __iter__(self) -> Iterator[int]:
        return iter(self.ids())

    def __reversed__(self) -> Iterator[int]:
        run: Tokens | None = self
        while run:
            yield from map(run._ids.__getitem__, reversed(range(run.length - run.start)))
            run = run.parent

    def _runs(self, start: int, stop: int) -> list["Tokens"]:
        runs, run = [], self.run_with(stop - 1) if start < stop else None
        while run and run.length > start:
            runs.append(run)
            run = run.parent
        return runs[::-1]
