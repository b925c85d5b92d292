"""The next-token logits of a batch whose rows grow by one token a call."""

from collections import defaultdict

import torch
from torch import Tensor

from kvfork.backends.devices import selected
from kvfork.engine.loop import Engine, Job, TokenSequence
from kvfork.sampling.draw import Draw, Pick

_TOKEN_BYTES = 4


class Rows:
    """A row is known by its tokens: equal rows run once, and beams find their parents."""

    def __init__(self, engine: Engine, padding: list[int], final_tokens: frozenset[int]) -> None:
        self._engine = engine
        self._padding = padding
        self._final_tokens = final_tokens
        self._open = list(range(len(padding)))
        self._sequences: dict[bytes, TokenSequence] = {}

    def logits(self, input_ids: Tensor) -> Tensor:
        ids = input_ids.to("cpu", torch.int32).numpy()
        if self._sequences:
            left = [row for row in self._open if ids[row, -1] not in self._final_tokens]
            self._open = left or self._open[:1]  # On a GPU, transformers may run a step too many.
        keys = {row: ids[row, self._padding[row] :].tobytes() for row in self._open}
        with self._engine.turn():
            distinct = dict.fromkeys(keys.values())
            if self._sequences:
                self._sequences = self._grow(list(distinct))
            else:
                self._sequences = {key: self._engine.create(_tokens(key)) for key in distinct}
        with selected(self._engine.runner.backend.device):
            found = _Forward(self._engine, list(self._sequences.values())).run()
        filler = next(iter(found.values()))  # For the rows that have ended.
        rows = range(len(ids))
        return torch.stack([found[self._sequences[keys[r]]] if r in keys else filler for r in rows])

    def _grow(self, keys: list[bytes]) -> dict[bytes, TokenSequence]:
        families, grown = defaultdict[bytes, list[bytes]](list), {}
        for key in keys:
            families[key[:-_TOKEN_BYTES]].append(key)
        for key, sequence in self._sequences.items():
            if key not in families:
                self._engine.release(sequence)
        for key, children in families.items():
            parent = self._sequences[key]
            parent.extend([0])  # A fork may differ in its last token, which each child sets.
            sequences = [parent, *self._engine.fork(parent, len(children) - 1)]
            for child, sequence in zip(children, sequences, strict=True):
                sequence.tokens[-1] = _tokens(child)[-1]
                grown[child] = sequence
        return grown


class _Forward(Job):
    """Draws nothing. It has the engine to itself, so it reads each step's logits afterwards."""

    def __init__(self, engine: Engine, sequences: list[TokenSequence]) -> None:
        super().__init__(engine)
        self._sequences = sequences
        self._left = len(sequences)
        self._ready: list[TokenSequence] = []  # In the order of the step's output rows.

    @torch.inference_mode()
    def run(self) -> dict[TokenSequence, Tensor]:
        found: dict[TokenSequence, Tensor] = {}
        for _ in self.engine.drive([self]):
            logits = self.engine.runner.logits(list(range(len(self._ready))))
            found.update(zip(self._ready, logits, strict=True))
            self._ready = []
        return found

    def start(self) -> None:
        for sequence in self._sequences:
            self.engine.submit(sequence, self)

    def draws(self, sequence: TokenSequence, rows: range) -> list[Draw]:
        return []

    def accept(self, sequence: TokenSequence, picks: list[Pick]) -> None:
        self.engine.pause(sequence)
        self._ready.append(sequence)
        self._left -= 1
        self.done = not self._left


def _tokens(key: bytes) -> memoryview:
    return memoryview(key).cast("i")
