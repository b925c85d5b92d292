"""The pool of reference-counted recurrent states."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator

from kvfork.scheduler.kinds import Kind
from kvfork.scheduler.kv_cache.arena import Arena
from kvfork.scheduler.kv_cache.checkpoints import Mark
from kvfork.scheduler.sequence import Sequence

_CACHED_SHARE = 2  # Kept states take at most one in this many of the pool's bytes.
_SUPERSEDED_WITHIN = 3  # States, between two marks of one sort.


class State:
    """Of all recurrent layers, after `position` tokens. It refers to the last one kept before."""

    __slots__ = (
        "before", "followers", "id", "mark", "minor", "node", "pins", "position", "writer",
    )  # fmt: skip

    def __init__(self, id: int, position: int) -> None:
        self.id: int | None = id  # None once it is evicted or overwritten.
        self.position = position
        self.before: State | None = None
        self.pins = self.followers = 0
        self.mark: Mark | None = None
        self.minor = False  # It is the first to be evicted.
        self.node: int | None = None  # Of the prefix index, if it is found there.
        self.writer: Sequence | None = None  # Who counts on overwriting it in this step.

    @property
    def superseded(self) -> bool:
        """The next boundary of the one sample that follows it takes its place."""
        unshared = self.followers == 1 and not self.pins
        return self.mark is Mark.BOUNDARY and self.id is not None and unshared

    def history(self) -> Iterator["State"]:
        state: State | None = self
        while state:
            if state.id is not None:
                yield state
            state = state.before


class StatePool:
    """A state that is no longer pinned stays as a kept state if it has a mark, and while it
    can be found: from a later state, or in the prefix index.
    """

    def __init__(self, arena: Arena, size: int) -> None:
        self._arena = arena
        self._most_cached = arena.capacity // (_CACHED_SHARE * size)
        arena.evictors[Kind.STATE] = lambda id: self.drop(self._cached[id])
        self.clear()

    def clear(self) -> None:
        self.pinned = 0
        self.by_node: dict[int, State] = {}
        self._cached: OrderedDict[int, State] = OrderedDict()
        self._free: list[int] = []
        self._made = 0

    def allocate(self) -> int:
        self._arena.make_room(Kind.STATE)
        if not self._free:
            self._free.append(self._made)
            self._made += 1
        self._arena.place(Kind.STATE, id := self._free.pop())
        return id

    def allocate_all(self, count: int) -> list[int]:
        """For drafts. The caller frees those of which it makes no `State`."""
        ids, self._free = self._free[-count:] if count else [], self._free[: -count or None]
        self._arena.place_all(Kind.STATE, ids)
        return ids + [self.allocate() for _ in range(count - len(ids))]

    def free_all(self, ids: list[int]) -> None:
        self._arena.remove(Kind.STATE, *ids)
        self._free += ids

    def vacate(self, state: State) -> int:
        """It is overwritten, so its id goes to its successor."""
        id, state.id = state.id, None
        assert id is not None
        self.unindex(state)
        return id

    def pin(self, state: State) -> None:
        assert state.id is not None
        if not state.pins:
            self.pinned += 1
            self._cached.pop(state.id, None)
            self._arena.uncache(Kind.STATE, state.id)
        state.pins += 1

    def unpin(self, state: State) -> None:
        state.pins -= 1
        if state.pins:
            return
        self.pinned -= 1
        if state.id is not None and state.mark and (state.followers or state.node is not None):
            self._cache(state, state.id)
        else:
            self.drop(state)
        if not state.followers:
            self.link(state, None)

    def link(self, state: State, before: State | None) -> None:
        """Have it follow the first that is left of `before` and those before that."""
        while before and before.id is None:
            before = before.before
        old, state.before = state.before, before
        if state.before:
            state.before.followers += 1
        while old:
            old.followers -= 1
            if old.followers or old.pins:
                return
            if old.node is None:
                self.drop(old)
            old.before, old = None, old.before

    def keep(self, state: State, mark: Mark, node: int | None) -> None:
        """Mark a pinned state, and drop the one that it takes the place of."""
        if not state.mark or (state.mark is not Mark.LASTING and mark is not Mark.PLACEHOLDER):
            state.mark = mark
        if node is not None and self.by_node.setdefault(node, state) is state:
            state.node = node
        for _ in range(0 if mark is Mark.LASTING else _SUPERSEDED_WITHIN):
            self.link(state, state.before)
            if not state.before or state.before.pins or state.before.followers > 1:
                return
            if state.before.mark is mark:
                self.drop(state.before)
                self.link(state, state.before)
                return
            state = state.before

    def insert_before(
        self, state: State, kept: State, mark: Mark, node: int | None, *, minor: bool
    ) -> None:
        """Keep a new state, that nobody pins, between one that is pinned and those before."""
        assert kept.id is not None
        kept.before, kept.followers, kept.minor, state.before = state.before, 1, minor, kept
        self.keep(kept, mark, node)
        self._cache(kept, kept.id)

    def move_up(self, kept: State, position: int, node: int) -> None:
        """Have a kept state stand for a later position, once the caller has put that in it."""
        assert kept.id is not None
        self.unindex(kept)
        kept.position, kept.node, self.by_node[node] = position, node, kept
        self._cached.move_to_end(kept.id, last=not kept.minor)
        self._arena.cache(Kind.STATE, kept.id, first=kept.minor)

    def unindex(self, state: State) -> None:
        if state.node is not None:
            del self.by_node[state.node]
            state.node = None

    def forget_node(self, node: int) -> None:
        if state := self.by_node.get(node):
            self.unindex(state)
            if not (state.pins or state.followers):
                self.drop(state)

    def check(self, pinned: Iterable[State], drafts: list[int]) -> None:
        pins = Counter(pinned)
        known: set[State] = set()
        for first in [*pins, *self._cached.values()]:
            state: State | None = first
            while state and state not in known:
                known.add(state)
                assert not state.before or state.before.position < state.position
                state = state.before
        followers = Counter(state.before for state in known)
        for state in known:
            assert (state.pins, state.followers) == (pins[state], followers[state])
            assert state.id is None or state.pins or self._cached[state.id] is state
            assert state.pins or state.followers or state.node is not None, "it cannot be found"
            assert not state.writer
        assert self.by_node == {state.node: state for state in known if state.node is not None}
        used = {state.id for state in pins if state.id is not None}
        assert self.pinned == len(pins) == len(used)
        assert len(self._cached) <= self._most_cached
        assert sorted([*used, *drafts, *self._cached, *self._free]) == list(range(self._made))
        self._arena.check(Kind.STATE, {*used, *drafts}, set(self._cached))

    def _cache(self, state: State, id: int) -> None:
        self._cached[id] = state
        self._cached.move_to_end(id, last=not state.minor)
        self._arena.cache(Kind.STATE, id, first=state.minor)
        if len(self._cached) > self._most_cached:
            self.drop(next(iter(self._cached.values())))

    def drop(self, state: State) -> None:
        if state.id is not None:
            self._cached.pop(id := self.vacate(state), None)
            self._arena.remove(Kind.STATE, id)
            self._free.append(id)
