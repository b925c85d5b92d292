"""The cache of recurrent layers: copy-on-write for a state, in the pass that updates it."""

from collections.abc import Hashable, Iterable, Iterator, Mapping

from kvfork.scheduler.kinds import CacheBytes, Kind
from kvfork.scheduler.kv_cache.arena import Arena
from kvfork.scheduler.kv_cache.checkpoints import Mark, lasting_interval, marks_for
from kvfork.scheduler.kv_cache.hybrid import Found
from kvfork.scheduler.kv_cache.pool import BlockPool
from kvfork.scheduler.kv_cache.states import State, StatePool
from kvfork.scheduler.schedule import Chunk, Segment
from kvfork.scheduler.sequence import Checkpoint, Counted, Sequence, Table


class RecurrentCache:
    """A chunk reads its table's state, and writes over it unless others hold it or it is kept."""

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
        self._interval = lasting_interval(block_size)
        self._states = StatePool(arena, sizes.state)
        self.clear()

    def clear(self) -> None:
        self._states.clear()
        self._reserved = 0
        self._claimed: list[State] = []  # Those that were given a writer.
        # Kept states by position, which are made only if the step leaves room.
        self._wishes: dict[Sequence, dict[int, Mark]] = {}
        self._moving_up: dict[int, Sequence] = {}  # By the node of the block that each has filled.
        self._stops: dict[Sequence, int] = {}  # Of the chunks that have wishes.
        self._wished_nodes: set[int | None] = set()
        self._written: dict[Sequence, list[State]] = {}
        self._drafts: dict[Sequence, list[int]] = {}  # The id of the state after each draft.

    @property
    def used(self) -> int:
        return self._states.pinned + self._reserved

    def max_length(self, capacity: int) -> int:
        blocks = self._sizes.blocks_within(capacity) if self._sizes.block else 2**62
        return blocks * self._block_size

    def find(self, table: Table, tokens: int, floor: int, room: int) -> Found[State] | None:
        for state in table.checkpoint.hold.history() if table.checkpoint else ():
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
        state = sequence.checkpoint and sequence.checkpoint.hold
        wanted = not state or shared or state.pins - dropped.get(state, 0) > 1
        return int(wanted and not sequence.reserved_parts)

    def reserve(self, sequence: Sequence, count: int) -> None:
        self._reserved += count
        sequence.reserved_parts += count
        if not sequence.reserved_parts:
            assert sequence.checkpoint
            sequence.checkpoint.hold.writer = sequence
            self._claimed.append(sequence.checkpoint.hold)

    def takes_block_simply(self, sequence: Sequence) -> bool:
        state = sequence.checkpoint.hold  # type: ignore[union-attr]
        return state.pins == 1 and not state.mark  # So nobody else can come to hold it.

    def unreserve(self, sequence: Sequence) -> None:
        self._reserved -= sequence.reserved_parts
        sequence.reserved_parts = 0
        if sequence.checkpoint and sequence.checkpoint.hold:
            sequence.checkpoint.hold.writer = None

    def reach(self, sequence: Sequence) -> int:
        """Relatives can take a state only from the end of a chunk."""
        for link in reversed(sequence.builds or ()):
            if link.prefix.waiters > 1 and link.tokens > sequence.computed:
                return link.tokens
        return sequence.length

    def grow(self, sequence: Sequence, blocks: int, stop: int) -> None:
        assert sequence.checkpoint
        assert sequence.request
        start, state = sequence.computed, sequence.checkpoint.hold
        if (
            blocks
            and sequence.length - start == 1
            and start % self._interval
            and start > sequence.prompt_length
            and sequence.checkpoint.writable
            and not (sequence.reserved_parts or state.mark)
            and not (sequence.rewinds and sequence.in_flight)
        ):
            if self._prefix_cache and (node := self._node_at(sequence, start)) is not None:
                self._moving_up[node] = sequence
            return
        self._wish(sequence, stop)

    def add_drafts(self, sequences: list[Sequence]) -> None:
        """Each draft gets a state of its own, since any of them may be the last that is right."""
        ids, first = self._states.allocate_all(sum([one.drafts for one in sequences])), 0
        for sequence in sequences:
            self._drafts[sequence] = ids[first : (first := first + sequence.drafts)]
        self._reserved += first

    def trim(self, accepted: Counted) -> None:
        """A sequence's state swaps places with that after its last right draft."""
        group, size, unused = self._arena.groups[Kind.STATE], self._block_size, list[int]()
        for sequence, count in accepted:
            ids, state = self._drafts[sequence], sequence.checkpoint.hold  # type: ignore[union-attr]
            del self._drafts[sequence]
            self._reserved -= sequence.drafts
            unused += ids[count:]
            if not count:
                continue
            # The ids of the states that it has passed, from the position `first` on.
            passed, first = ids[: count - 1], state.position + 1
            if state.mark:
                self._keep(sequence, state, state.mark)  # Its block may be new to the index.
                self._move_on(sequence, [State(ids[count - 1], sequence.computed)], {})
            else:
                group.swap(state.id, ids[count - 1])
                passed, first = [ids[count - 1], *passed], state.position
                state.position = sequence.computed
            for position, id in enumerate(passed, first):
                if position % size or not self._keep_passed(sequence, id, position):
                    unused += [id]
        self._states.free_all(unused)

    def cache_last_block(self, sequence: Sequence) -> None:
        assert sequence.checkpoint
        self._keep(sequence, sequence.checkpoint.hold, Mark.BOUNDARY)

    def segments(self, chunks: list[Chunk], room: int) -> list[Segment]:
        """Kept states get what room is left, so nobody ever waits for one."""
        for state in self._claimed:
            state.writer = None
        self._claimed = []
        pieces: dict[Sequence, list[Segment]] = {}
        for sequence in self._wishes:
            room = self._cut(sequence, room, pieces.setdefault(sequence, []))
        if self._moving_up:
            pieces |= self._move_up(room)
        by_id: list[Segment] = []
        for sequence, start, stop in chunks:
            if sequence in pieces:
                by_id += pieces[sequence]
            else:
                state = sequence.checkpoint.hold  # type: ignore[union-attr]
                state.position = stop - sequence.drafts
                by_id += [(state.position - start, state.id, state.id)]
            for id in self._drafts[sequence] if sequence.drafts else ():
                by_id += [(1, by_id[-1][2], id)]
        group = self._arena.groups[Kind.STATE]  # Only now, since allocating may move states.
        last, places = group.first, group.places
        return [(tokens, last - places[old], last - places[new]) for tokens, old, new in by_id]

    def commit(self) -> None:
        for sequence, written in self._written.items():
            self.unreserve(sequence)
            self._move_on(sequence, written, self._wishes[sequence])
        self._wishes, self._wished_nodes, self._written = {}, set(), {}

    def slide(self) -> None:
        """A state leaves nothing behind."""

    def forget_block(self, block: int) -> None:
        """States go by nodes, which duplicates have in common."""

    def forget_node(self, node: int) -> None:
        self._states.forget_node(node)

    def parts_at(self, tokens: int, known: int) -> int:
        return 1

    def restore(self, table: Table, known: int) -> State:
        return self.pin(State(self._states.allocate(), table.computed))

    def offsets(self, hold: State) -> dict[int, int]:
        assert hold.id is not None
        return {hold.id: 0}

    def check(self, checkpoints: Mapping[Checkpoint, Table], reserved: int) -> None:
        assert all(
            checkpoint.hold.position == table.computed for checkpoint, table in checkpoints.items()
        )
        drafts = [id for ids in self._drafts.values() for id in ids]
        assert self._reserved == reserved + len(drafts)
        self._states.check((checkpoint.hold for checkpoint in checkpoints), drafts)

    def _move_on(self, sequence: Sequence, written: list[State], wishes: dict[int, Mark]) -> None:
        """Through some new states, of which it holds the last from now on."""
        assert sequence.checkpoint
        states, before = self._states, sequence.checkpoint.hold
        for state in written:
            states.pin(state)
            states.link(state, before)
            if before:
                states.unpin(before)
            if state.position in wishes:
                self._keep(sequence, state, wishes[state.position])
            before = state
        sequence.checkpoint.hold = before

    def _keep_passed(self, sequence: Sequence, id: int, position: int) -> bool:
        """As decoding would, at a block's end that drafts have passed. True if it takes the id."""
        states, state = self._states, sequence.checkpoint.hold  # type: ignore[union-attr]
        node, kept = self._node_at(sequence, position), state.before
        if not position % self._interval and (self._prefix_cache or sequence.rewinds):
            states.insert_before(state, State(id, position), Mark.LASTING, node, minor=False)
            return True
        if node is None or node in states.by_node:
            return False
        if kept and kept.superseded:
            self._arena.groups[Kind.STATE].swap(kept.id, id)
            states.move_up(kept, position, node)
            return False
        minor = sequence.request.width > 1  # type: ignore[union-attr]
        states.insert_before(state, State(id, position), Mark.BOUNDARY, node, minor=minor)
        return True

    def _wish(self, sequence: Sequence, stop: int) -> None:
        marks = marks_for(sequence, stop, self._block_size, prefix_cache=self._prefix_cache)
        wishes = self._wishes.setdefault(sequence, {})
        for position, mark in marks.items():
            node = self._node_at(sequence, position)
            new = node is not None and not (
                node in self._states.by_node or node in self._wished_nodes
            )
            # The state before the chunk is there already.
            if new or position == sequence.computed or sequence.rewinds:
                wishes[position] = mark
            if new:
                self._wished_nodes.add(node)
        self._stops[sequence] = stop

    def _keep(self, sequence: Sequence, state: State, mark: Mark) -> None:
        assert sequence.request
        if not state.mark:
            state.minor = mark is Mark.BOUNDARY and sequence.request.width > 1
        self._states.keep(state, mark, self._node_at(sequence, state.position))

    def _node_at(self, sequence: Sequence, position: int) -> int | None:
        """Of the block that ends there."""
        block: int = sequence.last_block  # type: ignore[assignment]
        if position % self._block_size:
            return None
        for _ in range(position // self._block_size, sequence.num_blocks):
            block = self._pool.parents[block]
        return self._pool.index.node(block)

    def _move_up(self, room: int) -> dict[Sequence, list[Segment]]:
        """Decoding has filled a block. The state swaps places with the kept state of the block
        before, and so writes over that.
        """
        states, group, pieces = self._states, self._arena.groups[Kind.STATE], {}
        moving = [
            (node, one) for node, one in self._moving_up.items() if node not in states.by_node
        ]
        self._moving_up = {}
        for _, sequence in moving:
            state = sequence.checkpoint.hold  # type: ignore[union-attr]
            if room > 0 and not (state.before and state.before.superseded):
                empty = State(states.allocate(), state.position)  # Until it is moved up.
                minor = sequence.request.width > 1  # type: ignore[union-attr]
                states.insert_before(state, empty, Mark.BOUNDARY, None, minor=minor)
                room -= 1
        for node, sequence in moving:  # Only now, since an allocation may evict a kept state.
            state = sequence.checkpoint.hold  # type: ignore[union-attr]
            if (kept := state.before) and kept.superseded:
                group.swap(kept.id, state.id)
                states.move_up(kept, state.position, node)
                state.position += 1
                pieces[sequence] = [(1, kept.id, state.id)]
        return pieces

    def _cut(self, sequence: Sequence, room: int, pieces: list[Segment]) -> int:
        """Add a chunk's segments, by the ids of their states. Returns the room left."""
        assert sequence.checkpoint
        states, wishes, start = self._states, self._wishes[sequence], sequence.computed
        state, stop = sequence.checkpoint.hold, self._stops.pop(sequence)
        if start in wishes:
            self._keep(sequence, state, wishes[start])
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
            if written:
                source, target = target, states.allocate()
            pieces.append((end - start, target if source is None else source, target))
            written.append(State(target, start := end))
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
