"""The text of a continuation, a token at a time, and the strings that stop it."""

from collections.abc import Sequence
from itertools import islice
from os.path import commonprefix

from kvfork.text.codec import Codec

_UNFINISHED = "\ufffd"
# Tokens decoded before the new ones: enough for a leading space, or for a split character.
_CONTEXT = 4


class Continuation:
    """Text only ever grows here, so what was streamed joins to what is returned."""

    def __init__(self, codec: Codec, before: Sequence[int]) -> None:
        self.text = ""
        self._codec = codec
        plain = (token for token in reversed(before) if token not in codec.special_ids)
        context = list(islice(plain, 2 * _CONTEXT))[::-1]
        for count in range(_CONTEXT, 2 * _CONTEXT):  # Start where a character does.
            self._window = context[-count:]
            self._seen = codec.decode(self._window)
            if not self._seen.startswith(_UNFINISHED):
                break
        self._fresh = 0  # Tokens in the window that are not context.

    def push(self, token: int) -> None:
        if token in self._codec.special_ids:
            return
        self._window.append(token)
        self._fresh += 1
        decoded = self._codec.decode(self._window)
        whole = decoded.rstrip(_UNFINISHED)
        self._take(whole)
        if whole == decoded and self._fresh >= _CONTEXT:
            self._window = self._window[-self._fresh :]
            self._seen, self._fresh = self._codec.decode(self._window), 0

    def flush(self) -> None:
        """No more tokens will finish the last character."""
        if self._fresh:
            self._take(self._codec.decode(self._window))

    def _take(self, decoded: str) -> None:
        known = len(self._seen)
        if not decoded.startswith(self._seen):
            known = len(commonprefix([self._seen, decoded]))  # noqa: RUF071
        new = decoded[known:]
        # One bad byte makes a byte-fallback decoder spoil the whole characters before it too.
        if new.startswith(_UNFINISHED) and known < len(self._seen.rstrip(_UNFINISHED)):
            new = _UNFINISHED + new.lstrip(_UNFINISHED)
        if new:
            self.text += new
            self._seen = decoded


def continue_text(codec: Codec, before: Sequence[int], tokens: Sequence[int]) -> str:
    continuation = Continuation(codec, before)
    for token in tokens:
        continuation.push(token)
    continuation.flush()
    return continuation.text


def find_stop(text: str, known: int, stops: Sequence[str]) -> tuple[int, str] | None:
    """The start of the first stop string to end after the `known` characters, and the string."""
    found = [
        (start + len(stop), start, stop)
        for stop in stops
        if (start := text.find(stop, max(0, known - len(stop) + 1))) >= 0
    ]
    return min(found)[1:] if found else None


def safe_length(text: str, stops: Sequence[str]) -> int:
    """The characters that cannot turn out to be the start of a stop string."""
    first = max(0, len(text) - max(map(len, stops), default=0) + 1)
    risky = (i for i in range(first, len(text)) if any(s.startswith(text[i:]) for s in stops))
    return next(risky, len(text))
