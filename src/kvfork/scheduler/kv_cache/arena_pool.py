"""The pool of blocks in a model that has a second kind of cache."""

from collections.abc import Hashable, Iterable
from typing import Protocol

from kvfork.scheduler.kinds import Kind
from kvfork.scheduler.kv_cache.arena import Arena
from kvfork.scheduler.kv_cache.pool import BlockPool

_UNLIMITED = 2**62  # The arena's bytes are the limit.
# With no full layers a cached block costs the arena nothing, so their number is held to this many
# for each block that the pool has room for.
_CACHED_PER_BLOCK = 16


class Dependent(Protocol):
    """What keeps cache of its own for blocks, or for nodes of the prefix index."""

    def forget_block(self, block: int) -> None: ...

    def forget_node(self, node: int) -> None: ...


class ArenaPool(BlockPool):
    """A block's id stands for its positions, and the arena says where its full layers lie."""

    dependent: Dependent

    def __init__(self, arena: Arena, num_blocks: int) -> None:
        super().__init__(_UNLIMITED)
        self._arena = arena
        self._most_cached = (
            _UNLIMITED if Kind.FULL in arena.groups else _CACHED_PER_BLOCK * num_blocks
        )
        arena.evictors[Kind.FULL] = self._evict

    def allocate(self, parent: int | None) -> int:
        self._arena.make_room(Kind.FULL)  # First, so that an evicted block's id is used again.
        block = super().allocate(parent)
        self._arena.place(Kind.FULL, block)
        return block

    def revive(self, block: int, parent: int | None) -> None:
        super().revive(block, parent)
        self._arena.uncache(Kind.FULL, block)

    def copy(self, source: int, target: int) -> None:
        self._arena.copy(Kind.FULL, source, target)

    def cache_block(self, block: int, parent: int | None, content: Hashable) -> None:
        """Of duplicates the newest is elected: the other was not hit, so it lacks something."""
        if (duplicate := self.index.cache_block(block, parent, content)) != block:
            self.index.prefer(block)
            if duplicate in self._cached:
                self._evict(duplicate)

    def uncache_block(self, block: int) -> None:
        if (node := self.index.node(block)) is not None and self.index.elect(block) == block:
            self.dependent.forget_node(node)
        super().uncache_block(block)

    def check(self, last_blocks: Iterable[int], reserved: int) -> None:
        super().check(last_blocks, reserved)
        used = {block for block, count in enumerate(self.refs) if count}
        self._arena.check(Kind.FULL, used, set(self._cached))

    def _keep(self, block: int) -> None:
        self._cached[block] = None
        self._arena.cache(Kind.FULL, block)
        if self._most_cached < _UNLIMITED and self.cached > self._most_cached:
            self._evict(next(iter(self._cached)))

    def _discard(self, block: int) -> None:
        super()._discard(block)
        self._arena.remove(Kind.FULL, block)
        self.dependent.forget_block(block)

    def _evict(self, block: int) -> None:
        del self._cached[block]
        self.uncache_block(block)
        self._discard(block)
