"""Finds the runs of keys that chunks share, at every depth of a fork tree."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from kvfork.backends.batch import Batch, Ints


@dataclass(frozen=True)
class KeyRun:
    """The keys from `start` to `stop`, which `rows` all find in the blocks of `table`."""

    rows: Ints
    table: Ints
    start: int
    stop: int


def find_runs(batch: Batch, block_size: int) -> list[KeyRun]:
    """Cut each chunk's keys into runs, so that a block is in one run with all who hold it."""
    starts, counts, _ = batch.chunks.T
    stops = (starts + counts).tolist()
    tables = _split(batch.tables, batch.table_lengths(block_size))
    rows = _split(np.arange(len(batch.tokens), dtype=np.int32), counts)
    # Sorted by table, the holders of any block are neighbours.
    order = sorted(range(len(tables)), key=lambda chunk: tables[chunk].tobytes())
    common = [_common(tables[a], tables[b]) for a, b in pairwise(order)]

    runs, todo = [], [(0, len(order), 0)]
    while todo:
        first, end, start = todo.pop()
        chunk = order[first]
        members, stop = rows[chunk], stops[chunk]
        if end - first > 1:
            chunks, blocks = order[first:end], min(common[first : end - 1])
            members = np.concatenate([rows[one] for one in chunks])
            stop = min(max(stops[one] for one in chunks), blocks * block_size)
            cuts = [at for at in range(first + 1, end) if common[at - 1] == blocks]
            todo += [(a, b, stop) for a, b in pairwise([first, *cuts, end])]
        if start < stop:
            runs.append(KeyRun(members, tables[chunk], start, stop))
    return runs


def _split(array: Ints, lengths: Ints) -> list[Ints]:
    """A GPU waits while this runs, and `np.split` takes several times as long."""
    return [array[a:b] for a, b in pairwise([0, *lengths.cumsum().tolist()])]


def _common(a: Ints, b: Ints) -> int:
    length = min(len(a), len(b))
    different = a[:length] != b[:length]
    first = int(different.argmax())
    return first if different[first] else length
