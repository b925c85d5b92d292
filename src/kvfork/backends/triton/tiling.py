"""Cuts a step's attention into tasks, for a GPU's processors. How it cuts changes no bit.

Keys fall into *tiles* and *spans* at absolute positions. A row's softmax over one span, tile by
tile, is a *partial*, and its partials merge in order. A *task* is some queries against a stretch of
keys. It either stores a partial for each query, or *finishes* them: it merges their stored
partials, goes on from the last one if a fork left that open, and takes in the rest of the keys.

    keys     0             512           1024      fork
    shared   |-- partial --|-- partial --|-- open --|
    row 0                                           |-- finish --|-- (next span) -->
    row 1                                           |-- finish -->

There are three launches: wide tasks, narrow ones that store, and narrow ones that finish. A
prompt's wide tasks need no stored partials, so they finish their rows themselves.
"""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from kvfork.backends.batch import Batch
from kvfork.backends.triton.stacks import (
    Geometry,
    Holds,
    Stacks,
    ceil_each,
    span_bounds,
    stable_order,
    stack,
)
from kvfork.scheduler.shared_runs import firsts, ranges

WIDE, NARROW, FINISHING = LAUNCHES = range(3)
STORES = -1

T = TypeVar("T")


class Task(NamedTuple):
    """Fields of tasks. An *entry* is a row in a task, with a query for each head of a group."""

    first: np.ndarray  # Query, counted over all entries.
    end: np.ndarray  # Of the queries that have these keys, perhaps beyond this task's tile.
    offset: np.ndarray  # Key p is in the block at `tables[offset + p // block_size]`.
    start: np.ndarray
    stop: np.ndarray
    closed: np.ndarray  # The stored partials to merge, or STORES.
    opened: np.ndarray  # 1 if an open one follows those.


class Tiling(NamedTuple, Generic[T]):
    """The arrays that the kernels read, or their lengths."""

    bounds: T  # Launch i has the tasks from bounds[i] to bounds[i + 1].
    addresses: T  # Of the block that each row writes to.
    tasks: T
    rows: T  # Of each entry.
    places: T  # Where an entry's partial is stored, or where its row's stored partials begin.
    tables: T


def tile(batch: Batch, geometry: Geometry) -> Tiling[np.ndarray]:
    """The kernel stops at each row's position, so the tiling lasts until a row takes a block."""
    holds, size = Holds.of(batch), geometry.block_size
    positions, counts, _ = batch.chunks.astype(np.int64).T
    stacks, tails = stack(batch, holds, geometry)
    pieces, starts, stops = _cut(stacks, span_bounds(geometry.span))

    # Each chunk's tail is one more stack, and one piece.
    every, stored, first_rows = np.arange(len(counts)), len(pieces), firsts(counts)
    ends = ceil_each(positions + counts, size) * size
    sizes, chunks = _join(stacks.sizes, np.ones_like(every)), _join(stacks.chunks, every)
    pieces = _join(pieces, len(stacks.sizes) + every)
    starts, stops = _join(starts, tails.starts), _join(stops, ends)
    depths = _join(stacks.starts, tails.starts) // size
    lengths = ceil_each(_join(stacks.stops, ends), size) - depths
    holders = chunks[firsts(sizes)].repeat(lengths)
    tables = batch.runs.addresses[geometry.kind][
        _find(batch, holds, holders, ranges(depths, lengths))
    ]
    offsets = (firsts(lengths) - depths)[pieces]

    stacked = np.add.reduceat(counts[chunks], firsts(sizes))
    entries = stacked[pieces]
    rows = ranges(first_rows[chunks], counts[chunks])[ranges(firsts(stacked)[pieces], entries)]
    storing = rows[: -len(batch.tokens)]
    partials, places = np.bincount(storing, minlength=len(batch.tokens)), np.empty_like(storing)
    places[stable_order(storing, len(batch.tokens))] = np.arange(len(storing))

    queries = entries * geometry.group
    launches = np.where(queries > geometry.widths[1], WIDE, NARROW)
    launches[stored:] = np.where(tails.whole, WIDE, FINISHING)
    closed = _join(np.full(stored, STORES), partials[first_rows] - tails.opened)
    opened = _join(np.zeros(stored, bool), tails.opened)
    fields = Task(firsts(queries), queries.cumsum(), offsets, starts, stops, closed, opened)
    bounds, tasks = _tasks(fields, launches, geometry)
    addresses = tables[offsets[stored:].repeat(counts) + batch.positions() // size]
    return Tiling(bounds, addresses, tasks, rows, _join(places, firsts(partials)), tables)


def _cut(stacks: Stacks, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """At the spans' bounds. For each *piece*: its stack, its first key and its end."""
    starts, stops, last = stacks.starts, stacks.stops, bounds.searchsorted(stacks.stops)
    within_lead = bounds.searchsorted(starts + stacks.leads, "right") - 1
    first = np.minimum(np.maximum(bounds.searchsorted(starts, "right"), within_lead), last)
    owners, nth = _expand(last - first + 1)
    bound = first[owners] + nth
    starts = np.where(nth, bounds[bound - 1], starts[owners])
    return owners, starts, np.minimum(bounds[bound], stops[owners])


def _find(batch: Batch, holds: Holds, chunks: np.ndarray, depths: np.ndarray) -> np.ndarray:
    """Where the batch's runs list some chunks' blocks at some depths."""
    starts, blocks, _ = batch.runs.table.T
    marks = holds.chunks << 32 | starts[holds.runs]
    runs = holds.runs[marks.searchsorted(chunks << 32 | depths, "right") - 1]
    return np.asarray((firsts(blocks) - starts)[runs] + depths)


def _tasks(pieces: Task, launches: np.ndarray, geometry: Geometry) -> tuple[np.ndarray, np.ndarray]:
    """A task for each tile of a piece's queries, and the bounds of each launch's."""
    widths = np.where(launches == WIDE, *geometry.widths)
    piece, nth = _expand(ceil_each(pieces.end - pieces.first, widths))
    # The longest start first. Of a prompt's, those are the last.
    order = np.lexsort((-nth, (pieces.start - pieces.stop)[piece], launches[piece]))
    piece, nth = piece[order], nth[order]
    tasks = np.array(pieces).T[piece]
    tasks[:, 0] += nth * widths[piece]
    return launches[piece].searchsorted(np.arange(len(LAUNCHES) + 1)), tasks.ravel()


def _join(*arrays: np.ndarray) -> np.ndarray:
    return np.concatenate(arrays)


def _expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For `counts[i]` items of each i: every item's i, and its number among those."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - firsts(counts)[owners]
