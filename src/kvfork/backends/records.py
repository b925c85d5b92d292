"""The cache a token at a time, for moving it to other addresses, other block sizes or a file.

A *record* is all that the layers of one kind keep for a token, exactly as stored; or a whole state.
It suits any backend of the same name whose cache has the same layers and dtypes. Zeros are a
record too, and can stand in for the tokens of a block that lie before every window.
"""

import numpy as np
from numpy.typing import NDArray

from kvfork.backends.batch import Ints
from kvfork.backends.layout import Layout
from kvfork.scheduler.kinds import Kind

# Raise it when a kernel rounds or stores anything otherwise: saved caches are then computed again.
RECORD_VERSION = 1
Records = NDArray[np.uint8]  # [record, byte]


def check_places(
    layout: Layout, block_size: int, kind: Kind, addresses: Ints, offsets: Ints
) -> None:
    if addresses.ndim != 1 or addresses.shape != offsets.shape:
        raise ValueError("the records do not match the addresses and the cache")
    count = layout.regions[kind].capacity if kind in layout.regions else 0
    if ((addresses < 0) | (addresses >= count)).any():
        raise ValueError("an address is outside the pool")
    if kind is not Kind.STATE and ((offsets < 0) | (offsets >= block_size)).any():
        raise ValueError("an offset is outside its block")


def check_records(records: Records, count: int, record_bytes: int) -> None:
    if records.dtype != np.uint8 or records.shape != (count, record_bytes):
        raise ValueError("the records do not match the addresses and the cache")
