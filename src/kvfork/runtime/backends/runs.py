"""Finds the runs of keys that chunks share, at every depth of a fork tree."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from kvfork.runtime.batch import Batch, Ints


@dataclass(frozen=True)
class Run:
    """The keys from `start` to `stop`, which `rows` all find in the blocks of `table`."""

    rows: Ints
    table: Ints
    start: int
    stop: int


def find_runs(batch: Batch, block_size: int) -> list[Run]:
    """Cut each chunk's keys into runs, so that a block is in one run with all who hold it."""
    tables = batch.split_tables(block_size)
    starts, counts, _ = batch.chunks.T
    stops = (starts + counts).tolist()
    rows = np.split(np.arange(len(batch.tokens), dtype=np.int32), counts.cumsum()[:-1])
    # Sorted by table, the holders of any block are neighbours.
    order = sorted(range(len(tables)), key=lambda chunk: tables[chunk].tobytes())
    common = np.array([_common(tables[a], tables[b]) for a, b in pairwise(order)], np.int64)

    runs, todo = [], [(0, len(order), 0)]
    while todo:
        first, end, start = todo.pop()
        chunks, inner = order[first:end], common[first : end - 1]
        stop = max(stops[chunk] for chunk in chunks)
        if len(inner):
            stop = min(stop, int(inner.min()) * block_size)
            cuts = (np.flatnonzero(inner == inner.min()) + first + 1).tolist()
            todo += [(a, b, stop) for a, b in pairwise([first, *cuts, end])]
        if start < stop:
            members = np.concatenate([rows[chunk] for chunk in chunks])
            runs.append(Run(members, tables[chunks[0]], start, stop))
    return runs


def _common(a: Ints, b: Ints) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length
