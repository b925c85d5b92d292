"""What the coordinator asks of a hybrid model's second kind of cache, which does not grow."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Generic, NamedTuple, Protocol, TypeVar

from kvfork.scheduler.kv_cache.arena_pool import Dependent
from kvfork.scheduler.schedule import Chunk, Segment
from kvfork.scheduler.sequence import Checkpoint, Counted, Sequence, Table

# The *parts* that a checkpoint pins: some blocks of window layers, or a state.
Hold = TypeVar("Hold")


class Found(NamedTuple, Generic[Hold]):
    """A position at which a table can resume, and the parts that it needs there."""

    position: int
    hold: Hold


class Hybrid(Dependent, Protocol[Hold]):
    """Counts are of parts. A part is used while it is pinned, and may then stay cached.

    `room` is how many more may be used.
    """

    @property
    def used(self) -> int:
        """With those that are reserved."""

    def clear(self) -> None: ...

    def max_length(self, capacity: int) -> int: ...

    def find(self, table: Table, tokens: int, floor: int, room: int) -> Found[Hold] | None:
        """Its last position above `floor`, and at most `tokens`, at which a table can resume."""

    def find_hit(self, hits: Table, floor: int, room: int) -> Found[Hold] | None:
        """Likewise for the blocks that were found in the prefix index."""

    def expected(self, hits: Table, floor: int) -> bool:
        """After this step, `find_hit` is to find a position above `floor`."""

    def pin(self, hold: Hold) -> Hold:
        """Pin its parts once more, for another checkpoint."""

    def unpin(self, hold: Hold) -> None: ...

    def parts(self, hold: Hold) -> Iterable[Hashable]: ...

    def pins(self, part: Hashable) -> int: ...

    def duplicate(self, hold: Hold, table: Table) -> Hold:
        """Pinned copies of the parts, for a table that has copies of their blocks."""

    def replace_last(self, hold: Hold, block: int) -> None:
        """Its table's last block has been copied to `block`."""

    def need(self, sequence: Sequence, shared: bool, dropped: Mapping[Hashable, int]) -> int:
        """Parts for its next chunk, supposing that `shared` holds and `dropped` pins go."""

    def reserve(self, sequence: Sequence, count: int) -> None: ...

    def takes_block_simply(self, sequence: Sequence) -> bool:
        """Its next token begins a block, and needs no more than that block's part, if any."""

    def unreserve(self, sequence: Sequence) -> None: ...

    def reach(self, sequence: Sequence) -> int:
        """Where its next chunk ends at the latest."""

    def grow(self, sequence: Sequence, blocks: int, stop: int) -> None:
        """Its table has gained `blocks`, for a chunk that ends at `stop`."""

    def add_drafts(self, sequences: list[Sequence]) -> None:
        """Their tables have gained the blocks for their `drafts`."""

    def trim(self, accepted: Counted) -> None:
        """Their `computed` counts those drafts, and the blocks of the others are about to go."""

    def cache_last_block(self, sequence: Sequence) -> None:
        """It stops, and its last block is in the prefix cache."""

    def segments(self, chunks: list[Chunk], room: int) -> list[Segment] | None: ...

    def commit(self) -> None: ...

    def slide(self) -> None: ...

    def parts_at(self, tokens: int, known: int) -> int:
        """The most that `restore` takes for a table of `tokens`; 0 if it could not resume there."""

    def restore(self, table: Table, known: int) -> Hold:
        """Pinned parts for a table, which the caller fills from position `known` on."""

    def offsets(self, hold: Hold) -> dict[int, int]:
        """The id of each part, and the first offset in its block that it has."""

    def check(self, checkpoints: Mapping[Checkpoint, Table], reserved: int) -> None:
        """Given every checkpoint, with one of its tables."""
