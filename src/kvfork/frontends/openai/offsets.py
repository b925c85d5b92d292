"""Where in a text each of its tokens starts."""

import codecs
from collections.abc import Iterable

from kvfork.frontends.openai.spelling import Spelling


class Offsets:
    """A token that goes on with a character starts after that character."""

    def __init__(self, spelling: Spelling, start: int = 0) -> None:
        self._spelling = spelling
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = start

    def of_prompt(self, tokens: Iterable[int], text: str) -> list[int]:
        """A tokenizer adds a BOS that is not in the text, and SentencePiece a space."""
        offsets = []
        for token in tokens:
            offsets.append(at := min(self._at(), len(text)))
            data = self._spelling.bytes_of(token)
            if token in self._spelling.special_ids:
                data = data if text.startswith(self._spelling.label(token), at) else b""
            elif not text.startswith(" ", at):
                data = data.removeprefix(b" ")
            self._length += len(self._decoder.decode(data))
        return offsets

    def of_sample(self, tokens: Iterable[int], *, skip_special_tokens: bool) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._at())
            if not (skip_special_tokens and token in self._spelling.special_ids):
                self._length += len(self._decoder.decode(self._spelling.bytes_of(token)))
        return offsets

    def _at(self) -> int:
        return self._length + bool(self._decoder.getstate()[0])
