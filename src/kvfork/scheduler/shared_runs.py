"""Which blocks the chunks of a step have in common, read from the pool's links.

A *run* is a stretch of blocks that the same chunks hold, so attention reads it once for them all:

    chunk 0 ─┐                  ┌─ [7] [9]        runs       start  blocks  holders
    chunk 1 ─┼─ [0] [1] [2] ────┼─ [8]            [0 1 2]    0      3       0 1 2
    chunk 2 ─┘                  └─ [3] [4]        [7 9]      3      2       0          and so on
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvfork.scheduler.kinds import Kind
from kvfork.scheduler.kv_cache.base import Cache
from kvfork.scheduler.schedule import Chunk
from kvfork.scheduler.sequence import Table

Ints = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class SharedRuns:
    """Every run comes after the one that it follows. Steps in a row may have the same object."""

    table: Ints  # For each run: the blocks before it in a table, its blocks, and its holders.
    holders: Ints  # The numbers of their chunks, run after run.
    # Of their blocks, run after run. A block that no window covers has any address in that kind.
    addresses: Mapping[Kind, Ints]


def firsts(counts: np.ndarray) -> np.ndarray:
    """Where each of some stretches begins, if they lie end to end."""
    return np.asarray(np.add.accumulate(counts) - counts)


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`counts[i]` numbers from `starts[i]` on, for each i, end to end."""
    shifts = (starts - firsts(counts)).repeat(counts)
    return np.asarray(shifts + np.arange(shifts.size))


class RunFinder:
    """It follows only the links of blocks that the last step did not have.

    The last step's blocks are in one list, and a *piece* is a stretch of it in which each block
    follows the one before. `pool.listed` has each block's index there.
    """

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._blocks = np.empty(0, np.int32)
        # For each piece: its first index, that of the block before it or -1, and its first depth.
        self._pieces = np.empty((0, 3), np.int64)
        self._key: tuple[list[int], int] | None = None
        self._runs: SharedRuns

    def find(self, chunks: list[Chunk]) -> SharedRuns:
        """The same object as last time, unless a chunk has come, gone or taken a block."""
        cache, listed = self._cache, self._cache.pool.listed
        lasts: list[int] = [chunk[0].last_block for chunk in chunks]  # type: ignore[misc]
        indices = [listed[block] for block in lasts]
        if -1 in indices or self._key != (lasts, cache.moves):
            self._list([chunk[0] for chunk, at in zip(chunks, indices, strict=True) if at < 0])
            table, holders = self._cut(np.array([listed[block] for block in lasts]))
            self._runs = SharedRuns(table, holders, cache.addresses(self._blocks))
            self._key = lasts, cache.moves
        return self._runs

    def _list(self, tables: list[Table]) -> None:
        """Add a piece for the new blocks of each table."""
        listed, parents = self._cache.pool.listed, self._cache.pool.parents
        blocks, pieces, count = list[int](), list[int](), self._blocks.size
        for table in tables:
            block: int = table.last_block  # type: ignore[assignment]
            new, depth = list[int](), table.num_blocks
            while depth and listed[block] < 0:
                new += [block]
                block, depth = parents[block], depth - 1
            if new:
                pieces += count, listed[block] if depth else -1, depth
                blocks += new[::-1]
                for block in new[::-1]:
                    listed[block], count = count, count + 1
        self._blocks = np.concatenate([self._blocks, np.array(blocks, np.int32)])
        self._pieces = np.concatenate([self._pieces, np.array(pieces, np.int64).reshape(-1, 3)])

    def _cut(self, lasts: np.ndarray) -> tuple[Ints, Ints]:
        """Make the pieces the runs of the chunks that end at these indices."""
        first, before, depth = self._pieces.T
        # All chunks climb to their roots together, and note where they enter each piece.
        chunks, levels = np.arange(count := lasts.size), []
        while lasts.size:
            pieces = first.searchsorted(lasts, "right") - 1
            levels += [(chunks, pieces, lasts)]
            chunks, lasts = chunks[(above := before[pieces]) >= 0], above[above >= 0]
        chunks, pieces, entries = np.concatenate(levels, 1)

        # Pieces are cut into parts at the entries. A chunk holds all of a piece up to its own.
        ends = np.array(sorted(set(entries.tolist())))
        top = ends.searchsorted(entries)
        piece = first.searchsorted(ends, "right") - 1
        begins = np.maximum(first[piece], np.concatenate([[0], ends[:-1] + 1]))
        bottom = ends.searchsorted(first[pieces])
        held = ranges(bottom, top - bottom + 1) * count + chunks.repeat(top - bottom + 1)
        held.sort()
        holders, sizes = held % count, np.bincount(held // count)

        # Sets of holders nest, so parts with as many and the same first one make up one run.
        depths, offsets = depth[piece] + begins - first[piece], firsts(sizes)
        order = np.lexsort((depths, holders[offsets]))
        marks = (holders[offsets] * (count + 1) + sizes)[order]
        opens = np.concatenate([[True], marks[1:] != marks[:-1]]).nonzero()[0]
        lengths, runs = (ends - begins + 1)[order], order[opens]

        pool, starts = self._cache.pool, firsts(lengths)[opens]
        listed, parents = np.frombuffer(pool.listed, "i"), np.frombuffer(pool.parents, "i")
        listed[self._blocks] = -1
        self._blocks = blocks = self._blocks[ranges(begins[order], lengths)]
        listed[blocks] = np.arange(blocks.size)
        before = np.where(depths[runs], listed[parents[blocks[starts]]], -1)
        self._pieces = np.array([starts, before, depths[runs]]).T
        table = np.array([depths[runs], np.add.reduceat(lengths, opens), sizes[runs]], np.int32)
        return table.T.copy(), holders[ranges(offsets[runs], sizes[runs])].astype(np.int32)
