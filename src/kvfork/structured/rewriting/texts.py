"""What patterns match, and which scalars llguidance can draw. Each answer is kept."""

from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cache

from kvfork.structured import string_formats
from kvfork.structured.rewriting import regexes
from kvfork.structured.rewriting.automaton import Automaton, Search
from kvfork.structured.rewriting.budget import Budget, TooComplexError, unenforced
from kvfork.structured.rewriting.case import Case
from kvfork.structured.schema import Schema, problem_of, tighten

_COMPILING = 100  # What a question to llguidance costs, in steps.
_LONGEST_KEY = 64  # Where a key's pattern and its length must make one pattern.


class Texts:
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.surely = cache(self._surely)
        self.scalar = cache(self._scalar)
        self._automaton = cache(self._automaton_of)
        self._plain = cache(self._plain_of)

    def key_pattern(self, case: Case, searches: Sequence[Search]) -> str | None:
        """For the strings of the case that these searches allow too. None if there are none."""
        every = [part for one in (*case.searches, *searches) for part in regexes.apart(one)]
        formats = [string_formats.key_pattern(name) for _, name in case.rules]
        every += [(pattern, True) for pattern in formats if pattern]
        if case.least or case.most is not None or not every:
            most = case.most
            if every and most is not None:
                most = min(most, max(case.least, _LONGEST_KEY))
            every.append((rf"^[\s\S]{{{case.least},{'' if most is None else most}}}$", True))
        drawn = self._with_patterns(Case("string"), [tuple(every)])
        return self._plain(tuple(every)) if drawn else None

    def _surely(self, text: str, pattern: str, found: bool) -> bool:
        """Whether the search comes out so on every engine."""
        automaton = self._automaton(pattern, found)
        return automaton is not None and automaton.matches(text)

    def _automaton_of(self, pattern: str, found: bool) -> Automaton | None:
        try:
            return Automaton([(pattern, found)], self.budget)
        except TooComplexError:
            raise
        except ValueError:
            return None

    def _plain_of(self, searches: tuple[Search, ...]) -> str | None:
        self.budget.keyword = "pattern"
        try:
            return regexes.plain(searches, self.budget)
        except TooComplexError:
            raise
        except ValueError as error:
            raise ValueError(f"{unenforced('pattern')}: {error}") from None

    def _scalar(self, case: Case) -> Schema | None:
        """Its schema, or None if nothing fits. A `ValueError` if it cannot be enforced."""
        parts = [part for search in case.searches for part in regexes.apart(search)]
        if len(parts) < 2:
            return self._with_patterns(case, [(part,) for part in parts])
        with suppress(_UnreadError):
            return self._with_patterns(case, [(part,) for part in parts])
        return self._with_patterns(case, [tuple(parts)])  # One automaton is easier on llguidance.

    def _with_patterns(self, case: Case, groups: list[tuple[Search, ...]]) -> Schema | None:
        patterns = [self._plain(group) for group in groups]
        if None in patterns:
            return None
        schema: Schema = {"type": case.kind}
        schema |= {} if case.values is None else {"enum": list(case.values)}
        schema |= {"minLength": case.least} if case.least else {}
        schema |= {} if case.most is None else {"maxLength": case.most}
        rules = [{keyword: value} for keyword, value in case.rules]
        for rule in rules:  # Beside a format, these say which of its patterns is meant.
            if "format" in rule:
                rule |= {"pattern": ""} if any(found for _, found in case.searches) else {}
                rule |= {} if case.most is None else {"maxLength": case.most}
        rules += [{"pattern": pattern} for pattern in patterns]
        schema |= {"allOf": rules} if rules else {}
        self.budget.spend(len(case.values or ()) + sum(len(one or "") for one in patterns) // 8)
        tight = tighten(deepcopy(schema))
        if not (rules or case.least or case.most is not None):
            return schema
        self.budget.spend(_COMPILING * (1 + len(rules)))
        if "Unsatisfiable" in (problem := problem_of(tight)):
            return None
        if problem:
            keyword = "multipleOf" if case.kind == "number" else "pattern"
            raise _UnreadError(f"{unenforced(keyword)}: {problem.splitlines()[-1].strip():.150}")
        return schema


class _UnreadError(ValueError):
    """llguidance refuses it."""
