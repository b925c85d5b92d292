"""A picture of the live branches and their blocks."""

from collections.abc import Iterator
from dataclasses import dataclass
from html import escape

from kvfork.branch import Forest, Node

TAIL_TOKENS = 6
TAIL_CHARACTERS = 32

Run = tuple[int, int, int]  # The first and the last block, and the holders of each.


@dataclass(frozen=True)
class _Line:
    label: str
    runs: list[Run]
    tail: str


@dataclass(frozen=True, repr=False)
class Tree:
    """Print it, or end a notebook's cell with it."""

    _lines: list[_Line]
    _summary: str

    def __repr__(self) -> str:
        return self._join([" ".join(map(_spell, line.runs)) for line in self._lines], html=False)

    def _repr_html_(self) -> str:
        blocks = [" ".join(map(_paint, line.runs)) for line in self._lines]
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


def draw_tree(forest: Forest) -> Tree:
    with forest.engine.turn():
        pool, codec = forest.engine.scheduler.pool, forest.limits.codec
        lines = []
        for node in forest.nodes:
            if node.sequence.job is None:
                forest.engine.scheduler.gather(node.sequence)
        for indent, node in _walk(sorted(forest.nodes, key=lambda node: node.name)):
            tokens = node.sequence.tokens
            text = codec.decode(tokens[-TAIL_TOKENS:])[-TAIL_CHARACTERS:]
            label = f"{indent}{'.'.join(map(str, node.name))} ({len(tokens)} tokens)"
            runs: list[Run] = []
            for block in node.sequence.blocks:
                if runs and runs[-1][1:] == (block - 1, pool.refs[block]):
                    runs[-1] = (runs[-1][0], block, pool.refs[block])
                else:
                    runs.append((block, block, pool.refs[block]))
            lines.append(_Line(label, runs, repr(text) if text else ""))
        return Tree(lines, f"{pool.used} blocks used, {pool.cached} cached; [blocks]xholders")


def _walk(nodes: list[Node]) -> Iterator[tuple[str, Node]]:
    """Each node under its nearest live ancestor, with the lines that lead to it."""
    parents: dict[Node, Node] = {}
    trail: list[Node] = []
    for node in nodes:
        while trail and node.name[: len(trail[-1].name)] != trail[-1].name:
            trail.pop()
        if trail:
            parents[node] = trail[-1]
        trail.append(node)
    last_child = {parent: node for node, parent in parents.items()}
    below: dict[Node, str] = {}
    for node in nodes:
        if parent := parents.get(node):
            last = last_child[parent] is node
            below[node] = below[parent] + ("   " if last else "│  ")
            yield below[parent] + ("└─ " if last else "├─ "), node
        else:
            below[node] = ""
            yield "", node


def _spell(run: Run) -> str:
    first, last, holders = run
    return f"[{first}]x{holders}" if first == last else f"[{first}-{last}]x{holders}"


def _paint(run: Run) -> str:
    """A shared run has one colour wherever it shows."""
    colour = f"hsla({run[0] * 67 % 360},70%,55%,.35)" if run[2] > 1 else "hsla(0,0%,55%,.15)"
    return f'<span style="background:{colour};padding:2px;border-radius:3px">{_spell(run)}</span>'
