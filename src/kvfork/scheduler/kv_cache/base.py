"""What the scheduler asks of a cache. `FullCache` serves it alone, or under a `Coordinator`."""

from collections.abc import Sequence as Some
from typing import Protocol

import numpy as np

from kvfork.scheduler.kinds import CacheBytes, Kind
from kvfork.scheduler.kv_cache.eviction import Groups
from kvfork.scheduler.kv_cache.pool import BlockPool
from kvfork.scheduler.schedule import Chunk, Schedule
from kvfork.scheduler.sequence import Checkpoint, Counted, Sequence, Table


class Cache(Protocol):
    """A table can always go on from its `computed`. Asked for a position at which it could not,
    it gets the last one before that at which it can. Sizes are in bytes.
    """

    pool: BlockPool
    sizes: CacheBytes
    block_size: int
    share: bool
    prefix_cache: bool
    capacity: int
    max_length: int  # Of a sequence that fits the pool alone.

    @property
    def moves(self) -> int:
        """It rises whenever a block gets another address."""

    @property
    def used(self) -> int: ...

    @property
    def cached(self) -> int: ...

    @property
    def peak_used(self) -> int: ...

    @property
    def states_used(self) -> int: ...

    @property
    def peak_states_used(self) -> int: ...

    def least_blocks(self, tokens: int) -> int:
        """The `num_blocks` of a pool whose `max_length` is at least that."""

    def clear(self) -> None:
        """Free everything. The caller has its tables forget."""

    def fork(self, source: Table, target: Table, tokens: int) -> None:
        """Give `target` the cache of the first `tokens` of `source`, in place of its own.

        Without sharing that is copied, and with no room for it nothing changes.
        """

    def truncate(self, table: Table, tokens: int) -> None:
        """Keep the cache of at most `tokens` tokens."""

    def take_hits(self, sequence: Sequence) -> bool:
        """Go on with what the prefix index has. False if that has more after this step."""

    def return_hits(self, sequence: Sequence, tokens: int) -> None:
        """It had `tokens` before its hits, and is not going to run yet."""

    def need(self, sequence: Sequence) -> int:
        """What `reserve` takes."""

    def reserve(self, sequence: Sequence) -> bool:
        """Set aside what its uncomputed tokens will write to, or change nothing."""

    def reserve_block(self, sequence: Sequence) -> bool:
        """A quick `reserve`, for one token that begins a block. False if that will not do."""

    def unreserve(self, sequence: Sequence) -> None: ...

    def choose_cuts(
        self, sequence: Sequence, candidates: Some[Groups], shortfall: int, *, last_resort: bool
    ) -> dict[Table, Checkpoint] | None:
        """Where victims would end to make room for it. None if all of them would not be enough.

        The first candidates are the idle ones. A `last_resort` has nobody left to preempt.
        """

    def cut(self, table: Table, checkpoint: Checkpoint) -> None: ...

    def reach(self, sequence: Sequence) -> int:
        """Where its next chunk ends at the latest."""

    def grow(self, sequence: Sequence, stop: int) -> None:
        """It is sure to run in this step, as far as `stop`."""

    def add_drafts(self, wanted: Counted) -> None:
        """Each grows by as many drafts as there is free room for, which become its `drafts`."""

    def trim(self, accepted: Counted) -> None:
        """Each has run its drafts, and that many stay. It can go on from just there."""

    def cache_last_block(self, sequence: Sequence) -> None:
        """It stops at the end of a block. Decoding caches a block only when it takes the next."""

    def make_schedule(self, chunks: list[Chunk]) -> Schedule: ...

    def commit(self) -> None:
        """The step has run, and its sequences have their new `computed`."""

    def slide(self) -> None:
        """Give back what the step's sequences have left behind."""

    def restore(
        self, sequence: Sequence, last: int | None, shared: int, tokens: int, known: int
    ) -> bool:
        """Have an empty table count `tokens` as computed: on `shared` blocks up to `last`, and
        then on new ones. Its window is there from position `known` on. False if that is too late,
        or if there is no room.
        """

    def held_only_by(self, groups: Groups) -> tuple[int, int]:
        """The blocks, and the parts of the other kind, that would be free without some tables."""

    def parts(self, table: Table) -> dict[int, int]:
        """The ids of its window's blocks or of its state, each with the first offset it has."""

    def address(self, kind: Kind, owner: int) -> int:
        """Where a block or a state lies, once the copies of the next `make_schedule` are made."""

    def addresses(self, blocks: np.ndarray) -> dict[Kind, np.ndarray]:
        """Likewise for many blocks, in each kind of cache that has blocks."""

    def check(self, tables: list[Table], running: list[Sequence]) -> None:
        """Assert its invariants, given every table that has a block."""
