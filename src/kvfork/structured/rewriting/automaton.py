"""Runs regular expressions with look-arounds a character at a time, and never backtracks."""

import re
from collections.abc import Iterable, Sequence
from re import _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple

from kvfork.structured.patterns import check_length, outline
from kvfork.structured.rewriting.budget import Budget
from kvfork.structured.rewriting.characters import ALL, Ranges, complement, ranges_of

MAX_NODES = 5000
Search = tuple[str, bool]  # A pattern, and whether a text must have a match of it, or have none.
# Python would read these otherwise than JavaScript or Rust.
_AMBIGUOUS = re.compile(r"\[\^?\]|\[[^\]]*(\[|&&|--|~~|\|\|)|\{,")


class _Node(NamedTuple):
    then: list[int]
    takes: Ranges | None = None  # One of these characters.
    ahead: tuple[bool, int] | None = None  # Whether the text ahead must match from that node.
    behind: tuple[bool, Ranges] | None = None  # Whether the last character must be one of these.


class Thread(NamedTuple):
    node: int
    awaits: frozenset[tuple[bool, "State"]] = frozenset()  # Look-aheads that are still open.


State = frozenset[Thread]
_FOUND = 0  # The node that a match ends in. It takes the rest of the text.
_MATCHED: State = frozenset([Thread(_FOUND)])


class Automaton:
    """It accepts only texts for which all the searches come out as asked, on any engine."""

    def __init__(self, searches: Sequence[Search], budget: Budget) -> None:
        self._budget, self._nodes = budget, [_Node([_FOUND], ALL)]
        start = _FOUND
        for pattern, found in searches:
            skip = self._add(_Node([self._sequence(_parsed(pattern), _FOUND, wide=not found)]))
            self._nodes[skip].then.append(self._add(_Node([skip], ALL)))
            start = self._add(_Node([start], ahead=(found, skip)))
        self.start = self._closure([Thread(start)], last=-1)
        self.classes = {node.takes for node in self._nodes if node.takes}
        self.classes |= {node.behind[1] for node in self._nodes if node.behind}

    def matches(self, text: str) -> bool:
        state = self.start
        for character in text:
            state = self.after(state, ord(character))
        return self.accepts(state)

    def accepts(self, state: State) -> bool:
        ended = (thread.awaits for thread in state if thread.node == _FOUND)
        return any(all(self.accepts(one) == found for found, one in awaits) for awaits in ended)

    def after(self, state: State, point: int) -> State:
        moved = []
        for index, awaits in state:
            node = self._nodes[index]
            self._budget.spend(1 + len(node.takes or ()) // 16)
            if _has(node.takes or (), point):
                left = _open((found, self.after(one, point)) for found, one in awaits)
                moved += [] if left is None else [Thread(node.then[0], left)]
        return self._closure(moved, point)

    def _closure(self, todo: list[Thread], last: int) -> State:
        """Go on until each thread needs a character. `last` is the one before, or -1."""
        seen = set[Thread]()
        while todo:
            if (thread := todo.pop()) in seen:
                continue
            seen.add(thread)
            node = self._nodes[thread.node]
            if node.takes is not None:
                continue
            self._budget.spend()
            if node.behind and _has(node.behind[1], last) != node.behind[0]:
                continue
            awaits: frozenset[tuple[bool, State]] | None = thread.awaits
            if node.ahead:
                found, start = node.ahead
                awaits = _open([*thread.awaits, (found, self._closure([Thread(start)], last))])
            todo += [] if awaits is None else [Thread(then, awaits) for then in node.then]
        if seen >= _MATCHED:
            return _MATCHED
        return frozenset(thread for thread in seen if self._nodes[thread.node].takes)

    def _add(self, node: _Node) -> int:
        self._budget.spend()
        if len(self._nodes) == MAX_NODES:
            raise ValueError(f"written out, it is longer than the limit of {MAX_NODES:,}")
        self._nodes.append(node)
        return len(self._nodes) - 1

    def _sequence(self, items: Any, then: int, wide: bool) -> int:
        for code, value in reversed(items):
            then = self._item(str(code), value, then, wide)
        return then

    def _item(self, code: str, value: Any, then: int, wide: bool) -> int:
        match code:
            case "SUBPATTERN":
                return self._sequence(value[-1], then, wide)
            case "BRANCH":
                return self._add(_Node([self._sequence(one, then, wide) for one in value[1]]))
            case "MAX_REPEAT" | "MIN_REPEAT":
                return self._repeat(value, then, wide)
            case "ASSERT" | "ASSERT_NOT":
                found = code == "ASSERT"
                if value[0] < 0:
                    return self._add(
                        _Node([then], behind=(found, _single(value[1], wide == found)))
                    )
                start = self._sequence(value[1], _FOUND, wide == found)
                return self._add(_Node([then], ahead=(found, start)))
            case "AT":
                return self._anchor(str(value), then, wide)
        return self._add(_Node([then], ranges_of(code, value, wide)))

    def _repeat(self, value: Any, then: int, wide: bool) -> int:
        (least, most, items), start = value, then
        if most == _parser.MAXREPEAT:
            start = self._add(_Node([then]))
            self._nodes[start].then.append(self._sequence(items, start, wide))
        else:
            for _ in range(most - least):
                start = self._add(_Node([then, self._sequence(items, start, wide)]))
        for _ in range(least):
            self._budget.spend()  # An empty group adds no node.
            start = self._sequence(items, start, wide)
        return start

    def _anchor(self, name: str, then: int, wide: bool) -> int:
        if name.startswith("AT_BEGINNING"):
            return self._add(_Node([then], behind=(False, ALL)))
        if name == "AT_BOUNDARY":
            return self._sequence(_parser.parse(r"(?<=\w)(?!\w)|(?<!\w)(?=\w)"), then, wide)
        if not name.startswith("AT_END"):
            raise ValueError(r"it has \B")
        more = self._add(_Node([_FOUND], ALL))
        if wide and name == "AT_END":  # Python's `$` also matches before a last line break.
            ways = _Node([more], ALL), _Node([_FOUND], complement([(10, 11)]))
            more = self._add(_Node([self._add(way) for way in ways]))
        return self._add(_Node([then], ahead=(False, more)))


def _has(ranges: Ranges, point: int) -> bool:
    return any(start <= point < end for start, end in ranges)


def _single(items: Any, wide: bool) -> Ranges:
    if len(items) != 1 or str(items[0][0]) not in ("ANY", "IN", "LITERAL", "NOT_LITERAL"):
        raise ValueError("it looks behind at more than one character")
    return ranges_of(str(items[0][0]), items[0][1], wide)


def _open(awaits: Iterable[tuple[bool, State]]) -> frozenset[tuple[bool, State]] | None:
    """Without those that have come out as asked. None if one has come out otherwise."""
    left = []
    for found, state in awaits:
        if state and state != _MATCHED:
            left.append((found, state))
        elif bool(state) != found:
            return None
    return frozenset(left)


def _parsed(pattern: str) -> Any:
    check_length(pattern)
    if re.search(r"\(\?[a-zA-OQ-Z-]", outline(pattern)):
        raise ValueError("it sets a flag")
    if _AMBIGUOUS.search(re.sub(r"(?s)\\.", "_", pattern)):
        raise ValueError("engines differ over one of its classes or counts")
    try:
        return _parser.parse(pattern)
    except (re.error, OverflowError) as error:
        raise ValueError(str(error)) from None
