"""Cuts a step's attention into tasks of about one size, for a GPU's processors.

A run of keys is cut into spans. A row's attention over one span is a *partial*, and a row's
partials are merged at the end. Each partial has a *query* for every head of a group, and a *task*
is one tile of consecutive queries against their span, to be done for each key head.
"""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from kvfork.backends.batch import Batch
from kvfork.backends.torch.key_runs import key_runs
from kvfork.scheduler.kinds import Kind
from kvfork.scheduler.shared_runs import firsts

NARROW = 16  # Queries in the least tile that a tensor core takes. Unshared decoding uses it.
MIN_SPAN = 256  # Keys. A shorter span would cost more to merge than it saves.
SPAN_STEP = 64
TASK_FIELDS = 5  # The first query, the end of them, the table's offset, the first key, the end.

T = TypeVar("T")


class Tiling(NamedTuple, Generic[T]):
    """The arrays that the kernels read, or their lengths."""

    counts: T  # Of rows, narrow tasks and wide tasks: the arrays may be longer.
    addresses: T  # Of the block that each row writes to.
    bounds: T  # Row r's partials are stored from bounds[r] to bounds[r + 1].
    narrow: T  # Tasks.
    wide: T
    rows: T  # Of each partial.
    places: T  # Where each partial is stored.
    tables: T  # The addresses of the runs' blocks, end to end.


def tile(
    batch: Batch,
    block_size: int,
    group: int,
    wide: int,
    tasks_wanted: tuple[int, int],
    kind: Kind = Kind.FULL,
    window: int | None = None,
) -> Tiling[np.ndarray]:
    """`wide` is the queries in a wide tile. Runs are cut into the narrow and wide tasks wanted.

    The kernels stop at each row's position, so the tiling lasts until a row takes a block.
    """
    runs = key_runs(batch, block_size, kind, window, exact=False)
    starts, stops, offsets, sizes = runs[:4]
    is_wide, keys = sizes * group > NARROW, stops - starts
    widths = np.where(is_wide, wide, NARROW)
    tiles = _ceil(sizes * group, widths)

    # Narrow and wide tasks are launched apart, so each kind has to fill the chip. Rounding is
    # down, since one task too many would take a round of its own.
    work = np.where(is_wide, (tiles * keys)[is_wide].sum(), (tiles * keys)[~is_wide].sum())
    wanted = np.where(is_wide, tasks_wanted[1], tasks_wanted[0])
    pieces = np.maximum(1, np.minimum(keys // MIN_SPAN, keys * wanted // work))
    lengths = _ceil(keys, pieces * SPAN_STEP) * SPAN_STEP
    run_of, nth_span = _expand(_ceil(keys, lengths))
    span_starts = starts[run_of] + nth_span * lengths[run_of]
    span_stops = np.minimum(span_starts + lengths[run_of], stops[run_of])

    span_of, nth_row = _expand(sizes[run_of])
    rows = runs.rows[firsts(sizes)[run_of[span_of]] + nth_row]
    places = np.empty_like(rows)
    small = rows.astype(np.min_scalar_type(len(batch.tokens)))  # NumPy sorts those by radix.
    places[small.argsort(kind="stable")] = np.arange(len(rows))

    span, nth_tile = _expand(tiles[run_of])
    run, first = run_of[span], firsts(sizes[run_of])[span] * group
    queries = first + nth_tile * widths[run], first + sizes[run] * group
    tasks = np.stack([*queries, offsets[run], span_starts[span], span_stops[span]], 1)
    order = (span_starts - span_stops)[span].argsort(kind="stable")  # The longest start first.
    narrow_tasks, wide_tasks = (tasks[order[is_wide[run[order]] == one]] for one in (False, True))
    return Tiling(
        counts=np.array([len(batch.tokens), len(narrow_tasks), len(wide_tasks)]),
        addresses=runs.written,
        bounds=np.concatenate([[0], np.bincount(rows).cumsum()]),
        narrow=narrow_tasks.ravel(),
        wide=wide_tasks.ravel(),
        rows=rows,
        places=places,
        tables=runs.addresses,
    )


def lay_out(lengths: Tiling[int]) -> Tiling[slice]:
    """Places in one buffer. All are 16-byte aligned, or Triton would compile for each case."""
    starts = firsts(_ceil(np.array(lengths), 4) * 4).tolist()
    return Tiling(*(slice(at, at + length) for at, length in zip(starts, lengths, strict=True)))


def pack(tiling: Tiling[np.ndarray], layout: Tiling[slice]) -> np.ndarray:
    """The buffer, as far as the last of the tables."""
    packed = np.zeros(layout.tables.start + len(tiling.tables), np.int32)
    for array, place in zip(tiling, layout, strict=True):
        packed[place][: len(array)] = array
    return packed


def _ceil(a: np.ndarray, b: np.ndarray | int) -> np.ndarray:
    return np.asarray(-(-a // b))


def _expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For `counts[i]` items of each i: every item's i, and its number among those."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - firsts(counts)[owners]
