"""Look-arounds, negations and intersections of patterns, as plain ones that llguidance reads."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

from kvfork.structured.patterns import MAX_PATTERN_CHARACTERS, narrowed, outline
from kvfork.structured.rewriting.automaton import Automaton, Search
from kvfork.structured.rewriting.budget import Budget
from kvfork.structured.rewriting.characters import END, Ranges, spelt

MAX_STATES = 500
_FIRST, _LAST = -1, -2  # States before the start and after the end.


def one_of(texts: Iterable[str]) -> str:
    return f"^(?:{'|'.join(map(re.escape, texts))})$"


def apart(search: Search) -> list[Search]:
    """Look-arounds at a pattern's ends are searches of their own, which stay much smaller."""
    (pattern, found), parts = search, list[Search]()
    marks = outline(pattern)
    depths = list(accumulate((mark == "(") - (mark == ")") for mark in marks))
    outer = [at for at, depth in enumerate(depths) if not depth]
    if not found or any(marks[at] == "|" for at in outer):
        return [search]
    start, end = int(marks.startswith("^")), len(marks)
    for close in outer[start:]:
        if not marks.startswith(("(?=", "(?!"), start) or marks.startswith((*"?*+{",), close + 1):
            break
        parts.append((f"^(?:{pattern[start + 3 : close]})", marks[start + 2] == "="))
        start = close + 1
    head = "^" if start else ""
    if marks.endswith(")$") and len(outer) > 1:
        last = outer[-3] + 1 if len(outer) > 2 else 0
        if marks.startswith(("(?<=", "(?<!"), last):
            parts.append((f"(?:{pattern[last + 4 : -2]})$", marks[last + 3] == "="))
            end = last
    return [(head + pattern[start:end] + "$" * (end < len(marks)), True), *parts]


def plain(searches: Sequence[Search], budget: Budget) -> str | None:
    """One pattern, for texts in which all the searches come out as asked. None if none is such."""
    if len(searches) == 1 and searches[0][1] and not _looks_around(searches[0][0]):
        return narrowed(searches[0][0])
    automaton = Automaton(searches, budget)
    letters = _letters(automaton.classes, budget)
    moves, accepting = _table(automaton, letters)
    merged = _minimal(moves, accepting, budget)
    edges = {(_FIRST, merged[0]): ""} | {(merged[state], _LAST): "" for state in accepting}
    for state, row in dict(zip(merged, moves, strict=True)).items():
        ranges = defaultdict[int, list[tuple[int, int]]](list)
        for letter, target in zip(letters, row, strict=True):
            ranges[merged[target]] += letter
        edges |= {(state, to): text for to, some in ranges.items() if (text := spelt(some))}
    pattern = _eliminated(edges, budget)
    return None if pattern is None else f"^{pattern}$"


def _looks_around(pattern: str) -> bool:
    return bool(re.search(r"\(\?<?[=!]", outline(pattern))) or r"\b" in re.findall(r"\\.", pattern)


def _letters(classes: set[Ranges], budget: Budget) -> list[list[tuple[int, int]]]:
    """Sets of characters that no class tells apart."""
    edges = sorted({0, END, *(edge for ranges in classes for pair in ranges for edge in pair)})
    budget.spend(len(edges) * sum(map(len, classes)) // 16)
    letters = defaultdict[tuple[bool, ...], list[tuple[int, int]]](list)
    for start, end in pairwise(edges):
        letters[tuple(any(a <= start < b for a, b in one) for one in classes)].append((start, end))
    return list(letters.values())


def _table(
    automaton: Automaton, letters: list[list[tuple[int, int]]]
) -> tuple[list[list[int]], set[int]]:
    """Where each state goes with each letter, and the states that accept."""
    states, numbers, moves = [automaton.start], {automaton.start: 0}, []
    for state in states:
        row = [automaton.after(state, letter[0][0]) for letter in letters]
        for target in row:
            if numbers.setdefault(target, len(states)) == len(states):
                states.append(target)
        if len(states) > MAX_STATES:
            raise ValueError(f"it has more states than the limit of {MAX_STATES}")
        moves.append([numbers[target] for target in row])
    return moves, {numbers[state] for state in states if automaton.accepts(state)}


def _minimal(moves: list[list[int]], accepting: set[int], budget: Budget) -> list[int]:
    """A number for each state, which is the same for those that no text tells apart."""
    groups = [int(state in accepting) for state in range(len(moves))]
    while True:
        budget.spend(len(moves) * len(moves[0]) // 32)
        numbers: dict[tuple[int, ...], int] = {}
        rows = ((own, *(groups[to] for to in row)) for own, row in zip(groups, moves, strict=True))
        finer = [numbers.setdefault(row, len(numbers)) for row in rows]
        if len(numbers) == len(set(groups)):
            return finer
        groups = finer


def _eliminated(edges: dict[tuple[int, int], str], budget: Budget) -> str | None:
    """Take states out one by one, first those whose patterns would be copied least."""
    into, out = (defaultdict[int, dict[int, str]](dict) for _ in range(2))
    for (source, target), text in edges.items():
        out[source][target] = into[target][source] = text

    def cost(state: int) -> tuple[int, int]:
        before, after = (sum(map(len, side[state].values())) for side in (into, out))
        return before * (len(out[state]) - 1) + after * (len(into[state]) - 1), -state

    left = {state for pair in edges for state in pair} - {_FIRST, _LAST}
    while left:
        left.remove(state := min(left, key=cost))
        budget.spend(len(left) // 4 + len(into[state]) * len(out[state]))
        into[state].pop(state, None)
        loop = f"(?:{out[state].pop(state)})*" if state in out[state] else ""
        for target in out[state]:
            del into[target][state]
        for source, before in into[state].items():
            del out[source][state]
            for target, after in out[state].items():
                text, other = before + loop + after, out[source].get(target)
                text = text if other is None else f"(?:{other}|{text})"
                if len(text) > MAX_PATTERN_CHARACTERS:
                    raise ValueError(f"it grows past the limit of {MAX_PATTERN_CHARACTERS:,}")
                out[source][target] = into[target][source] = text
    return out[_FIRST].get(_LAST)
