"""The pool keeps block tables as links, and attention reads them as arrays."""

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

import numpy as np

from kvfork.backends.batch import Ints
from kvfork.core.cache.arena import Lane


def flatten(parents: Sequence[int], last_blocks: Ints, lengths: Ints) -> Ints:
    """The tables end to end. Where one meets the table before it, the rest is a copy."""
    out = np.empty(lengths.sum(), np.int32)
    fill(parents, last_blocks, lengths, out)
    return out


def slots_of(lane: Lane, tables: Ints) -> Ints:
    """Where one kind of cache keeps each entry of the tables."""
    places = np.frombuffer(lane.places, np.int32).take(tables)
    return np.asarray(lane.origin + lane.direction * places, np.int32)


def fill_slowly(parents: Sequence[int], last_blocks: Ints, lengths: Ints, out: Ints) -> None:
    """As `csrc/tables.cpp`, for an installation with no compiler."""
    previous, first = list[int](), 0
    for block, length in zip(last_blocks.tolist(), lengths.tolist(), strict=True):
        own, at = [], length - 1
        while at >= 0 and not (at < len(previous) and previous[at] == block):
            own.append(block)
            block, at = parents[block], at - 1
        previous = previous[: at + 1] + own[::-1]
        out[first : first + length], first = previous, first + length


_NATIVE = "kvfork._kernels.tables"
fill = import_module(_NATIVE).fill if find_spec(_NATIVE) else fill_slowly
