"""The prefix index: from a block's tokens, and all tokens before them, to the block."""

from collections.abc import Hashable

# The node of the tokens before a block (None at the start), and the block's own tokens. Keys are
# compared whole, so a hash collision cannot return another prompt's cache.
Key = tuple[int | None, Hashable]


class PrefixIndex:
    """A trie over the blocks of the prefix cache, which are full, and which nothing may write to.

    Sequences that compute equal tokens side by side make *duplicates*: blocks with one key. Those
    have the same node, so what follows either is found; the index points to one of them.
    """

    def __init__(self) -> None:
        self._blocks: dict[Key, int] = {}
        self.keys: dict[int, Key] = {}  # Of each indexed block.
        self._nodes: dict[int, int] = {}
        self._nodes_made = 0  # Nodes are never reused, so an evicted parent hides its children.

    def find(self, parent: int | None, content: Hashable) -> int | None:
        """The block that holds `content` right after the tokens of block `parent`."""
        if parent is None:
            return self._blocks.get((None, content))
        return self._blocks.get((self._nodes[parent], content)) if parent in self._nodes else None

    def cache_block(self, block: int, parent: int | None, content: Hashable) -> int:
        """Returns the duplicate that the index points to, which is `block` if it has none."""
        nodes = self._nodes
        if parent is not None and parent not in nodes:
            return block
        key = self.keys[block] = None if parent is None else nodes[parent], content
        if key in self._blocks:
            nodes[block] = nodes[first := self._blocks[key]]
            return first
        self._blocks[key] = block
        nodes[block] = self._nodes_made = self._nodes_made + 1
        return block

    def uncache_block(self, block: int) -> None:
        key = self.keys.pop(block)
        del self._nodes[block]
        if self._blocks.get(key) == block:
            del self._blocks[key]

    def elect(self, block: int) -> int:
        """The duplicate of `block` that the index points to: itself, if no other is left."""
        if (key := self.keys[block]) not in self._blocks:
            self._blocks[key] = block
        return self._blocks[key]

    def prefer(self, block: int) -> None:
        """Point to this duplicate."""
        self._blocks[self.keys[block]] = block

    def node(self, block: int) -> int | None:
        """What stands for all tokens up to the end of an indexed block."""
        return self._nodes.get(block)

    def check(self, held: set[int]) -> None:
        assert set(self.keys) == set(self._nodes) <= held, "a free block is indexed"
        assert all(self.keys[block] == key for key, block in self._blocks.items())
