"""One stretch of memory for two kinds of cache, whose slots differ in size.

Each kind fills it from one end, so either can have all that the other leaves:

    | full | hole | full | full |->              <-| state     | hole      | state     |

Where the ends would meet, the other kind's outermost slot is moved into one of its holes.
"""

from array import array
from collections import OrderedDict
from collections.abc import Callable

from kvfork.scheduler.kv_cache.kinds import CacheBytes, Copy, Kind


class Lane:
    """The slots of one kind, by their place from its end. Their owners are small integers."""

    def __init__(self, kind: Kind, size: int, capacity: int) -> None:
        self.size = size
        # The slot of a place is `origin + direction * place`.
        self.origin, self.direction = (0, 1) if kind is Kind.FULL else (capacity // size - 1, -1)
        self.places = array("i")  # Of each owner. What an owner with no slot has means nothing.
        self.listed = 0  # Owners that `places` has room for.
        self.owners: list[int | None] = []
        self.holes: dict[int, None] = {}
        self.cached: dict[int, None] = {}

    def slot(self, owner: int) -> int:
        return self.origin + self.direction * self.places[owner]

    def list_owners(self, count: int) -> None:
        if count > self.listed:
            self.places.frombytes(bytes(self.places.itemsize * (2 * count - self.listed)))
            self.listed = 2 * count

    def swap(self, one: int, other: int) -> None:
        self.places[one], self.places[other] = self.places[other], self.places[one]
        self.owners[self.places[one]], self.owners[self.places[other]] = one, other


class Arena:
    """What is only cached stays until its memory is wanted, the least recently used first."""

    def __init__(self, sizes: CacheBytes, capacity: int) -> None:
        self.capacity = capacity
        self.evictors: dict[Kind, Callable[[int], None]] = {}  # Each calls `remove`.
        self.moves = 0  # It rises whenever a block gets another address.
        self._sizes = sizes
        self.clear()

    def clear(self) -> None:
        sizes = {kind: size for kind in Kind if (size := self._sizes.of(kind))}
        self.lanes = {kind: Lane(kind, size, self.capacity) for kind, size in sizes.items()}
        self.copies: list[Copy] = []
        self._cached: OrderedDict[tuple[Kind, int], None] = OrderedDict()
        self._taken = self._extent = 0  # Bytes, without the holes and with them.

    def make_room(self, kind: Kind) -> None:
        while kind in self.lanes and self._taken + self.lanes[kind].size > self.capacity:
            other, owner = next(iter(self._cached))
            self.evictors[other](owner)

    def place(self, kind: Kind, owner: int) -> None:
        if kind not in self.lanes:
            return
        lane = self.lanes[kind]
        if self._taken + lane.size > self.capacity:
            self.make_room(kind)
        self._taken += lane.size
        self.moves += kind is not Kind.STATE
        if owner >= lane.listed:
            lane.list_owners(owner + 1)
        if lane.holes:
            place, _ = lane.holes.popitem()
            lane.owners[place] = owner
        else:
            place, self._extent = len(lane.owners), self._extent + lane.size
            lane.owners += [owner]
            while self._extent > self.capacity:
                self._shrink(next(other for other in self.lanes if other is not kind))
        lane.places[owner] = place

    def remove(self, kind: Kind, owner: int) -> None:
        if kind in self.lanes:
            lane = self.lanes[kind]
            if owner in lane.cached:
                del lane.cached[owner], self._cached[kind, owner]
            place = lane.places[owner]
            lane.owners[place] = lane.holes[place] = None
            self._taken -= lane.size

    def copy(self, kind: Kind, source: int, target: int) -> None:
        if lane := self.lanes.get(kind):
            self.copies.append((kind, lane.slot(source), lane.slot(target)))

    def cache(self, kind: Kind, owner: int, *, first: bool = False) -> None:
        if kind in self.lanes:
            lane = self.lanes[kind]
            if owner in lane.cached:
                del self._cached[kind, owner]
            lane.cached[owner] = self._cached[kind, owner] = None
            if first:
                self._cached.move_to_end((kind, owner), last=False)

    def uncache(self, kind: Kind, owner: int) -> None:
        if (kind, owner) in self._cached:
            del self.lanes[kind].cached[owner], self._cached[kind, owner]

    def check(self, kind: Kind, used: set[int], cached: set[int]) -> None:
        """Assert that just these owners have slots of a kind, and that no slots overlap."""
        lanes = self.lanes.values()
        assert self._extent == sum(len(lane.owners) * lane.size for lane in lanes) <= self.capacity
        assert self._taken == self._extent - sum(len(lane.holes) * lane.size for lane in lanes)
        if lane := self.lanes.get(kind):
            owners = {lane.places[owner]: owner for owner in used | cached}
            assert len(owners) == len(used) + len(cached) == len(lane.owners) - len(lane.holes)
            assert all(lane.owners[place] == owner for place, owner in owners.items())
            assert cached == lane.cached.keys()
            assert cached == {owner for other, owner in self._cached if other is kind}

    def _shrink(self, kind: Kind) -> None:
        lane = self.lanes[kind]
        self._extent -= lane.size
        if (owner := lane.owners.pop()) is None:
            del lane.holes[len(lane.owners)]
            return
        source, (place, _) = lane.slot(owner), lane.holes.popitem()
        lane.owners[place], lane.places[owner] = owner, place
        self.copies.append((kind, source, lane.slot(owner)))
        self.moves += 1
