"""`bad_words`, as a logits processor."""

from torch import Tensor
from transformers import PreTrainedTokenizerBase


class BadWords:
    """Forbids the token that would complete a word, with or without a space before it."""

    def __init__(self, words: list[str], tokenizer: PreTrainedTokenizerBase) -> None:
        if isinstance(words, str):
            raise TypeError("bad_words must be a list of texts, not one")
        self._spellings: list[list[int]] = []
        for word in map(str.lstrip, words):
            bare, spaced = (tokenizer.encode(s + word, add_special_tokens=False) for s in ("", " "))
            if not bare:
                raise ValueError("bad_words must not hold an empty text")
            self._spellings.append(bare)
            if len(spaced) == len(bare):  # Otherwise the space is a token of its own.
                self._spellings.append(spaced)

    def __call__(self, drawn: list[int], logits: Tensor) -> Tensor:
        for *before, last in self._spellings:
            if not before or drawn[-len(before) :] == before:
                logits[last] = float("-inf")
        return logits
