"""Starts the next decoding step before the host has seen this one's tokens.

Recording a step and scheduling the next takes the host milliseconds, in which the GPU would idle.
So the runner guesses that every sequence goes on with the token that it drew, and queues that
forward pass behind the draws. The scheduler's next step is then compared with the guess.

A wrong guess changes nothing. It writes to the next slot of a block that had one holder, which no
sequence counts as computed, or else to a spare block. That holds only if every layer keeps full
blocks: a state is overwritten, and only the scheduler knows a window's next slot.
"""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from kvfork.backends.batch import Batch, Ints
from kvfork.backends.records import Records
from kvfork.backends.torch import sampler
from kvfork.backends.torch.runner import DeviceRunner
from kvfork.backends.triton.graphs import GraphedDecoder
from kvfork.core.cache.kinds import Kind
from kvfork.core.closed_form import blocks_for
from kvfork.core.step import Copy
from kvfork.sampling.draw import Draw, Pick

# Guesses that must have been right in a row before one is run, since a wrong one costs a step.
STREAK = 2

Key = tuple[int, int, bytes]  # All that a row depends on: its token, position and earlier blocks.


@dataclass(frozen=True)
class _Guess:
    rows: dict[Key, tuple[int, int]]  # For each, its row and the block that it writes to.
    streak: int
    ran: bool


@dataclass
class LookaheadRunner(DeviceRunner):
    model: GraphedDecoder
    _guess: _Guess | None = field(init=False, default=None)
    # The last batch, if the final states that the model holds are a guess's.
    _displaced: Batch | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        device = self.backend.device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._queued = torch.cuda.Event() if self._stream else None

    def run(self, copies: list[Copy], batch: Batch, draws: list[Draw]) -> list[Pick]:
        guess, self._guess = self._guess, None
        self._displaced = None
        self._wait()
        with self._on_this_thread():
            if not (batch.decodes and len(draws) == len(batch.tokens)):
                return super().run(copies, batch, draws)
            found = self._match(guess, batch) if guess and not copies else None
            if guess and found and guess.ran:
                results = self._adopt(*found, draws)
            else:
                results = self.launch(copies, batch, draws)

            if self._stream:  # The draws are fetched on it, so as not to wait for the guess.
                self._stream.wait_stream(torch.cuda.current_stream())
            following, streak = self._follow(batch), guess.streak + 1 if guess and found else 0
            ran = streak >= STREAK and self._start(following, results)
            with torch.cuda.stream(self._stream):
                picks = sampler.collect(results, draws)
        following.tokens[:] = [token for token, _, _ in picks]
        rows = {key: (row, block) for row, (key, block) in enumerate(self._describe(following))}
        self._guess = _Guess(rows, streak, ran)
        self._displaced = batch if ran or (guess and found and guess.ran) else None
        return picks

    def logits(self, rows: list[int]) -> list[Tensor]:
        self._restore(rows)
        return super().logits(rows)

    def hidden(self, rows: list[int]) -> list[Tensor]:
        self._restore(rows)
        return super().hidden(rows)

    def copy(self, copies: list[Copy]) -> None:
        if copies:
            self._forget()
        super().copy(copies)

    def read(self, kind: Kind, slots: Ints, offsets: Ints) -> Records:
        self._wait()
        return super().read(kind, slots, offsets)

    def write(self, kind: Kind, slots: Ints, offsets: Ints, records: Records) -> None:
        self._forget()
        super().write(kind, slots, offsets, records)

    def _restore(self, rows: list[int]) -> None:
        if rows and self._displaced:
            self.run([], self._displaced, [])  # With no draws, nothing runs ahead of it.

    def _forget(self) -> None:
        """The cache is about to change, and a guess knows its blocks only by their numbers."""
        self._guess = None
        self._wait()

    def _wait(self) -> None:
        """The caller's stream may not be the one that has the last guess."""
        if self._queued:
            with self._on_this_thread():
                self._queued.wait()

    def _match(self, guess: _Guess, batch: Batch) -> tuple[list[int], list[Copy]] | None:
        """The guess's row for each of the batch's, and the spare blocks to move into the pool."""
        rows: list[int] = []
        moves = []
        for key, block in self._describe(batch):
            if key not in guess.rows:
                return None
            row, written = guess.rows[key]
            rows.append(row)
            if written != block:
                moves.append((Kind.FULL, written, block))
        return (rows, moves) if rows == sorted(rows) else None

    def _adopt(self, rows: list[int], moves: list[Copy], draws: list[Draw]) -> list[Tensor]:
        if moves:
            self.backend.copy_blocks(moves)
        if rows != list(range(len(rows))):
            draws = [draw._replace(row=rows[draw.row]) for draw in draws]
        return self._launch_draws(draws)

    def _follow(self, batch: Batch) -> Batch:
        """One position on. A row that begins a block gets a spare one."""
        shape, chunks = self.backend.shape, batch.chunks.copy()
        chunks[:, 0] += 1
        ends = batch.table_lengths(shape.block_size).cumsum()[chunks[:, 0] % shape.block_size == 0]
        tables = np.insert(batch.tables, ends, shape.num_blocks + np.arange(len(ends)))
        return Batch(np.zeros_like(batch.tokens), chunks, tables)

    def _start(self, following: Batch, results: list[Tensor]) -> bool:
        if following.tables.max() >= self.backend.blocks:
            return False
        ran = self.model.replay(following, torch.cat([result[:, 0, 0] for result in results]))
        if self._queued:
            self._queued.record()
        return ran

    def _describe(self, batch: Batch) -> list[tuple[Key, int]]:
        """Each row's key, and the block that it writes to."""
        size, tables = self.backend.shape.block_size, batch.tables
        spans = pairwise([0, *batch.table_lengths(size).cumsum().tolist()])
        rows = zip(batch.tokens.tolist(), batch.chunks[:, 0].tolist(), spans, strict=True)
        return [
            (
                (token, at, tables[first : first + blocks_for(at, size)].tobytes()),
                tables.item(end - 1),
            )
            for token, at, (first, end) in rows
        ]
