"""Whether another model's token ids mean the same to this one."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from kvfork.text.tokenizer import Tokenizer

_DIFFERENT = "it belongs to an LLM with another vocabulary"


class Vocabulary:
    """Relatives differ in how far their embeddings are padded, and in tokens added for a task."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._own = tokenizer
        self._differences = WeakKeyDictionary[Tokenizer, dict[int, str]]()

    def check(self, other: Tokenizer, tokens: Sequence[int]) -> None:
        if other not in self._differences:
            self._differences[other] = _differences(other, self._own)
        if (differences := self._differences[other]) and (used := differences.keys() & tokens):
            raise ValueError(f"{_DIFFERENT}: {differences[min(used)]}. Give its text instead")
        self._own.check([max(tokens)])


def _differences(theirs: Tokenizer, ours: Tokenizer) -> dict[int, str]:
    """What is wrong with each added token that differs. Any other difference is refused."""
    if theirs.hf is None or ours.hf is None:
        if theirs.vocab != ours.vocab:
            raise ValueError(f"{_DIFFERENT}, of {theirs.vocab} tokens and not {ours.vocab}")
        return {}
    there, here = ({at: text for text, at in x.get_vocab().items()} for x in (theirs.hf, ours.hf))
    added = theirs.hf.added_tokens_decoder.keys() | ours.hf.added_tokens_decoder.keys()
    found = {}
    for at in sorted(there.keys() | here.keys()):
        if there.get(at) != here.get(at):
            found[at] = f"token {at} is {there.get(at)!r} there, and {here.get(at)!r} here"
            if at not in added:
                raise ValueError(f"{_DIFFERENT}: {found[at]}. Give its text instead")
    return found
