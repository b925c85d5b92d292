"""When two answers are one, for votes and for grades."""

import math
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from kvfork.arguments.checks import number
from kvfork.arguments.names import suggestion
from kvfork.grading.finding import final_answer, marked_answer, reference_answer
from kvfork.grading.numbers import plain_number, plain_percentage
from kvfork.grading.worker import Worker

SECONDS = 5.0  # For one comparison.
_NAMES = ("exact", "math")
_GAVE_UP = object()


@dataclass(frozen=True)
class NamedFunction:
    """A user's function that a worker can import, and that can therefore have a time limit."""

    source: str
    name: str

    def __str__(self) -> str:
        return f"{self.source}:{self.name}"


Compare = Literal["exact", "math"] | Callable[[str, str], bool] | NamedFunction


class Comparison:
    """Of exact text. The others refine it. Each may be used from any thread, and needs no close."""

    @property
    def timeouts(self) -> int:
        """Calls that were ended for their time or died, and so found two answers different."""
        return 0

    def find(self, text: str) -> str | None:
        """The final answer in a model's text."""
        return marked_answer(text) or text.strip() or None

    def reference(self, text: str) -> str:
        """The answer in a data set's field, which may be a whole solution."""
        return marked_answer(text) or text.strip()

    def same(self, reference: str, answer: str) -> bool:
        return reference.strip() == answer.strip()

    def key(self, answer: str) -> Hashable | None:
        """Two answers that both have keys are the same just when those are equal."""
        return answer.strip()


class _Function(Comparison):
    def __init__(self, function: Callable[[str, str], bool]) -> None:
        self._function = function

    def same(self, reference: str, answer: str) -> bool:
        return bool(self._function(reference, answer))

    def key(self, answer: str) -> None:
        return None


class _InWorker(Comparison):
    def __init__(self, worker: Worker, seconds: float) -> None:
        self._gave_up = gave_up = [0]

        # It holds no reference to `self`, so dropping that ends the worker at once.
        def ask(name: str, *answers: str) -> Any:
            try:
                return worker.call(seconds, name, *answers)
            except (TimeoutError, ChildProcessError):
                gave_up[0] += 1
                return _GAVE_UP

        self._same = lru_cache(maxsize=4096)(partial(ask, "same"))
        self._value = lru_cache(maxsize=4096)(partial(ask, "value"))

    @property
    def timeouts(self) -> int:
        return self._gave_up[0]


class _Named(_InWorker):
    def __init__(self, function: NamedFunction, seconds: float) -> None:
        worker = Worker("kvfork.grading.named", function.source, function.name)
        worker.start()
        super().__init__(worker, seconds)
        self._function = function

    def same(self, reference: str, answer: str) -> bool:
        try:
            return self._same(reference, answer) is True
        except ValueError as error:
            called = f"{self._function}({reference!r:.100}, {answer!r:.100})"
            raise ValueError(f"{called} failed: {error}") from None

    def key(self, answer: str) -> None:
        return None


class _Math(_InWorker):
    def __init__(self, seconds: float) -> None:
        if find_spec("math_verify") is None:
            raise ValueError("comparing maths needs math-verify, which is not installed")
        super().__init__(Worker("kvfork.grading.symbolic"), seconds)

    def find(self, text: str) -> str | None:
        return final_answer(text)

    def reference(self, text: str) -> str:
        return reference_answer(text)

    def same(self, reference: str, answer: str) -> bool:
        first, second = plain_number(reference), plain_number(answer)
        if first is not None and second is not None:
            return first == second
        shares = plain_percentage(reference), plain_percentage(answer)
        if None not in shares:
            return shares[0] == shares[1]
        for percent, plain in zip(shares, (second, first), strict=True):
            if percent is not None and plain is not None:
                return plain in (percent, percent / 100)
        if reference.split() == answer.split():
            return True
        if (one := _literal(reference)) and (other := _literal(answer)):
            return one == other
        return self._may_be_same(reference, answer) and self._same(reference, answer) is True

    def key(self, answer: str) -> Hashable | None:
        return plain_number(answer)

    def _may_be_same(self, reference: str, answer: str) -> bool:
        """Values take one call for each answer, where comparing takes one for each pair."""
        firsts, seconds = self._values(reference), self._values(answer)
        if firsts is None or seconds is None:
            return firsts != () != seconds
        close = partial(math.isclose, rel_tol=1e-5, abs_tol=1e-5)
        return any(close(first, second) for first in firsts for second in seconds)

    def _values(self, answer: str) -> tuple[float, ...] | None:
        """The numbers that it may equal, if that is known. One that timed out equals none."""
        if (plain := plain_number(answer)) is not None:
            return (float(plain),)
        if (percent := plain_percentage(answer)) is not None:
            return float(percent), float(percent) / 100
        value = self._value(answer)
        return () if value is _GAVE_UP else None if value is None else (value,)


def _literal(answer: str) -> str | None:
    """A word, or a number in another base. As algebra, "east" would equal "seat", and 52_8 52_9."""
    bare = re.sub(r"\\text(?:bf)?|[{}]", "", answer).strip().casefold()
    return bare if re.fullmatch(r"[^\W\d_]{2,}|\d+_\d+", bare) else None


class Answers:
    """The answers to one problem, each under the first spelling that was seen of it."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        self._known: dict[str, str] = {}
        self._by_key: dict[Hashable, str] = {}
        self._firsts: list[str] = []
        self._keyless: list[str] = []  # Of those.

    def canonical(self, answer: str) -> str:
        if answer not in self._known:
            self._known[answer] = self._first_like(answer)
        return self._known[answer]

    def _first_like(self, answer: str) -> str:
        key = self._comparison.key(answer)
        if key in self._by_key:
            return self._by_key[key]
        rivals = self._firsts if key is None else self._keyless
        first = next((one for one in rivals if self._comparison.same(one, answer)), None)
        if first is None:
            self._firsts.append(first := answer)
            self._keyless += [answer] if key is None else []
        if key is not None:
            self._by_key[key] = first
        return first


def comparison_of(compare: Compare, seconds: float = SECONDS) -> Comparison:
    """A function takes a reference and an answer. A callable runs here, with no time limit."""
    seconds = number("the time limit", seconds, above=0)
    if isinstance(compare, NamedFunction):
        return _Named(compare, seconds)
    if callable(compare):
        return _Function(compare)
    if not isinstance(compare, str):
        raise TypeError(f"compare must be a name or a function, not {type(compare).__name__}")
    if compare not in _NAMES:
        near = suggestion(compare, _NAMES)
        raise ValueError(f"compare must be 'exact', 'math' or a function, not {compare!r}{near}")
    return _Math(seconds) if compare == "math" else Comparison()


def compare_from_text(text: str) -> Compare:
    """What `--compare` names. It can be pickled, and its `str` names it again."""
    if text in _NAMES:
        return "math" if text == "math" else "exact"
    source, _, name = text.rpartition(":")
    if not (name.isidentifier() and re.fullmatch(r".+\.py|\w[\w.]*", source)):
        raise ValueError(
            "--compare must be math, exact, module:function or file.py:function, "
            f"not {text!r}{suggestion(text, _NAMES)}"
        )
    if source.endswith(".py"):
        if not (path := Path(source).expanduser()).is_file():
            raise ValueError(f"--compare names the file {source}, which does not exist")
        source = str(path.absolute())
    return NamedFunction(source, name)
