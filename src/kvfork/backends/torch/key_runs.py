"""A batch's shared runs as attention wants them: in keys and rows, for one window."""

from typing import NamedTuple

import numpy as np

from kvfork.backends.batch import Batch
from kvfork.scheduler.kinds import Kind
from kvfork.scheduler.shared_runs import firsts, ranges


class KeyRuns(NamedTuple):
    """The keys of each run that some row sees. Key p is in block `offset + p // block_size`."""

    starts: np.ndarray
    stops: np.ndarray
    offsets: np.ndarray
    sizes: np.ndarray  # How many of `rows` are each one's.
    rows: np.ndarray
    addresses: np.ndarray  # Of the blocks.
    written: np.ndarray  # For each of the batch's rows, the address of the block that it writes.


def key_runs(batch: Batch, block_size: int, kind: Kind, window: int | None = None) -> KeyRuns:
    """No run has a key that is behind the window of all its rows, since that may be anything."""
    depths, blocks, holders = batch.runs.table.astype(np.int64).T
    addresses, counts, positions = batch.runs.addresses[kind], batch.chunks[:, 1], batch.positions()
    starts, stops = depths * block_size, (depths + blocks) * block_size
    offsets, run, rows = (
        firsts(blocks) - depths,
        np.arange(len(depths)).repeat(holders),
        batch.runs.holders,
    )
    if not batch.decodes:
        run, rows = run.repeat(counts[rows]), ranges(firsts(counts)[rows], counts[rows])
    at, written = positions[rows], np.empty_like(positions)
    reached = at >= starts[run]
    within = reached & (at < stops[run])
    written[rows[within]] = addresses[offsets[run[within]] + at[within] // block_size]
    if window:
        earliest = at - (window - 1)
        reached &= earliest < stops[run]
    run, rows = run[reached], rows[reached]
    kept = (sizes := np.bincount(run)).nonzero()[0]
    starts, stops, offsets, sizes = starts[kept], stops[kept], offsets[kept], sizes[kept]
    stops = np.minimum(stops, np.maximum.reduceat(at[reached], firsts(sizes)) + 1)
    if window:
        starts = np.maximum(starts, np.minimum.reduceat(earliest[reached], firsts(sizes)))
        depths = starts // block_size
        blocks = -(-stops // block_size) - depths
        addresses, offsets = addresses[ranges(offsets + depths, blocks)], firsts(blocks) - depths
    return KeyRuns(starts, stops, offsets, sizes, rows, addresses, written)
