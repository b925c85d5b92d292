"""A sequence that users fork, grow and rewind."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

from kvfork.core.checks import integer
from kvfork.engine import seeds
from kvfork.engine.loop import Engine, TokenSequence
from kvfork.engine.rules import Limits
from kvfork.params import MAX_SAMPLES
from kvfork.text.chat import Chat
from kvfork.text.codec import Message, Prompt
from kvfork.text.incremental import continue_text


@dataclass(eq=False)
class Node:
    """A branch's state, apart from the handle whose last reference frees it."""

    sequence: TokenSequence
    name: tuple[int, ...]  # The root's number, then each child's.
    path: seeds.Path
    prompt_length: int
    chat: Chat
    drawn: Mapping[int, float] = field(
        default_factory=dict
    )  # Logprobs by position; forks share it.
    finished: bool = False
    children: int = 0


@dataclass(eq=False)
class Forest:
    """The live branches of one engine."""

    engine: Engine
    limits: Limits
    nodes: dict[Node, None] = field(default_factory=dict)
    roots: int = 0

    def plant(self, tokens: list[int], chat: Chat) -> "Branch":
        self.limits.check_length(len(tokens))
        with self.engine.turn():
            sequence, name = self.engine.create(tokens), (self.roots,)
            self.roots += 1
            return Branch(self, Node(sequence, name, seeds.root_path(tokens), len(tokens), chat))

    def node_of(self, branch: object) -> Node:
        if not isinstance(branch, Branch):
            raise TypeError(f"expected a Branch, not {type(branch).__name__}")
        if branch._forest is not self:
            raise ValueError("the branch belongs to another LLM")
        return branch._live()

    def remove(self, node: Node) -> None:
        self.engine.release(node.sequence)
        self.nodes.pop(node, None)


class Branch:
    """Made by `LLM.branch` and `Branch.fork`. One thread at a time may use a given branch."""

    def __init__(self, forest: Forest, node: Node) -> None:
        self._forest = forest
        self._node = node
        self._free = weakref.finalize(self, forest.engine.defer, partial(forest.remove, node))
        forest.nodes[node] = None

    @property
    def token_ids(self) -> list[int]:
        """Every token, the prompt's too."""
        return self._live().sequence.tokens.tolist()

    @property
    def token_logprobs(self) -> list[float | None]:
        """Aligned with `token_ids`; None where a token was supplied."""
        node = self._live()
        return [node.drawn.get(position) for position in range(node.sequence.length)]

    @property
    def text(self) -> str:
        codec, tokens = self._forest.limits.codec, self.token_ids
        text = codec.decode(tokens)
        # Decoded whole, a cut character may spoil its neighbours.
        return continue_text(codec, [], tokens) if "\ufffd" in text else text

    @property
    def completion_text(self) -> str:
        """The text after the root's prompt."""
        tokens, start = self.token_ids, self._node.prompt_length
        return continue_text(self._forest.limits.codec, tokens[:start], tokens[start:])

    @property
    def finished(self) -> bool:
        """It ended on EOS, and extends to nothing until an append or a rewind."""
        return self._live().finished

    def fork(self, n: int = 1) -> list["Branch"]:
        """n branches equal to this one. It copies no cache and runs no model."""
        n, node, engine = integer("n", n, 1, MAX_SAMPLES), self._live(), self._forest.engine
        with engine.turn():
            first, node.children = node.children, node.children + n
            return [
                Branch(
                    self._forest,
                    replace(
                        node,
                        sequence=sequence,
                        name=(*node.name, number),
                        path=seeds.follow(node.path, "child", number),
                        children=0,
                    ),
                )
                for number, sequence in enumerate(engine.fork(node.sequence, n), first)
            ]

    def append(self, tokens: Prompt) -> None:
        """Add text (with no BOS) or token ids."""
        node = self._live()
        self._splice(node.sequence.length, self._forest.limits.codec.encode(tokens, start=False))

    def append_messages(self, messages: Sequence[Message]) -> None:
        """Close the assistant's turn, add messages, and open its next turn."""
        node = self._live()
        keep, added, chat = node.chat.add(self._forest.limits.codec, node.sequence.tokens, messages)
        self._splice(keep, added)
        node.chat = chat

    def rewind(self, count: int) -> None:
        """Drop the last `count` tokens. What is drawn next is drawn afresh."""
        count, node = integer("count", count, 0), self._live()
        length = node.sequence.length
        if count >= length:
            raise ValueError(
                f"cannot rewind {count} tokens: the branch has {length}, and keeps one"
            )
        if count:
            self._splice(length - count, [])
            node.path = seeds.follow(node.path, "rewind", count)

    def free(self) -> None:
        """Give its blocks back. Its forks are not affected."""
        self._free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.free()

    def __repr__(self) -> str:
        state = f"{self._node.sequence.length} tokens" if self._free.alive else "freed"
        return f"<Branch {'.'.join(map(str, self._node.name))}: {state}>"

    def __reduce__(self) -> str:
        raise TypeError("a Branch cannot be copied or pickled: fork it, or keep its token_ids")

    def _live(self) -> Node:
        if not self._free.alive:
            raise ValueError("the branch has been freed")
        return self._node

    def _splice(self, keep: int, added: list[int]) -> None:
        """Keep some tokens, and add others after them."""
        node, engine = self._node, self._forest.engine
        self._forest.limits.check_length(keep + len(added))
        with engine.turn():
            if keep < node.sequence.length:
                engine.rewind(node.sequence, keep)
                node.drawn = {at: logprob for at, logprob in node.drawn.items() if at < keep}
                node.prompt_length = min(node.prompt_length, keep)
                node.chat, node.finished = node.chat.rewound(keep), False
            if added:
                node.sequence.extend(added)
                node.finished = False
