"""The cache of recurrent layers: copy-on-write for a state, in the pass that updates it."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from kvfork.core.cache.arena import Arena
from kvfork.core.cache.bounded import Found
from kvfork.core.cache.kinds import CacheBytes, Kind
from kvfork.core.cache.pool import BlockPool
from kvfork.core.cache.resume_points import Mark, marks_for
from kvfork.core.cache.states import State, StatePool
from kvfork.core.sequence import Sequence, Table, Tip
from kvfork.core.step import Chunk, Segment


class _Wish(NamedTuple):
    """For a resume point, which is made only if the step leaves room."""

    mark: Mark
    node: int | None


class RecurrentCache:
    """A chunk reads its tip's state. It writes over that, unless others hold it or it is kept."""

    def __init__(
        self,
        pool: BlockPool,
        arena: Arena,
        sizes: CacheBytes,
        block_size: int,
        *,
        prefix_cache: bool,
    ) -> None:
        self._pool = pool
        self._arena = arena
        self._sizes = sizes
        self._block_size = block_size
        self._prefix_cache = prefix_cache
        self._states = StatePool(arena, sizes.state)
        self.clear()

    def clear(self) -> None:
        self._states.clear()
        self._reserved = 0
        self._claimed: list[State] = []  # Those that were given a writer.
        self._wishes: dict[Sequence, dict[int, _Wish]] = {}  # By position.
        self._wished_nodes: set[int | None] = set()
        self._written: dict[Sequence, list[State]] = {}

    @property
    def used(self) -> int:
        return self._states.pinned + self._reserved

    def max_length(self, capacity: int) -> int:
        blocks = self._sizes.blocks_within(capacity) if self._sizes.block else 2**62
        return blocks * self._block_size

    def find(self, table: Table, tokens: int, floor: int, room: int) -> Found[State] | None:
        for state in table.tip.hold.history() if table.tip else ():
            if state.position <= floor:
                break
            if state.position <= tokens and _cost(state) <= max(0, room):
                return Found(state.position, state)
        return None

    def find_hit(self, hits: Table, floor: int, room: int) -> Found[State] | None:
        for node in self._nodes(hits, floor):
            if (state := self._states.by_node.get(node)) and _cost(state) <= max(0, room):
                state.mark, state.minor = Mark.LASTING, False
                return Found(state.position, state)
        return None

    def expected(self, hits: Table, floor: int) -> bool:
        return not self._wished_nodes.isdisjoint(self._nodes(hits, floor))

    def pin(self, hold: State) -> State:
        if writer := hold.writer:
            hold.writer = None
            self.reserve(writer, 1)
        self._states.pin(hold)
        return hold

    def unpin(self, hold: State) -> None:
        self._states.unpin(hold)

    def parts(self, hold: State) -> Iterable[Hashable]:
        return (hold,)

    def pins(self, part: Hashable) -> int:
        assert isinstance(part, State)
        return part.pins

    def duplicate(self, hold: State, table: Table) -> State:
        assert hold.id is not None
        copy = State(id := self._states.allocate(), hold.position)
        self._arena.copy(Kind.STATE, hold.id, id)
        return self.pin(copy)

    def replace_last(self, hold: State, block: int) -> None:
        """A state does not depend on which blocks hold its tokens."""

    def need(self, sequence: Sequence, shared: bool, dropped: Mapping[Hashable, int]) -> int:
        state = sequence.tip and sequence.tip.hold
        wanted = not state or shared or state.pins - dropped.get(state, 0) > 1
        return int(wanted and not sequence.reserved_parts)

    def reserve(self, sequence: Sequence, count: int) -> None:
        self._reserved += count
        sequence.reserved_parts += count
        if not sequence.reserved_parts:
            assert sequence.tip
            sequence.tip.hold.writer = sequence
            self._claimed.append(sequence.tip.hold)

    def unreserve(self, sequence: Sequence) -> None:
        self._reserved -= sequence.reserved_parts
        sequence.reserved_parts = 0
        if sequence.tip and sequence.tip.hold:
            sequence.tip.hold.writer = None

    def reach(self, sequence: Sequence) -> int:
        """Relatives can take a state only from the end of a chunk."""
        for link in reversed(sequence.builds or ()):
            if link.stem.heirs > 1 and link.tokens > sequence.computed:
                return link.tokens
        return sequence.length

    def grow(self, sequence: Sequence, blocks: int, stop: int) -> None:
        size, index = self._block_size, self._pool.index
        marks = marks_for(sequence, stop, size, prefix_cache=self._prefix_cache)
        nodes = {}
        for at, block in self._pool.backwards(sequence.last_block, sequence.num_blocks):
            if not marks or (at + 1) * size <= sequence.computed:
                break
            nodes[(at + 1) * size] = index.node(block)
        wishes = self._wishes[sequence] = {}
        for position, mark in marks.items():
            node = nodes.get(position)
            new = node is not None and not (
                node in self._states.by_node or node in self._wished_nodes
            )
            if new or sequence.rewinds or position == sequence.computed:
                wishes[position] = _Wish(mark, node)
            if new:
                self._wished_nodes.add(node)

    def segments(self, chunks: list[Chunk], room: int) -> list[Segment]:
        """Resume points get what room is left, so nobody ever waits for one."""
        for state in self._claimed:
            state.writer = None
        self._claimed = []
        pieces: list[Segment] = []
        for sequence, start, stop in chunks:
            if sequence in self._wishes:
                room = self._cut(sequence, stop, room, pieces)
            else:
                state = sequence.tip.hold  # type: ignore[union-attr]
                state.position = stop
                pieces.append((stop - start, state.id, state.id))
        slot = self._arena.lanes[Kind.STATE].slot  # Only now, since allocating may move states.
        return [(tokens, slot(source), slot(target)) for tokens, source, target in pieces]

    def commit(self) -> None:
        states = self._states
        for sequence, written in self._written.items():
            assert sequence.tip
            assert sequence.request
            self.unreserve(sequence)
            before = sequence.tip.hold
            for state in written:
                states.pin(state)
                states.link(state, before)
                if before:
                    states.unpin(before)
                if wish := self._wishes[sequence].get(state.position):
                    state.minor = wish.mark is Mark.BOUNDARY and sequence.request.width > 1
                    states.keep(state, *wish)
                before = state
            sequence.tip.hold = before
        self._wishes, self._wished_nodes, self._written = {}, set(), {}

    def slide(self) -> None:
        """A state leaves nothing behind."""

    def forget_block(self, block: int) -> None:
        """States go by nodes, which twins have in common."""

    def forget_node(self, node: int) -> None:
        self._states.forget_node(node)

    def parts_at(self, tokens: int, known: int) -> int:
        return 1

    def restore(self, table: Table, known: int) -> State:
        return self.pin(State(self._states.allocate(), table.computed))

    def offsets(self, hold: State) -> dict[int, int]:
        assert hold.id is not None
        return {hold.id: 0}

    def check(self, tips: Mapping[Tip, Table], reserved: int) -> None:
        assert all(tip.hold.position == table.computed for tip, table in tips.items())
        assert self._reserved == reserved
        self._states.check(tip.hold for tip in tips)

    def _cut(self, sequence: Sequence, stop: int, room: int, pieces: list[Segment]) -> int:
        """Add a chunk's segments, by the ids of their states. Returns the room left."""
        assert sequence.tip
        states, wishes, start = self._states, self._wishes[sequence], sequence.computed
        state = sequence.tip.hold
        if start in wishes:
            states.keep(state, *wishes[start])
        source = state and state.id
        if sequence.reserved_parts:
            target = states.allocate()
        elif state.mark and room > 0:
            target, room = states.allocate(), room - 1
        else:
            target = states.vacate(state)
        ends = [position for position in wishes if start < position < stop]
        ends = ends[max(0, len(ends) - room) :]
        written = self._written[sequence] = []
        for end in (*ends, stop):
            pieces.append((end - start, target if source is None else source, target))
            written.append(State(target, end))
            if end < stop:
                start, source, target = end, target, states.allocate()
        return room - len(ends)

    def _nodes(self, hits: Table, floor: int) -> Iterator[int]:
        """Of its blocks that end above `floor`, the last first."""
        for at, block in self._pool.backwards(hits.last_block, hits.num_blocks):
            if (at + 1) * self._block_size <= floor:
                return
            if (node := self._pool.index.node(block)) is not None:
                yield node


def _cost(state: State) -> int:
    """Of pinning it. Its writer would then need a state of its own."""
    return int(not state.pins or state.writer is not None)
