"""The text of a continuation, a token at a time."""

from collections.abc import Reversible, Sequence
from functools import partial
from itertools import islice
from os.path import commonprefix

from kvfork.text.tokenizer import Tokenizer

UNFINISHED = "\ufffd"
# Tokens decoded before the new ones: enough for a leading space, or for a split character.
_CONTEXT = 4


class Detokenizer:
    """Text is never taken back, so what was streamed joins to what is returned."""

    def __init__(
        self, tokenizer: Tokenizer, before: Reversible[int], skip_special: bool = True
    ) -> None:
        self._byte_fallback = tokenizer.byte_fallback
        self._decode = partial(tokenizer.decode, skip_special=skip_special)
        self._skipped = tokenizer.special_ids if skip_special else frozenset()
        plain = (token for token in reversed(before) if token not in self._skipped)
        context = list(islice(plain, 2 * _CONTEXT))[::-1]
        for count in range(_CONTEXT, 2 * _CONTEXT):  # Start where a character does.
            self._window = context[-count:]
            self._seen = self._decode(self._window)
            if not self._seen.startswith(UNFINISHED):
                break
        self._fresh = 0  # Tokens in the window that are not context.

    def copy(self) -> "Detokenizer":
        other = object.__new__(Detokenizer)
        other.__dict__ = self.__dict__ | {"_window": self._window[:]}
        return other

    def whole(self, tokens: Sequence[int]) -> str:
        """All that `push` and `flush` would give for these, mostly at once. It changes nothing."""
        if not (plain := [token for token in tokens if token not in self._skipped]):
            return ""
        decoded, other = self._decode(self._window + plain), self.copy()
        if self._byte_fallback and UNFINISHED in decoded:
            return "".join([*map(other.push, plain), other.flush()])
        return other._take(decoded)

    def push(self, token: int) -> str:
        """The text that this token completes."""
        if token in self._skipped:
            return ""
        self._window.append(token)
        self._fresh += 1
        decoded = self._decode(self._window)
        whole = decoded.rstrip(UNFINISHED)
        new = self._take(whole)
        if whole == decoded and self._fresh >= _CONTEXT:
            self._window = self._window[-self._fresh :]
            self._seen, self._fresh = self._decode(self._window), 0
        elif self._fresh >= 8 * _CONTEXT and not self._fresh % _CONTEXT:
            new += self._shorten(decoded)
        return new

    def flush(self) -> str:
        """No more tokens will finish the last character."""
        return self._take(self._decode(self._window)) if self._fresh else ""

    def _shorten(self, decoded: str) -> str:
        """Cut a window that keeps ending in U+FFFD, of which only the last may yet change.

        A cut within a character makes more characters of it, so the best cut makes the fewest.
        """
        decode, window = self._decode, self._window
        cuts = range(len(window) - _CONTEXT, len(window) - 2 * _CONTEXT, -1)
        halves = {cut: (decode(window[:cut]), decode(window[cut:])) for cut in cuts}
        cut = min(cuts, key=lambda cut: len("".join(halves[cut])))
        head, tail = halves[cut]
        if len(head + tail) > len(decoded) or not decoded.endswith(tail):
            return ""
        new = self._take(head) if len(head) > len(self._seen) else ""
        self._window, self._seen, self._fresh = window[cut:], self._seen[len(head) :], _CONTEXT
        return new

    def _take(self, decoded: str) -> str:
        known = len(self._seen)
        if not decoded.startswith(self._seen):
            known = len(commonprefix([self._seen, decoded]))  # noqa: RUF071
        new = decoded[known:]
        # One bad byte makes a byte-fallback decoder spoil the whole characters before it too.
        if new.startswith(UNFINISHED) and known < len(self._seen.rstrip(UNFINISHED)):
            new = UNFINISHED + new.lstrip(UNFINISHED)
        if new:
            self._seen = decoded
        return new


def past_the_start(tokenizer: Tokenizer, before: Reversible[int]) -> Reversible[int]:
    """Tokens after which a leading space is kept. SentencePiece drops one that starts a text."""
    if all(token in tokenizer.special_ids for token in reversed(before)):
        return tokenizer.encode("a", start=False)
    return before


def continue_text(tokenizer: Tokenizer, before: Reversible[int], tokens: Sequence[int]) -> str:
    return Detokenizer(tokenizer, before).whole(tokens)
