"""A reply's calls, as a format finds them, to events."""

import re
from collections.abc import Callable

from kvfork.text.replies.cursor import Cursor, Wait
from kvfork.text.replies.events import Arguments, CallBegun, CallEnded, Event
from kvfork.text.replies.strings import dumped
from kvfork.text.replies.values import Notation, copy_value
from kvfork.text.tools import ToolUse, load_json

Identify = Callable[[int, str], str]  # A call's id, from its number in the reply and its name.

_AROUND_A_NAME = 32  # Characters of space.


class Calls:
    """A format calls `begin`, writes the arguments' JSON but for its last brace, and calls `end`.

    Arguments may also come before the name. Nothing is an event until `show` or `end`.
    """

    def __init__(self, text: Cursor, use: ToolUse, identify: Identify) -> None:
        self.text, self.tools, self.exact = text, use.tools, use.exact
        self.events: list[Event] = []
        self.count = 0  # Of those that were well formed.
        self.last_end = 0  # Where the last of those ends.
        self.name: str | None = None  # Of the one that has begun.
        self._parallel, self._identify = use.parallel, identify
        self._longest = max(map(len, use.tools), default=0)
        self._number = 0
        self._pieces: list[str] = []
        self._shown: int | None = None  # How many of those are events, once its name is one.
        self.write = self._pieces.append

    def begin(self, name: object) -> None:
        if not isinstance(name, str) or name not in self.tools or self.name:
            raise ValueError("not a call of one of the tools")
        self.name = name
        self._number += 1

    def read_name(self, letters: re.Pattern[str], *after: str) -> Wait[str]:
        """Begin with a bare name. Returns which of the markers is `after` it, and leaves that."""
        name = yield from self.text.run(letters, self._longest + _AROUND_A_NAME)
        if not (marker := (yield from self.text.peek(*after))) and (
            self.text.unread or self.text.cut_off
        ):
            raise ValueError("no name")
        self.begin(name if name in self.tools else name.strip())
        return marker

    def key(self, name: str) -> None:
        self.write(f"{', ' if self._pieces else '{'}{dumped(name)}: ")

    def read_arguments(self, notation: Notation) -> Wait[None]:
        """All of them, as one object."""
        yield from self.text.space()
        if self._pieces or not self.text.is_at("{"):
            raise ValueError("no arguments")
        yield from copy_value(self.text, notation, self.write, close=False)

    def end(self) -> None:
        if not self.name:
            raise ValueError("no name")
        self.write("}" if self._pieces else "{}")
        arguments = load_json("".join(self._pieces))
        self.show()
        self._finish(CallEnded(arguments))
        self.count, self.last_end = self.count + 1, self.text.position

    def abandon(self) -> None:
        self._finish(CallEnded(None))

    def show(self) -> None:
        if not self.name or (self.count and not self._parallel):
            return
        if self._shown is None:
            self.events.append(CallBegun(self._identify(self._number, self.name), self.name))
        if text := "".join(self._pieces[self._shown :]):
            self.events.append(Arguments(text))
        self._shown = len(self._pieces)

    def _finish(self, event: CallEnded) -> None:
        if self._shown is not None:
            self.events.append(event)
        self.name = self._shown = None
        self._pieces.clear()
