"""Compiles shapes for one model, and keeps the latest."""

import re
from collections import OrderedDict
from concurrent.futures import CancelledError, Future
from threading import Lock

from llguidance import LLMatcher, LLParserLimits

from kvfork.params import StructuredOutputsParams
from kvfork.structured.matcher import Cursor, Wear
from kvfork.structured.grammar import grammar_of
from kvfork.structured.vocabulary import Vocabulary
from kvfork.text.tokenizer import Codec

KEPT_SHAPES = 64
# A shape's automaton grows as it is used, up to a limit at which it fails. So it is not kept for
# ever, and never once it has failed.
_KEPT_FOR_MASKS = 50_000
# For the compiler's errors that name no keyword, or advise an option that would loosen the schema.
_MEANINGS = {
    "coerce_one_of": '"oneOf" cannot be enforced where a value might fit two branches: try "anyOf"',
    "are not disjoint": '"patternProperties" cannot be enforced where a key might match two',
    "precomputation failed": "a pattern is too complex",
    "does not fetch": 'a "$ref" leads outside the schema, and nothing is ever fetched',
}


class Shapes:
    """Any thread but the engine's may use it. The compiler runs without the GIL."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._vocabulary: Vocabulary | None = None
        self._preparing, self._keeping = Lock(), Lock()
        self._kept = OrderedDict[object, Future[Cursor | str]]()  # The least recently used first.

    def prepare(self) -> Vocabulary:
        """Index the tokens, which the first shape would do. That does hold the GIL."""
        with self._preparing:
            self._vocabulary = self._vocabulary or Vocabulary(self._codec)
            return self._vocabulary

    def literal(self, text: str) -> str:
        """The Lark that matches just this text, in which special tokens may be spelt."""
        return self.prepare().literal(text)

    def compile(self, params: StructuredOutputsParams, cache_salt: str | None = None) -> Cursor:
        """The shape's beginning. Those who ask at the same time wait for one compilation.

        Each salt has its own, or the time would tell that somebody else had sent this shape.
        """
        mine, key = Future[Cursor | str](), (cache_salt, params.key)
        try:
            with self._keeping:
                kept = self._kept.pop(key, mine)
                kept = self._kept[key] = mine if _is_worn(kept) else kept
                if len(self._kept) > KEPT_SHAPES:
                    self._kept.popitem(last=False)
            if kept is mine:
                mine.set_result(self._compile(params))
        except ValueError as error:
            mine.set_result(str(error))
        finally:
            mine.cancel()  # If it was interrupted, the others must not wait.
        if not _ends(kept):
            return self.compile(params, cache_salt)
        if isinstance(found := kept.result(), str):
            raise ValueError(found)
        return found

    def _compile(self, params: StructuredOutputsParams) -> Cursor:
        vocabulary, limits = self.prepare(), LLParserLimits(verbose_errors=False)
        grammar = grammar_of(params, vocabulary)
        matcher = LLMatcher(vocabulary.tokenizer, grammar, log_level=0, limits=limits)
        if problem := matcher.get_error():
            raise ValueError(f"the shape cannot be compiled: {_brief(problem)}")
        start = Cursor(vocabulary, matcher, Wear(), b"" if "%json" in grammar else None)
        if start.complete:
            raise ValueError("the shape allows only the empty text")
        return start


def _ends(compiling: Future[Cursor | str]) -> bool:
    """Wait for it. False if it was interrupted."""
    try:
        compiling.result()
    except CancelledError:
        return False
    return True


def _is_worn(kept: Future[Cursor | str]) -> bool:
    if kept.cancelled():
        return True
    found = kept.result() if kept.done() else None
    return isinstance(found, Cursor) and (found.wear.failed or found.wear.masks > _KEPT_FOR_MASKS)


def _brief(problem: str) -> str:
    """Without the lines of the grammar, which may be long and are not what the user wrote."""
    for sign, meaning in _MEANINGS.items():
        if sign in problem:
            return meaning
    lines = [
        line.strip() for line in problem.splitlines() if not re.match(r"\s*\d* \||\s*\^+$", line)
    ]
    text = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", " ".join(lines))
    return text if len(text) < 500 else f"{text[:250]} ... {text[-250:]}"
