"""A picture of the live branches, with their blocks and their states."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from itertools import starmap

from kvfork.client.forest import Forest
from kvfork.engine.engine import Engine

TAIL_TOKENS = 6
TAIL_CHARACTERS = 32

Name = tuple[int, ...]  # The root's number, then each child's.
BlockRange = tuple[int, int, int]  # The first and the last block, and the holders of each.


@dataclass(frozen=True)
class _Line:
    label: str
    runs: list[BlockRange]
    state: tuple[int, int] | None  # Its id and its holders.
    tail: str

    def marks(self) -> Iterator[tuple[str, int, int]]:
        """The text, the first id and the holders of each run of blocks, and of the state."""
        for first, last, holders in self.runs:
            ids = first if first == last else f"{first}-{last}"
            yield f"[{ids}]x{holders}", first, holders
        if self.state:
            yield "(state {})x{}".format(*self.state), *self.state


@dataclass(frozen=True, repr=False)
class Tree:
    """Print it, or end a notebook's cell with it."""

    _lines: list[_Line]
    _summary: str

    def __repr__(self) -> str:
        blocks = [" ".join(text for text, _, _ in line.marks()) for line in self._lines]
        return self._join(blocks, html=False)

    def _repr_html_(self) -> str:
        blocks = [" ".join(starmap(_paint, line.marks())) for line in self._lines]
        return f'<pre style="line-height:1.7">{self._join(blocks, html=True)}</pre>'

    def _join(self, blocks: list[str], *, html: bool) -> str:
        quote = escape if html else str
        labels = max((len(line.label) for line in self._lines), default=0)
        tails = max((len(line.tail) for line in self._lines), default=0)
        rows = [
            f"{quote(line.label.ljust(labels))}  {quote(line.tail.ljust(tails))}  {runs or '-'}"
            for line, runs in zip(self._lines, blocks, strict=True)
        ]
        return "\n".join([*rows, self._summary])


def draw_tree(forest: Forest, engine: Engine) -> Tree:
    scheduler, tokenizer = engine.scheduler, forest.limits.tokenizer
    nodes = {node.place.numbers(): node for node in list(forest.nodes) if not node.freed}
    for node in nodes.values():
        if not node.sequence.request:
            scheduler.gather(node.sequence)
    pool, tables, recurrent = scheduler.pool, scheduler.tables(), scheduler.cache.sizes.state
    holders = Counter(block for one in tables for block in pool.blocks(one.last_block))
    state_holders = Counter(one.checkpoint.hold for one in tables if recurrent and one.checkpoint)
    lines = []
    for indent, name in _walk(sorted(nodes)):
        tokens = nodes[name].state.tokens
        text = tokenizer.decode(tokens.ids(max(0, tokens.length - TAIL_TOKENS)))[-TAIL_CHARACTERS:]
        label = f"{indent}{'.'.join(map(str, name))} ({tokens.length} tokens)"
        runs: list[BlockRange] = []
        sequence = nodes[name].sequence
        for block in pool.blocks(sequence.last_block):
            if runs and runs[-1][1:] == (block - 1, holders[block]):
                runs[-1] = (runs[-1][0], block, holders[block])
            else:
                runs.append((block, block, holders[block]))
        state = sequence.checkpoint.hold if recurrent and sequence.checkpoint else None
        held = (state.id, state_holders[state]) if state else None
        lines.append(_Line(label, runs, held, repr(text) if text else ""))
    summary = f"{pool.used} blocks used, {pool.cached} cached; [blocks]xholders"
    if recurrent:
        summary += f"; {scheduler.cache.states_used} states used; (state)xholders"
    return Tree(lines, summary)


def _walk(names: list[Name]) -> Iterator[tuple[str, Name]]:
    """Each branch under its nearest live ancestor, with the lines that lead to it."""
    parents: dict[Name, Name] = {}
    trail: list[Name] = []
    for name in names:
        while trail and name[: len(trail[-1])] != trail[-1]:
            trail.pop()
        if trail:
            parents[name] = trail[-1]
        trail.append(name)
    last_child = {parent: name for name, parent in parents.items()}
    below: dict[Name, str] = {}
    for name in names:
        if parent := parents.get(name):
            last = last_child[parent] == name
            below[name] = below[parent] + ("   " if last else "│  ")
            yield below[parent] + ("└─ " if last else "├─ "), name
        else:
            below[name] = ""
            yield "", name


def _paint(text: str, first: int, holders: int) -> str:
    """A shared run has one colour wherever it shows."""
    colour = f"hsla({first * 67 % 360},70%,55%,.35)" if holders > 1 else "hsla(0,0%,55%,.15)"
    return f'<span style="background:{colour};padding:2px;border-radius:3px">{text}</span>'
