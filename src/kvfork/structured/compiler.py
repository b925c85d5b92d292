"""Compiles grammars for one model, and keeps the latest."""

import re
from collections import OrderedDict
from concurrent.futures import CancelledError, Future
from threading import Lock

from llguidance import LLMatcher, LLParserLimits

from kvfork.params import StructuredOutputsParams
from kvfork.structured.grammar import lark_of
from kvfork.structured.matcher import Matcher, Wear
from kvfork.structured.sets import Sets, marked
from kvfork.structured.vocabulary import Vocabulary
from kvfork.text.tokenizer import Tokenizer

KEPT_GRAMMARS = 64
# A grammar's automaton grows as it is used, up to a limit at which it fails. So it is not kept for
# ever, and never once it has failed.
_KEPT_FOR_MASKS = 50_000
# For the compiler's errors that name no keyword.
_MEANINGS = {
    "are not disjoint": '"patternProperties" cannot be enforced where a key might match two',
    "can't determine if patternProperty": '"patternProperties" are too complex',
    "precomputation failed": "a pattern is too complex",
}


class GrammarCompiler:
    """Any thread but the engine's may use it. The compiler runs without the GIL."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._vocabulary: Vocabulary | None = None
        self._preparing, self._keeping = Lock(), Lock()
        self._kept = OrderedDict[object, Future[Matcher | str]]()  # The least recently used first.

    def __reduce__(self) -> tuple[object, ...]:
        return GrammarCompiler, (self._tokenizer,)

    def prepare(self) -> Vocabulary:
        """Index the tokens, which the first grammar would do. That does hold the GIL."""
        with self._preparing:
            self._vocabulary = self._vocabulary or Vocabulary(self._tokenizer)
            return self._vocabulary

    def literal(self, text: str) -> str:
        """The Lark that matches just this text, in which special tokens may be spelt."""
        return self.prepare().literal(text)

    def compile(self, params: StructuredOutputsParams, cache_salt: str | None = None) -> Matcher:
        """The grammar's beginning. Those who ask at the same time wait for one compilation.

        Each salt has its own, or the time would tell that somebody else had sent this grammar.
        """
        mine, key = Future[Matcher | str](), (cache_salt, params.key)
        try:
            with self._keeping:
                kept = self._kept.pop(key, mine)
                kept = self._kept[key] = mine if _is_worn(kept) else kept
                if len(self._kept) > KEPT_GRAMMARS:
                    self._kept.popitem(last=False)
            if kept is mine:
                mine.set_result(self._compile(params, cache_salt))
        except ValueError as error:
            mine.set_result(str(error))
        finally:
            mine.cancel()  # If it was interrupted, the others must not wait.
        if not _ends(kept):
            return self.compile(params, cache_salt)
        if isinstance(found := kept.result(), str):
            raise ValueError(found)
        return found

    def _compile(self, params: StructuredOutputsParams, cache_salt: str | None) -> Matcher:
        vocabulary = self.prepare()
        lark = lark_of(params, vocabulary)
        parser, with_marks = _parser(vocabulary, lark), marked(lark)
        sets = Sets(vocabulary.suspects, _parser(vocabulary, with_marks)) if with_marks else None
        tail = b"" if "%json" in lark else None
        start = Matcher(vocabulary, parser, Wear(), tail, sets, (params, cache_salt))
        if start.complete:
            raise ValueError("the grammar allows only the empty text")
        return start


def _parser(vocabulary: Vocabulary, lark: str) -> LLMatcher:
    limits = LLParserLimits(verbose_errors=False)
    parser = LLMatcher(vocabulary.tokenizer, lark, log_level=0, limits=limits)
    if problem := parser.get_error():
        raise ValueError(f"the grammar cannot be compiled: {_brief(problem)}")
    return parser


def _ends(compiling: Future[Matcher | str]) -> bool:
    """Wait for it. False if it was interrupted."""
    try:
        compiling.result()
    except CancelledError:
        return False
    return True


def _is_worn(kept: Future[Matcher | str]) -> bool:
    if kept.cancelled():
        return True
    found = kept.result() if kept.done() else None
    return isinstance(found, Matcher) and (found.wear.failed or found.wear.masks > _KEPT_FOR_MASKS)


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
