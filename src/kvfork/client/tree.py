"""A picture of the live branches and their blocks."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape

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


def draw_tree(forest: Forest, engine: Engine) -> Tree:
    scheduler, codec = engine.scheduler, forest.limits.codec
    nodes = {node.place.numbers(): node for node in list(forest.nodes) if not node.freed}
    for node in nodes.values():
        if not node.sequence.request:
            scheduler.gather(node.sequence)
    holders = Counter(block for one in scheduler.tables() for block in scheduler.cache.blocks(one))
    lines = []
    for indent, name in _walk(sorted(nodes)):
        tokens = nodes[name].state.tokens
        text = codec.decode(tokens.ids(max(0, tokens.length - TAIL_TOKENS)))[-TAIL_CHARACTERS:]
        label = f"{indent}{'.'.join(map(str, name))} ({tokens.length} tokens)"
        runs: list[BlockRange] = []
        for block in scheduler.cache.blocks(nodes[name].sequence):
            if runs and runs[-1][1:] == (block - 1, holders[block]):
                runs[-1] = (runs[-1][0], block, holders[block])
            else:
                runs.append((block, block, holders[block]))
        lines.append(_Line(label, runs, repr(text) if text else ""))
    pool = scheduler.pool
    return Tree(lines, f"{pool.used} blocks used, {pool.cached} cached; [blocks]xholders")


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


def _spell(run: BlockRange) -> str:
    first, last, holders = run
    return f"[{first}]x{holders}" if first == last else f"[{first}-{last}]x{holders}"


def _paint(run: BlockRange) -> str:
    """A shared run has one colour wherever it shows."""
    colour = f"hsla({run[0] * 67 % 360},70%,55%,.35)" if run[2] > 1 else "hsla(0,0%,55%,.15)"
    return f'<span style="background:{colour};padding:2px;border-radius:3px">{_spell(run)}</span>'
