"""The live branches of one engine, as their users see them.

A branch's truth is its `BranchState`, which is replaced whole and never waits for the engine. The
engine is told the tokens with each command, so a command that is lost or late costs only cache.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from operator import length_hint
from typing import Any, TypeVar

from kvfork.client.open_reply import OpenReply
from kvfork.engine.limits import Limits
from kvfork.engine.prompt import TokenPrompt
from kvfork.engine.sequence import TokenSequence
from kvfork.engine.thread import Core, EngineThread
from kvfork.params import StructuredOutputsParams
from kvfork.sampling import seeds
from kvfork.structured.constraint import Constraint
from kvfork.structured.matcher import Matcher
from kvfork.text.chat import Chat
from kvfork.text.tokens import Tokens

T = TypeVar("T")
_MOST_FORKS = 2**62


@dataclass(frozen=True, slots=True)
class BranchState:
    tokens: Tokens
    path: seeds.Path
    prompt_length: int
    chat: Chat
    finished: bool = False
    constraint: Constraint | None = None
    reply: OpenReply | None = None  # It only spares work, and may be of other tokens by now.

    @property
    def matcher(self) -> Matcher | None:
        """Where it is in its grammar, if one holds."""
        return self.constraint.matcher if self.constraint else None

    def spliced(
        self, keep: int, added: Sequence[int], eos: frozenset[int] = frozenset()
    ) -> "BranchState":
        """With some of its tokens, and others after them. One of `eos` may end its grammar."""
        if keep == self.tokens.length and not added:
            return self
        chat = self.chat.rewound(keep) if keep < self.tokens.length else self.chat
        kept, constraint = self.tokens.cut(keep), self.constraint
        if constraint and keep < self.tokens.length:
            constraint = constraint.at(kept)
        constraint = constraint and constraint.plus(keep, added, eos)
        prompt_length = min(self.prompt_length, keep)
        tokens = kept.plus(added)
        return BranchState(tokens, self.path, prompt_length, chat, False, constraint, self.reply)

    def constrained(
        self, grammar: StructuredOutputsParams | None, first: Matcher | None
    ) -> "BranchState":
        """With a grammar, compiled as `first`, from its end on."""
        start, earlier = self.tokens.length, self.constraint
        if earlier and earlier.start == start:
            earlier = earlier.earlier
        return replace(self, constraint=Constraint(grammar, start, first, earlier, first))


@dataclass(slots=True, eq=False, weakref_slot=True)
class Place:
    """Where a branch is in its tree. It outlives the branch, for the sake of its forks."""

    parent: "Place | None"
    number: int  # Among the parent's children, or among the roots.
    depth: int = 0
    node: "weakref.ref[Node] | None" = None
    forks: "dict[int, weakref.ref[Place]] | None" = None  # By number, while they last.

    def child(self, number: int) -> "Place":
        place = Place(self, number, self.depth + 1)
        forks = self.forks = {} if self.forks is None else self.forks
        forks[number] = weakref.ref(place, partial(forks.pop, number))
        return place

    def children(self) -> list["Place"]:
        found = (fork() for _, fork in sorted(dict(self.forks or {}).items()))
        return [place for place in found if place]

    def numbers(self) -> tuple[int, ...]:
        place, numbers = self, [self.number]
        while place.parent:
            place = place.parent
            numbers.append(place.number)
        return tuple(reversed(numbers))


@dataclass(slots=True, eq=False, weakref_slot=True)
class Node:
    """A branch, apart from the handle whose last reference frees it."""

    state: BranchState
    place: Place
    sequence: TokenSequence  # Only the engine's thread looks into it.
    child_numbers: Iterator[int]  # Threads take them with no lock, which Ctrl-C could leave held.
    freed: bool = False

    @property
    def forks(self) -> int:
        return _MOST_FORKS - length_hint(self.child_numbers)

    def as_prompt(self, state: BranchState | None = None) -> TokenPrompt:
        state = state or self.state
        return TokenPrompt(state.tokens, self.sequence, state.matcher)


def descendants_first(nodes: list[Node]) -> list[int]:
    """Their indices, with relatives together and each before its ancestors; otherwise in order.

    A descendant computes in one go what its ancestors would compute one after another.
    """
    top = min((node.place.depth for node in nodes), default=0)
    indices = {node.place: index for index, node in enumerate(nodes)}
    children: dict[Place | None, list[Place]] = {None: []}
    for node in nodes:
        place: Place | None = node.place
        below: list[Place] = []
        while place and place not in children:
            children[place], below = below, [place]
            place = place.parent if place.depth > top else None
        children[place] += below
    order, todo = [], list(children[None])
    while todo:  # Ancestors first and siblings last to first, which is then turned round.
        one = todo.pop()
        order += [indices[one]] if one in indices else []
        todo += children[one]
    return order[::-1]


class _Freeing(weakref.ref[object]):
    """A handle's death puts this in the engine's inbox with no Python code run, and so it can be
    neither interrupted nor deadlocked. There it is the command that frees the branch."""

    __slots__ = ("node", "nodes")
    node: Node
    nodes: dict[Node, "_Freeing"]

    def __call__(self, engine: Core) -> None:  # type: ignore[override]
        engine.free(self.node.sequence)
        self.nodes.pop(self.node, None)


class Forest:
    def __init__(self, thread: EngineThread[Any], limits: Limits) -> None:
        self.limits = limits
        self.nodes: dict[Node, _Freeing] = {}
        self._thread = thread
        self._root_numbers = count()
        self._writers: dict[Node, object] = {}  # Who may replace a node's state.

    def plant(
        self,
        tokens: list[int],
        chat: Chat,
        handle: Callable[[Node], T],
        salt: str | None = None,
        lora: str | None = None,
    ) -> T:
        self.limits.check_length(len(tokens))
        self._thread.tidy()
        root = Tokens(tokens, salt=salt, lora=lora)
        state = BranchState(root, seeds.root_path(tokens), len(tokens), chat)
        return self.adopt(state, self.new_root(), handle)[1]

    def new_root(self) -> Place:
        return Place(None, next(self._root_numbers))

    def fork(self, node: Node, n: int, handle: Callable[[Node], T]) -> list[T]:
        self._thread.tidy()
        state, place, numbers = node.state, node.place, list[int]()
        try:
            numbers.extend(islice(node.child_numbers, n))
            born = [
                self.adopt(
                    replace(state, path=seeds.follow(state.path, "child", number)),
                    place.child(number),
                    handle,
                )
                for number in numbers
            ]
            children = [child.sequence for child, _ in born]
            self._thread.post(lambda engine: engine.fork(node.sequence, children))
            return [one for _, one in born]
        except BaseException:  # The handles are dropped, which frees the children.
            if numbers and next(node.child_numbers) == numbers[-1] + 1:
                node.child_numbers = iter(range(numbers[0], _MOST_FORKS))
            raise

    def change(self, node: Node, make: Callable[[BranchState], BranchState]) -> None:
        """Replace a branch's state with what `make` makes of it."""
        self._thread.tidy()
        writer, before = object(), None
        try:
            self.lock(node, writer)
            before = node.state
            after = make(before)
            self.limits.check_length(after.tokens.length)
            if before.tokens.common(after.tokens) < before.tokens.length:
                self._thread.post(lambda engine: engine.rebase(node.sequence, after.tokens))
            node.state = after
            return self.unlock(node, writer)
        except BaseException:
            if before:
                node.state = before
            self.unlock(node, writer)
            raise

    def restore(self, node: Node, state: BranchState) -> None:
        """Give a branch, and its sequence, an earlier state back."""
        node.state = state
        self._thread.post(lambda engine: engine.rebase(node.sequence, state.tokens))

    def free(self, node: Node) -> None:
        if not node.freed and (command := self.nodes.get(node)):
            node.freed = True
            self._thread.post(command)
            if node in self._writers:  # A worker may be drawing for it, while the thread sleeps.
                self._thread.wake()

    def parent(self, node: Node) -> Any:
        """The handle of its nearest live ancestor, or None."""
        place = node.place.parent
        while place and self._handle(place) is None:
            place = place.parent
        return place and self._handle(place)

    def children(self, node: Node) -> list[Any]:
        """The handles of those whose `parent` it is."""
        handles, todo = [], node.place.children()[::-1]
        while todo:
            if (handle := self._handle(place := todo.pop())) is None:
                todo += place.children()[::-1]
            else:
                handles.append(handle)
        return handles

    def lock(self, node: Node, writer: object) -> None:
        if self._writers.setdefault(node, writer) is not writer:
            raise ValueError("the branch is being extended: wait for that call, or fork the branch")

    def unlock(self, node: Node, writer: object) -> None:
        if self._writers.get(node) is writer:
            del self._writers[node]

    def adopt(
        self, state: BranchState, place: Place, handle: Callable[[Node], T], forks: int = 0
    ) -> tuple[Node, T]:
        node = Node(state, place, TokenSequence(state.tokens), iter(range(forks, _MOST_FORKS)))
        made, place.node = handle(node), weakref.ref(node)
        command = _Freeing(made, self._thread.inbox.append)
        command.node, command.nodes = node, self.nodes
        self.nodes[node] = command
        return node, made

    def _handle(self, place: Place) -> object:
        node = place.node and place.node()
        command = self.nodes.get(node) if node and not node.freed else None
        return command and weakref.ref.__call__(command)
