"""Which rows attend to which keys together. The choice bears on speed alone.

A *stack* is the rows of some chunks, against keys that they all hold. Shared runs, and long ones,
have stacks that store partials. What is left of a chunk's keys after those is its *tail*.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from kvfork.backends.batch import Batch
from kvfork.scheduler.kinds import Kind
from kvfork.scheduler.shared_runs import firsts

SPANS_PER_DOUBLING = 8  # So a row's partials grow with the logarithm of its length.
_NEAR_SPANS = 4  # A prompt's chunk after so few gains nothing from being cut along its keys.


@dataclass(frozen=True)
class Geometry:
    block_size: int
    group: int  # Heads for each key head.
    key_tile: int
    span: int  # The shortest.
    widths: tuple[int, int]  # Queries in a wide and in a narrow task.
    wanted: tuple[int, int]  # The wide and the narrow tasks that fill the chip once.
    kind: Kind = Kind.FULL
    window: int | None = None

    def span_start(self, keys: np.ndarray) -> np.ndarray:
        bounds = span_bounds(self.span)
        return np.asarray(bounds[bounds.searchsorted(keys, "right") - 1])


class Holds(NamedTuple):
    """Each chunk's runs, from its root on."""

    chunks: np.ndarray
    runs: np.ndarray

    @classmethod
    def of(cls, batch: Batch) -> "Holds":
        chunks, holders = batch.runs.holders.astype(np.int64), batch.runs.table[:, 2]
        order = stable_order(chunks, len(batch.chunks))
        return cls(chunks[order], np.arange(len(holders)).repeat(holders)[order])


class Stacks(NamedTuple):
    """Those that store partials. A row's come in the order of their keys."""

    starts: np.ndarray
    stops: np.ndarray
    sizes: np.ndarray  # How many of `chunks` are each one's.
    chunks: np.ndarray
    leads: np.ndarray  # The keys that its first task may take, if they are more than a span.


class Tails(NamedTuple):
    """Of each chunk."""

    starts: np.ndarray
    opened: np.ndarray  # It goes on from a stored partial, in the middle of a span.
    whole: np.ndarray  # It has all the chunk's keys, and rows enough for wide tasks.


@cache
def span_bounds(span: int) -> np.ndarray:
    bounds = list(range(0, SPANS_PER_DOUBLING * span + 1, span))
    while bounds[-1] < 1 << 31:
        bounds += range(bounds[-1], 2 * bounds[-1] + 1, bounds[-1] // SPANS_PER_DOUBLING)[1:]
    return np.array(bounds)


def stack(batch: Batch, holds: Holds, geometry: Geometry) -> tuple[Stacks, Tails]:
    """Tasks that store cannot wait for each other.

    So a run takes its first span from the start, though the runs before it hold some of those keys.
    """
    lows = _lows(batch, geometry)
    whole = _whole(batch, lows, geometry)
    reaches, worthwhile, shares = _weigh_runs(batch, lows, whole, geometry)
    taken = worthwhile[holds.runs] & ~whole[holds.chunks]
    chunk, run = holds.chunks[taken], holds.runs[taken]

    deepest, begins = np.ones(len(run), bool), np.zeros_like(reaches)
    deepest[:-1] = chunk[:-1] != chunk[1:]
    begins[run[1:]] = reaches[run[:-1]] * ~deepest[:-1]  # Where the run before it left off.
    begins, openings = geometry.span_start(begins), geometry.span_start(reaches)
    closes = np.maximum(begins[run], lows[chunk]) < openings[run]
    deepest &= reaches[run] > lows[chunk]
    opens = deepest & (openings < reaches)[run]
    tails = Tails(lows.copy(), np.zeros_like(whole), whole)
    tails.starts[chunk[deepest]], tails.opened[chunk[opens]] = reaches[run[deepest]], True

    # A run has a stack for the spans that it closes, and one for the chunks that it leaves open.
    stacks = np.concatenate([run[closes], run[opens] + len(reaches)])
    chunks = np.concatenate([chunk[closes], chunk[opens]])[stable_order(stacks, 2 * len(reaches))]
    used = (sizes := np.bincount(stacks)).nonzero()[0]
    fields = np.concatenate([[begins, openings, shares], [openings, reaches, shares]], 1)
    (begins, stops, shares), sizes = fields[:, used], sizes[used]
    lows = np.minimum.reduceat(lows[chunks], firsts(sizes))
    leads = shares * (begins <= lows)  # Only a row's first partial may hold several spans.
    return Stacks(np.maximum(begins, lows), stops, sizes, chunks, leads), tails


def stable_order(numbers: np.ndarray, limit: int) -> np.ndarray:
    """In a type so small that NumPy sorts by radix."""
    return numbers.astype(np.min_scalar_type(limit)).argsort(kind="stable")


def ceil_each(a: np.ndarray, b: np.ndarray | int) -> np.ndarray:
    return np.asarray((a + (b - 1)) // b)


def _floor(a: np.ndarray, multiple: int) -> np.ndarray:
    return np.asarray(a // multiple * multiple)


def _lows(batch: Batch, geometry: Geometry) -> np.ndarray:
    """For each chunk, the first tile that it may see while it stays in its block."""
    if not geometry.window:
        return np.zeros(len(batch.chunks), np.int64)
    earliest = _floor(batch.chunks[:, 0].astype(np.int64), geometry.block_size) - geometry.window
    return _floor(np.maximum(earliest + 1, 0), geometry.key_tile)


def _whole(batch: Batch, lows: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Chunks that fill wide tiles on their own gain nothing from sharing."""
    (wide, narrow), queries = geometry.widths, batch.chunks[:, 1] * geometry.group
    large = queries > max(narrow, wide // 2)
    if 2 * ceil_each(queries[large], wide).sum() < geometry.wanted[0]:
        large &= batch.chunks[:, 0] - lows <= _NEAR_SPANS * geometry.span
    return np.asarray(large)


def _weigh_runs(
    batch: Batch, lows: np.ndarray, whole: np.ndarray, geometry: Geometry
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of each run: where its whole tiles end, if they are worth a stack, and a task's share."""
    (wide, narrow), size, key_tile = geometry.widths, geometry.block_size, geometry.key_tile
    depths, blocks, holders = batch.runs.table.astype(np.int64).T
    chunk, each = batch.runs.holders, firsts(holders)
    written = np.minimum.reduceat(batch.chunks[:, 0][chunk], each)
    lows = np.minimum.reduceat(lows[chunk], each)
    starts = np.maximum(_floor(depths * size, key_tile), lows)
    reaches = _floor(np.minimum((depths + blocks) * size, written), key_tile)
    keys = np.maximum(reaches - starts, 0)
    read_again = starts - np.maximum(geometry.span_start(starts), lows)

    queries = (batch.chunks[:, 1] * geometry.group * ~whole)[chunk]
    readers = np.add.reduceat(ceil_each(queries, narrow), each)  # If it were left to the tails.
    queries = np.add.reduceat(queries, each)
    is_wide = queries > narrow
    work = keys * ceil_each(queries, np.where(is_wide, wide, narrow))
    # Twice as many tasks as fill the chip, so that the last to end is short.
    each_wide, each_narrow = np.array([work @ is_wide, work @ ~is_wide]) // geometry.wanted // 2
    shares = np.where(is_wide, each_wide, each_narrow)
    worthwhile = (keys * (readers - 1) > read_again) | (keys > np.maximum(geometry.span, shares))
    return reaches, worthwhile & (keys > 0), shares
