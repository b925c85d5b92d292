"""A place in text that is still arriving.

Whatever reads it is a generator, which yields when it needs more text. Each step ends at the same
place however the text was cut, and waits with no more than a marker's length unread.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Wait = Generator[None, None, T]
Write = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Cursor:
    """Text that is not as expected is a `ValueError`."""

    def __init__(self) -> None:
        self.ended = self.cut_off = False
        self._before: list[str] = []  # Apart, so that adding text does not copy it.
        self._text = ""
        self._start = self._at = 0  # Of `_text` in the whole, and of the cursor in `_text`.

    @property
    def position(self) -> int:
        return self._start + self._at

    @property
    def unread(self) -> int:
        return len(self._text) - self._at

    def add(self, text: str, *, ended: bool = False, cut_off: bool = False) -> None:
        if self._at:
            self._before.append(self._text[: self._at])
        self._text, self._start, self._at = self._text[self._at :] + text, self.position, 0
        self.ended, self.cut_off = ended, ended and cut_off

    def back_to(self, position: int) -> None:
        pieces = [self._text]
        while self._start > position:
            piece = self._before.pop()
            if (extra := len(piece) - (self._start - position)) > 0:
                self._before.append(piece[:extra])
                piece = piece[extra:]
            pieces.append(piece)
            self._start -= len(piece)
        self._text, self._at = "".join(reversed(pieces)), position - self._start

    def take(self, count: int) -> str:
        taken = self._text[self._at : self._at + count]
        self._at += len(taken)
        return taken

    def match(self, pattern: re.Pattern[str], most: int | None = None) -> str:
        """Take what matches, of the text that has come."""
        found = pattern.match(self._text, self._at, self._at + (most or self.unread))
        return self.take(found.end() - self._at) if found else ""

    def is_at(self, text: str) -> bool:
        return self._text.startswith(text, self._at)

    def is_within(self, marker: str) -> bool:
        """All that is unread is the marker's beginning, or nothing is."""
        return self.unread < len(marker) and marker.startswith(self._text[self._at :])

    def run(self, letters: re.Pattern[str], most: int | None = None) -> Wait[str]:
        """Take all of a class of characters that come next."""
        pieces = [self.match(letters, most)]
        while not (self.unread or self.ended):
            if most is not None and not (most := most - len(pieces[-1])):
                break
            yield
            pieces.append(self.match(letters, most))
        return "".join(pieces)

    def space(self) -> Wait[str]:
        return self.run(_SPACE)

    def peek(self, *markers: str) -> Wait[str]:
        """The first of them that comes next, or else nothing."""
        for marker in markers:
            while not self.ended and self.is_within(marker):
                yield
            if self._text.startswith(marker, self._at):
                return marker
        return ""

    def skip(self, *markers: str) -> Wait[str]:
        return self.take(len((yield from self.peek(*markers))))

    def skip_spaced(self, *markers: str) -> Wait[str]:
        """Also the space before it, which is left if none of them follows."""
        start = self.position
        yield from self.space()
        if not (marker := (yield from self.skip(*markers))):
            self.back_to(start)
        return marker

    def expect(self, *markers: str) -> Wait[str]:
        """After any space."""
        yield from self.space()
        if not (marker := (yield from self.skip(*markers))):
            raise ValueError(f"none of {markers}")
        return marker

    def at_end(self) -> Wait[bool]:
        while not (self.unread or self.ended):
            yield
        return not self.unread

    def close(self, *markers: str) -> Wait[None]:
        """As `expect`, but the reply may stop there: the marker may have been what stopped it."""
        yield from self.space()
        if self.unread or self.cut_off:
            yield from self.expect(*markers)

    def until(self, markers: tuple[str, ...], write: Write) -> Wait[str]:
        """Pass on the text before the first of them, and take that. Nothing if none comes."""
        pattern, beginnings = _patterns(markers)
        while not (found := pattern.search(self._text, self._at)):
            tail = max(self._at, len(self._text) - max(map(len, markers), default=0))
            held = None if self.ended else beginnings.search(self._text, tail)
            write(self.take(held.start() - self._at if held else self.unread))
            if self.ended:
                return ""
            yield
        write(self.take(found.start() - self._at))
        return self.take(len(found[0]))


@lru_cache(256)
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """For any of them, and for the beginning of one at the text's end."""
    parts = [marker[:count] for marker in markers for count in range(1, len(marker))]
    whole, begun = ("|".join(map(re.escape, some)) or "(?!)" for some in (markers, parts))
    return re.compile(whole), re.compile(rf"(?:{begun})\Z")
