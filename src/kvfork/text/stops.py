"""Stop strings, found in text as it arrives."""

from bisect import bisect_left
from collections.abc import Iterable


class StopStrings:
    def __init__(self, strings: Iterable[str]) -> None:
        self._sorted = sorted(strings)
        self._longest = max(map(len, self._sorted), default=0)

    def find(self, text: str, known: int) -> tuple[int, str] | None:
        """The start of the first one to end after the `known` characters, and the string."""
        found = [
            (start + len(stop), start, stop)
            for stop in self._sorted
            if (start := text.find(stop, max(0, known - len(stop) + 1))) >= 0
        ]
        return min(found)[1:] if found else None

    def safe_length(self, text: str) -> int:
        """The characters that cannot turn out to be the start of one.

        They need never be looked at again, which keeps the work in proportion to the text.
        """
        for start in range(max(0, len(text) - self._longest + 1), len(text)):
            tail = text[start:]
            at = bisect_left(self._sorted, tail)
            if at < len(self._sorted) and self._sorted[at].startswith(tail):
                return start
        return len(text)


class StopFinder:
    """Follows one sample's text."""

    def __init__(self, strings: StopStrings, include: bool) -> None:
        self._strings = strings
        self._include = include  # The text ends with the string, and not before it.
        self.held = ""  # It may yet turn out to start one.

    def push(
        self, token: int, new: str, may_stop: bool, reason: str | None
    ) -> tuple[str, str | None]:
        """The text that is now certain, and the string that ends it, if one does.

        `reason` is why the sample ends here in any case.
        """
        text = self.held + new
        if may_stop and new and (found := self._strings.find(text, len(self.held))):
            start, stop = found
            self.held = ""
            return text[: start + len(stop) * self._include], stop
        end = len(text) if reason else self._strings.safe_length(text)
        self.held = text[end:]
        return text[:end], None
