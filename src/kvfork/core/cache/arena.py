"""One stretch of memory for two kinds of cache, whose slots differ in size.

Each kind fills it from one end, so either can have all that the other leaves:

    | full | hole | full | full |->              <-| state     | hole      | state     |

Where the ends would meet, the other kind's outermost slot is moved into one of its holes.
"""

from array import array
from collections import OrderedDict
from collections.abc import Callable

from kvfork.core.cache.kinds import CacheBytes, Kind
from kvfork.core.step import Copy


class Lane:
    """The slots of one kind, by their place from its end. Their owners are small integers."""

    def __init__(self, kind: Kind, size: int, capacity: int) -> None:
        self.size = size
        # The slot of a place is `origin + direction * place`.
        self.origin, self.direction = (0, 1) if kind is Kind.FULL else (capacity // size - 1, -1)
        self.places = array("i")  # Of each owner. What an owner with no slot has means nothing.
        self.owners: list[int | None] = []
        self.holes: dict[int, None] = {}
        self.cached: set[int] = set()

    def slot(self, owner: int) -> int:
        return self.origin + self.direction * self.places[owner]


class Arena:
    """What is only cached stays until its memory is wanted, the least recently used first."""

    def __init__(self, sizes: CacheBytes, capacity: int) -> None:
        self.capacity = capacity
        self.evictors: dict[Kind, Callable[[int], None]] = {}  # Each calls `remove`.
        self._sizes = sizes
        self.clear()

    def clear(self) -> None:
        sizes = {kind: size for kind in Kind if (size := self._sizes.of(kind))}
        self.lanes = {kind: Lane(kind, size, self.capacity) for kind, size in sizes.items()}
        self.copies: list[Copy] = []
        self._cached: OrderedDict[tuple[Kind, int], None] = OrderedDict()
        self._taken = self._extent = 0  # Bytes, without the holes and with them.

    def make_room(self, kind: Kind) -> None:
        while self._taken + self._sizes.of(kind) > self.capacity:
            other, owner = next(iter(self._cached))
            self.evictors[other](owner)

    def place(self, kind: Kind, owner: int) -> None:
        if not (lane := self.lanes.get(kind)):
            return
        self.make_room(kind)
        self._taken += lane.size
        self.list_owners(kind, owner + 1)
        if lane.holes:
            place, _ = lane.holes.popitem()
            lane.owners[place] = owner
        else:
            place, self._extent = len(lane.owners), self._extent + lane.size
            lane.owners.append(owner)
            while self._extent > self.capacity:
                self._shrink(next(other for other in self.lanes if other is not kind))
        lane.places[owner] = place

    def list_owners(self, kind: Kind, count: int) -> None:
        """Have `places` reach that far."""
        places = self.lanes[kind].places
        places.extend([0] * (count - len(places)))

    def remove(self, kind: Kind, owner: int) -> None:
        self.uncache(kind, owner)
        if lane := self.lanes.get(kind):
            place = lane.places[owner]
            lane.owners[place] = lane.holes[place] = None
            self._taken -= lane.size

    def copy(self, kind: Kind, source: int, target: int) -> None:
        if lane := self.lanes.get(kind):
            self.copies.append((kind, lane.slot(source), lane.slot(target)))

    def cache(self, kind: Kind, owner: int, *, first: bool = False) -> None:
        if lane := self.lanes.get(kind):
            lane.cached.add(owner)
            self._cached[kind, owner] = None
            self._cached.move_to_end((kind, owner), last=not first)

    def uncache(self, kind: Kind, owner: int) -> None:
        if (lane := self.lanes.get(kind)) and owner in lane.cached:
            lane.cached.remove(owner)
            del self._cached[kind, owner]

    def check(self, kind: Kind, used: set[int], cached: set[int]) -> None:
        """Assert that just these owners have slots of a kind, and that no slots overlap."""
        lanes = self.lanes.values()
        assert self._extent == sum(len(lane.owners) * lane.size for lane in lanes) <= self.capacity
        assert self._taken == self._extent - sum(len(lane.holes) * lane.size for lane in lanes)
        if lane := self.lanes.get(kind):
            owners = {lane.places[owner]: owner for owner in used | cached}
            assert len(owners) == len(used) + len(cached) == len(lane.owners) - len(lane.holes)
            assert all(lane.owners[place] == owner for place, owner in owners.items())
            assert (
                cached == lane.cached == {owner for other, owner in self._cached if other is kind}
            )

    def _shrink(self, kind: Kind) -> None:
        lane = self.lanes[kind]
        self._extent -= lane.size
        if (owner := lane.owners.pop()) is None:
            del lane.holes[len(lane.owners)]
            return
        source, (place, _) = lane.slot(owner), lane.holes.popitem()
        lane.owners[place], lane.places[owner] = owner, place
        self.copies.append((kind, source, lane.slot(owner)))
