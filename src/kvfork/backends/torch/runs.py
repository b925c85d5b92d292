"""Finds the runs of keys that chunks share, at every depth of a fork tree."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from kvfork.backends.batch import Batch, Ints
from kvfork.core.cache.kinds import Kind


@dataclass(frozen=True)
class KeyRun:
    """The keys from `start` to `stop`, which `rows` all find in the slots of `table`."""

    rows: Ints
    table: Ints
    start: int
    stop: int


def find_runs(
    batch: Batch, block_size: int, kind: Kind = Kind.FULL, window: int | None = None
) -> list[KeyRun]:
    """Cut each chunk's keys into runs, so that a block is in one run with all who hold it.

    No run has a key that is behind the window of all its rows, since its slot may hold anything.
    """
    starts, counts, _ = batch.chunks.T
    stops = (starts + counts).tolist()
    lengths, positions = batch.table_lengths(block_size), batch.positions()
    tables = _split(batch.tables, lengths)
    slots = _split(batch.slots[kind], lengths) if kind in batch.slots else tables
    rows = _split(np.arange(len(batch.tokens), dtype=np.int32), counts)
    # Sorted by table, the holders of any block are neighbours.
    order = sorted(range(len(tables)), key=lambda chunk: tables[chunk].tobytes())
    common = [_common(tables[a], tables[b]) for a, b in pairwise(order)]

    runs, todo = [], [(0, len(order), 0)]
    while todo:
        first, end, start = todo.pop()
        chunk = order[first]
        chunks, members, stop = order[first:end], rows[chunk], stops[chunk]
        if end - first > 1:
            blocks = min(common[first : end - 1])
            members = np.concatenate([rows[one] for one in chunks])
            stop = min(max(stops[one] for one in chunks), blocks * block_size)
            cuts = [at for at in range(first + 1, end) if common[at - 1] == blocks]
            todo += [(a, b, stop) for a, b in pairwise([first, *cuts, end])]
        if window:
            chunk = min(chunks, key=starts.item)  # Its window reaches back the furthest.
            start = max(start, starts.item(chunk) - window + 1)
            members = members[positions[members] - window + 1 < stop]
        if start < stop:
            runs.append(KeyRun(members, slots[chunk], start, stop))
    return runs


def _split(array: Ints, lengths: Ints) -> list[Ints]:
    """A GPU waits while this runs, and `np.split` takes several times as long."""
    return [array[a:b] for a, b in pairwise([0, *lengths.cumsum().tolist()])]


def _common(a: Ints, b: Ints) -> int:
    length = min(len(a), len(b))
    different = a[:length] != b[:length]
    first = int(different.argmax())
    return first if different[first] else length
