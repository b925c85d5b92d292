"""Which workers were sent which prefixes: a radix tree over the keys of prompts' pieces."""

from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator, Sequence


class Node:
    """A run of pieces within which no prompt ends or branches off."""

    __slots__ = ("answered", "branches", "children", "holders", "keys", "parent")

    def __init__(self, parent: "Node | None", keys: tuple[Hashable, ...]) -> None:
        self.parent, self.keys = parent, keys
        self.children: dict[Hashable, Node] = {}  # By their first keys.
        self.holders: dict[int, int] = {}  # For each worker, its prompts that end here or below.
        self.branches = 0  # Children that it has ever had.
        self.answered = False  # A request whose prompt ends here has finished.

    def lineage(self) -> Iterator["Node"]:
        """Itself and those above it, without the root."""
        node = self
        while node.parent:
            yield node
            node = node.parent


class PromptTree:
    """A worker keeps `limit` distinct pieces. Its least recently used prompts give way."""

    def __init__(self, workers: int, limit: int) -> None:
        self._limit = limit
        self._root = Node(None, ())
        self._prompts = [OrderedDict[Node, None]() for _ in range(workers)]  # Their last nodes.
        self._pieces = [0] * workers

    def find(self, keys: Sequence[Hashable]) -> list[tuple[Node, int]]:
        """The nodes that a prompt runs through, each with the pieces matched up to its end.

        It may leave the last of them halfway.
        """
        path, node, at = [], self._root, 0
        while at < len(keys) and (child := node.children.get(keys[at])):
            node, same = child, _shared(child.keys, keys, at)
            at += same
            path.append((node, at))
            if same < len(node.keys):
                break
        return path

    def add(self, keys: Sequence[Hashable], worker: int) -> Node | None:
        """Returns the node at which the prompt ends, if any of it is kept."""
        keys = keys[: self._limit]
        if not keys:
            return None
        path = [(self._root, 0), *self.find(keys)]
        node, at = path[-1]
        if at and (same := at - path[-2][1]) < len(node.keys):
            node = _split(node, same)
        if at < len(keys):
            node.branches += 1
            node.children[keys[at]] = child = Node(node, tuple(keys[at:]))
            node = child
        prompts = self._prompts[worker]
        if node in prompts:
            prompts.move_to_end(node)
            return node
        prompts[node] = None
        for above in node.lineage():
            held = above.holders.get(worker, 0)
            above.holders[worker] = held + 1
            if not held:
                self._pieces[worker] += len(above.keys)
        while self._pieces[worker] > self._limit:
            self._drop_oldest(worker)
        return node

    def clear(self, worker: int) -> None:
        while self._prompts[worker]:
            self._drop_oldest(worker)

    def check(self) -> None:
        """Assert that the tree is just what the workers' prompts make, and within the limit."""
        holders: dict[Node, Counter[int]] = {}
        for worker, prompts in enumerate(self._prompts):
            for node in (above for end in prompts for above in end.lineage()):
                holders.setdefault(node, Counter())[worker] += 1
            pieces = sum(len(node.keys) for node, counts in holders.items() if worker in counts)
            assert pieces == self._pieces[worker] <= self._limit
        nodes = list(self._root.children.values())
        for node in nodes:
            assert node.parent
            assert node.parent.children[node.keys[0]] is node
            assert node.holders == holders.pop(node)
            nodes += node.children.values()
        assert not holders

    def _drop_oldest(self, worker: int) -> None:
        for node in list(self._prompts[worker].popitem(last=False)[0].lineage()):
            node.holders[worker] -= 1
            if not node.holders[worker]:
                del node.holders[worker]
                self._pieces[worker] -= len(node.keys)
            if not node.holders and node.parent:
                del node.parent.children[node.keys[0]]


def _shared(run: tuple[Hashable, ...], keys: Sequence[Hashable], at: int) -> int:
    """How much of `run` the keys repeat from `at` on. A key stands for all before it: bisect."""
    most = min(len(run), len(keys) - at)
    if run[most - 1] == keys[at + most - 1]:
        return most
    return bisect_left(range(most), True, key=lambda index: run[index] != keys[at + index])


def _split(node: Node, pieces: int) -> Node:
    """Make a new node of the first `pieces`. Prompts that ended at `node` still do."""
    assert node.parent
    head = Node(node.parent, node.keys[:pieces])
    node.parent.children[head.keys[0]] = head
    node.parent, node.keys = head, node.keys[pieces:]
    head.children[node.keys[0]] = node
    head.holders, head.branches = dict(node.holders), 1
    return head
