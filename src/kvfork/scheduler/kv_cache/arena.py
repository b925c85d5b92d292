"""One stretch of memory for two kinds of cache, whose blocks or states differ in size.

Each kind fills it from one end, so either can have all that the other leaves:

    | full | hole | full | full |->              <-| state     | hole      | state     |

Where the ends would meet, the other kind's outermost address is moved into one of its holes.
"""

from array import array
from collections import OrderedDict
from collections.abc import Callable
from itertools import islice

from kvfork.scheduler.kinds import CacheBytes, Copy, Kind


class CacheGroup:
    """Where one kind's blocks or states lie. A *place* counts from its end of the memory.

    The *owner* of a place is the id of a block or of a state.
    """

    def __init__(self, kind: Kind, size: int, capacity: int) -> None:
        self.size = size
        # The address of a place is `first + direction * place`.
        self.first, self.direction = (0, 1) if kind is Kind.FULL else (capacity // size - 1, -1)
        self.places = array("i")  # Of each owner. What an owner with no address has means nothing.
        self.listed = 0  # Owners that `places` has room for.
        self.owners: list[int | None] = []
        self.holes: dict[int, None] = {}
        self.cached: dict[int, None] = {}

    def address(self, owner: int) -> int:
        return self.first + self.direction * self.places[owner]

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
        self.groups = {kind: CacheGroup(kind, size, self.capacity) for kind, size in sizes.items()}
        self.copies: list[Copy] = []
        self._cached: OrderedDict[tuple[Kind, int], None] = OrderedDict()
        self._taken = self._extent = 0  # Bytes, without the holes and with them.

    def make_room(self, kind: Kind) -> None:
        while kind in self.groups and self._taken + self.groups[kind].size > self.capacity:
            other, owner = next(iter(self._cached))
            self.evictors[other](owner)

    def place(self, kind: Kind, owner: int) -> None:
        if kind not in self.groups:
            return
        group = self.groups[kind]
        if self._taken + group.size > self.capacity:
            self.make_room(kind)
        self._taken += group.size
        self.moves += kind is not Kind.STATE
        if owner >= group.listed:
            group.list_owners(owner + 1)
        if group.holes:
            place, _ = group.holes.popitem()
            group.owners[place] = owner
        else:
            place, self._extent = len(group.owners), self._extent + group.size
            group.owners += [owner]
            while self._extent > self.capacity:
                self._shrink(next(other for other in self.groups if other is not kind))
        group.places[owner] = place

    def place_all(self, kind: Kind, owners: list[int]) -> None:
        """Quicker than one by one, for owners that have had a place before."""
        group = self.groups[kind]
        holes = list(islice(reversed(group.holes), len(owners)))
        for owner, place in zip(owners, holes, strict=False):
            del group.holes[place]
            group.owners[place], group.places[owner] = owner, place
        self._taken += len(holes) * group.size
        self.moves += kind is not Kind.STATE
        for owner in owners[len(holes) :]:
            self.place(kind, owner)

    def remove(self, kind: Kind, *owners: int) -> None:
        for owner in owners if kind in self.groups else ():
            group = self.groups[kind]
            if owner in group.cached:
                del group.cached[owner], self._cached[kind, owner]
            place = group.places[owner]
            group.owners[place] = group.holes[place] = None
            self._taken -= group.size

    def copy(self, kind: Kind, source: int, target: int) -> None:
        if group := self.groups.get(kind):
            self.copies.append((kind, group.address(source), group.address(target)))

    def cache(self, kind: Kind, owner: int, *, first: bool = False) -> None:
        if kind in self.groups:
            group = self.groups[kind]
            if owner in group.cached:
                del self._cached[kind, owner]
            group.cached[owner] = self._cached[kind, owner] = None
            if first:
                self._cached.move_to_end((kind, owner), last=False)

    def uncache(self, kind: Kind, owner: int) -> None:
        if (kind, owner) in self._cached:
            del self.groups[kind].cached[owner], self._cached[kind, owner]

    def check(self, kind: Kind, used: set[int], cached: set[int]) -> None:
        """Assert that just these owners have addresses of a kind, and that none overlap."""
        groups = self.groups.values()
        assert (
            self._extent == sum(len(group.owners) * group.size for group in groups) <= self.capacity
        )
        assert self._taken == self._extent - sum(len(group.holes) * group.size for group in groups)
        if group := self.groups.get(kind):
            owners = {group.places[owner]: owner for owner in used | cached}
            assert len(owners) == len(used) + len(cached) == len(group.owners) - len(group.holes)
            assert all(group.owners[place] == owner for place, owner in owners.items())
            assert cached == group.cached.keys()
            assert cached == {owner for other, owner in self._cached if other is kind}

    def _shrink(self, kind: Kind) -> None:
        group = self.groups[kind]
        self._extent -= group.size
        if (owner := group.owners.pop()) is None:
            del group.holes[len(group.owners)]
            return
        source, (place, _) = group.address(owner), group.holes.popitem()
        group.owners[place], group.places[owner] = owner, place
        self.copies.append((kind, source, group.address(owner)))
        self.moves += 1
