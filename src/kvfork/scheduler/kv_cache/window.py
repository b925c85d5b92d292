"""The cache of sliding-window layers: a part for each block, given back once it is left behind."""

from collections import Counter, deque
from collections.abc import Hashable, Iterable, Mapping

from kvfork.scheduler.closed_form import blocks_for
from kvfork.scheduler.kinds import CacheBytes, Kind
from kvfork.scheduler.kv_cache.arena import Arena
from kvfork.scheduler.kv_cache.hybrid import Found
from kvfork.scheduler.kv_cache.pool import BlockPool
from kvfork.scheduler.schedule import Chunk
from kvfork.scheduler.sequence import Checkpoint, Counted, Sequence, Table

Hold = deque[int]  # The last blocks of a table, in order.
_UNLIMITED = 2**62


class WindowCache:
    """A part goes by the id of its block, and never outlives that."""

    def __init__(
        self,
        pool: BlockPool,
        arena: Arena,
        sizes: CacheBytes,
        block_size: int,
        *,
        max_batch_tokens: int,
        prefix_cache: bool,
    ) -> None:
        self._pool = pool
        self._arena = arena
        self._sizes = sizes
        self._block_size = block_size
        self._max_batch_tokens = max_batch_tokens
        self._prefix_cache = prefix_cache
        self._span = blocks_for(sizes.window, block_size) + 1  # The most between two steps.
        # A table keeps enough to resume where its last block begins, as a prefix hit will.
        self._kept = blocks_for(max(1, sizes.window - 1), block_size) + 1
        arena.evictors[Kind.WINDOW] = self.forget_block
        self.clear()

    def clear(self) -> None:
        self.used = 0
        self._pins: dict[Hashable, int] = {}  # 0 for a part that is only cached.
        self._starts: dict[int, int] = {}  # The first offsets of parts that were restored in part.
        self._grown: list[Sequence] = []

    def max_length(self, capacity: int) -> int:
        sizes = self._sizes
        left = capacity - (self._span + 1) * sizes.window_block
        sliding = 0 if left < 0 else left // sizes.block if sizes.block else _UNLIMITED
        return max(sizes.blocks_within(capacity), sliding) * self._block_size

    def find(self, table: Table, tokens: int, floor: int, room: int) -> Found[Hold] | None:
        size, hold = self._block_size, Hold()
        for at, block in self._pool.backwards(table.last_block, table.num_blocks):
            if tokens <= floor or at < self._first_needed(tokens):
                break
            start = at * size + self._starts[block] if block in self._starts else 0
            if block not in self._pins or start > self._first_seen(tokens):
                tokens = min(tokens, at * size)
                hold.clear()
            elif at * size < tokens:
                hold.appendleft(block)
        fits = sum(not self._pins[block] for block in hold) <= max(0, room)
        return Found(tokens, hold) if tokens > floor and fits else None

    def find_hit(self, hits: Table, floor: int, room: int) -> Found[Hold] | None:
        return self.find(hits, hits.computed, floor, room)

    def expected(self, hits: Table, floor: int) -> bool:
        return False  # A part is found in the very step that writes it.

    def pin(self, hold: Hold) -> Hold:
        for block in hold:
            if not self._pins[block]:
                self.used += 1
                self._arena.uncache(Kind.WINDOW, block)
            self._pins[block] += 1
        return hold.copy()

    def unpin(self, hold: Hold) -> None:
        for block in reversed(hold):
            self._unpin(block)

    def parts(self, hold: Hold) -> Iterable[Hashable]:
        return hold

    def pins(self, part: Hashable) -> int:
        return self._pins[part]

    def duplicate(self, hold: Hold, table: Table) -> Hold:
        copies = Hold(self._pool.last_blocks(table.last_block, len(hold)))
        for source, target in zip(hold, copies, strict=True):
            self._copy(source, target)
        return copies

    def replace_last(self, hold: Hold, block: int) -> None:
        self._copy(hold[-1], block)
        self._unpin(hold.pop())
        hold.append(block)

    def need(self, sequence: Sequence, shared: bool, dropped: Mapping[Hashable, int]) -> int:
        blocks = blocks_for(self.reach(sequence), self._block_size)
        return blocks - sequence.num_blocks - sequence.reserved_parts

    def reserve(self, sequence: Sequence, count: int) -> None:
        self.used += count
        sequence.reserved_parts += count

    def takes_block_simply(self, sequence: Sequence) -> bool:
        return True

    def unreserve(self, sequence: Sequence) -> None:
        self.reserve(sequence, -sequence.reserved_parts)

    def reach(self, sequence: Sequence) -> int:
        """A chunk pins all that it writes, so in a small pool it is short."""
        sizes, size = self._sizes, self._block_size
        blocks = blocks_for(sequence.length, size)
        parts = (self._arena.capacity - blocks * sizes.block) // sizes.window_block
        stop = min(sequence.length, sequence.computed + self._max_batch_tokens)
        if blocks <= parts:
            return stop
        return min(stop, (sequence.num_blocks + parts - self._span) * size)

    def grow(self, sequence: Sequence, blocks: int, stop: int) -> None:
        assert sequence.checkpoint
        self.used -= sequence.reserved_parts
        sequence.reserved_parts = 0
        if sequence.checkpoint.hold is None:
            sequence.checkpoint.hold = Hold()
        self._extend(sequence, blocks)
        self._grown += [sequence]

    def add_drafts(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if blocks := sequence.num_blocks + -sequence.length // self._block_size:
                self._extend(sequence, blocks)

    def trim(self, accepted: Counted) -> None:
        size = self._block_size
        self._slide([one for one, count in accepted if (count - one.computed) % size < count])
        for sequence, _ in accepted:
            for _ in range(-(-sequence.computed // size), sequence.num_blocks):
                self._unpin(sequence.checkpoint.hold.pop())  # type: ignore[union-attr]

    def cache_last_block(self, sequence: Sequence) -> None:
        """A part is found through its block."""

    def segments(self, chunks: list[Chunk], room: int) -> None:
        return None

    def commit(self) -> None:
        """Nothing changes until forks of the chunks' earlier tokens have been made."""

    def slide(self) -> None:
        grown, self._grown = self._grown, []
        self._slide(grown)

    def forget_block(self, block: int) -> None:
        if block in self._pins:
            assert not self._pins[block], "a pinned part outlives its block"
            del self._pins[block]
            if block in self._starts:
                del self._starts[block]
            self._arena.remove(Kind.WINDOW, block)

    def forget_node(self, node: int) -> None:
        """Parts go by blocks."""

    def parts_at(self, tokens: int, known: int) -> int:
        if known > self._first_seen(tokens):
            return 0
        blocks = blocks_for(tokens, self._block_size)
        return blocks - max(known // self._block_size, blocks - self._kept)

    def restore(self, table: Table, known: int) -> Hold:
        hold = Hold(self._pool.last_blocks(table.last_block, self.parts_at(table.computed, known)))
        self.pin(Hold(block for block in hold if block in self._pins))
        for at, block in enumerate(hold, table.num_blocks - len(hold)):
            if block not in self._pins:
                self._add(block)
                if known > at * self._block_size:
                    self._starts[block] = known % self._block_size
        return hold

    def offsets(self, hold: Hold) -> dict[int, int]:
        return {block: self._starts.get(block, 0) for block in hold}

    def check(self, checkpoints: Mapping[Checkpoint, Table], reserved: int) -> None:
        pins = Counter[int]()
        for checkpoint, table in checkpoints.items():
            pins.update(checkpoint.hold)
            assert list(checkpoint.hold) == self._pool.last_blocks(
                table.last_block, len(checkpoint.hold)
            )
            first = table.num_blocks - len(checkpoint.hold)
            assert first <= self._first_needed(table.computed)
            held = blocks_for(table.computed, self._block_size) - first
            assert held <= self._span, "a window has not given its blocks back"
        assert pins == {block: count for block, count in self._pins.items() if count}
        assert self.used == len(pins) + reserved
        cached = {block for block in range(len(self._pool.refs)) if self._pins.get(block) == 0}
        assert all(self._pool.refs[block] or block in self._pool.index.keys for block in cached)
        self._arena.check(Kind.WINDOW, set(pins), cached)

    def _extend(self, table: Table, blocks: int) -> None:
        assert table.checkpoint
        table.checkpoint.hold += (new := self._pool.last_blocks(table.last_block, blocks))
        for block in new:
            self._add(block)

    def _slide(self, sequences: list[Sequence]) -> None:
        size = self._block_size
        for sequence in sequences:
            assert sequence.checkpoint
            assert sequence.request
            hold, request = sequence.checkpoint.hold, sequence.request
            # A sample's own tokens are seldom returned to, and would fill the pool for nothing.
            wanted = sequence.prompt_length if self._prefix_cache or request.width > 1 else 0
            blocks = -(-sequence.computed // size)  # Without those of drafts.
            for at in range(sequence.num_blocks - len(hold), blocks - self._kept):
                block = hold.popleft()
                if sequence.rewinds or at * size < wanted or self._pins[block] > 1:
                    self._unpin(block)
                else:
                    self._pins[block], self.used = 0, self.used - 1
                    self.forget_block(block)

    def _first_seen(self, position: int) -> int:
        """The first key that the query at a position sees, or else the token before it."""
        return max(0, position - max(1, self._sizes.window - 1))

    def _first_needed(self, position: int) -> int:
        return self._first_seen(position) // self._block_size

    def _add(self, block: int) -> None:
        self._arena.place(Kind.WINDOW, block)
        self._pins[block] = 1
        self.used += 1

    def _copy(self, source: int, target: int) -> None:
        self._add(target)
        self._arena.copy(Kind.WINDOW, source, target)
        if source in self._starts:
            self._starts[target] = self._starts[source]

    def _unpin(self, block: int) -> None:
        self._pins[block] -= 1
        if not self._pins[block]:
            self.used -= 1
            self._arena.cache(Kind.WINDOW, block)
