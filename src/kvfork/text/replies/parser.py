"""A reply's text, as it arrives, to events.

Reasoning and content wait until no later text could change them, so the message does not depend on
how the text was cut. A call does not wait: if it breaks, its text is read again as content.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import groupby
from typing import Any

from kvfork.text.replies.calls import Calls, Identify
from kvfork.text.replies.cursor import Cursor, Wait
from kvfork.text.replies.events import Content, Event, Reasoning
from kvfork.text.replies.format import ReplyFormat, Stage
from kvfork.text.tools import ToolUse

# A broken call may hold the opening of another, and so on. Trying all would take quadratic time.
_MAX_READINGS = 8


class Parser(ABC):
    def __init__(self, form: ReplyFormat, use: ToolUse, stage: Stage, identify: Identify) -> None:
        # Is told each stretch of content and where it starts, but none of a call that had begun.
        self.watch: Callable[[int, str], None] | None = None
        self.settled = 0  # It will be told of no more text before here.
        self._form, self._use, self._identify = form, use, identify
        self._text = Cursor()
        self._calls = Calls(self._text, use, identify)
        self._undecided: int | None = None  # The start of what has been read and may be content.
        self._wasted = self._furthest = 0  # Characters read as calls that broke, and the last one.
        self._steps = self._read(stage)

    def push(self, text: str, *, ended: bool = False, cut_off: bool = False) -> list[Event]:
        self._text.add(text, ended=ended, cut_off=cut_off)
        next(self._steps, None)
        self._calls.show()
        decided = self._undecided is None or self._calls.name or ended
        self.settled = max(self.settled, self._text.position if decided else self._undecided or 0)
        events, self._calls.events = self._calls.events, []
        return _joined(events) if len(events) > 1 else events

    @abstractmethod
    def _read(self, stage: Stage) -> Wait[None]:
        """The whole reply."""

    def _emit(self, kind: type[Reasoning | Content], text: str) -> None:
        if text:
            self._calls.events.append(kind(text))

    def _content(self, text: str, behind: int = 0) -> None:
        """It ends so many characters `behind` the cursor."""
        self._emit(Content, text)
        if self.watch:
            end = self._text.position - behind
            if (start := max(end - len(text), self.settled)) < end:
                self.watch(start, text[start - end :])

    def _rest(self) -> Wait[str]:
        self._undecided = None
        return self._text.until((), self._content)

    def _attempt(self, reading: Wait[None], calls: Calls) -> Wait[bool]:
        """If it fails, the cursor is back where it was, or else after the last call that it got."""
        text, start = self._text, self._text.position
        if self._wasted > _MAX_READINGS * max(self._furthest, start):
            return False
        try:
            yield from reading
        except ValueError:
            calls.abandon()
            self._wasted += text.position - start
            self._furthest = max(self._furthest, text.position)
            text.back_to(max(start, calls.last_end))
            return False
        self.settled, self._undecided = text.position, None
        return True


def _joined(events: list[Any]) -> list[Event]:
    joined: list[Event] = []
    for kind, group in groupby(events, type):
        some = list(group)
        joined += [kind("".join(e.text for e in some))] if kind in (Reasoning, Content) else some
    return joined
