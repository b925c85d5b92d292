"""Every kind of grammar in llguidance's Lark."""

import json
import re
from collections import Counter
from contextlib import suppress
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from kvfork.params import StructuredOutputsParams, parse_schema
from kvfork.structured.patterns import check_length, narrowed
from kvfork.structured.rewriting.budget import Budget
from kvfork.structured.rewriting.writer import NothingFitsError, rewritten
from kvfork.structured.schema import problem_of, tighten
from kvfork.structured.vocabulary import Vocabulary
from kvfork.text.replies.lark import WHOLE

MAX_RULE_DEPTH = 1000  # As `MAX_REFERENCE_DEPTH`, for the names of rules and terminals.

# Comments, strings, regular expressions and tokens are matched only so as to be passed over.
_LEXEME = re.compile(
    r'%json\s*|(?:#|//).*|"(?:\\.|[^"\\\n])*+"?|/(?:\\.|[^/\\])*+/?|<[^<>\s]*+>'
    r"|(?P<name>[A-Za-z_][\w-]*+)|(?P<open>[(\[{])|(?P<close>[)\]}])"
)


def lark_of(params: StructuredOutputsParams, vocabulary: Vocabulary) -> str:
    """As llguidance's matcher takes it."""
    grammars = [{"name": "shape", "lark_grammar": _lark(params, vocabulary)}]
    if params.within is not None:
        grammars.insert(0, {"lark_grammar": _tightened(params.within)})
    return json.dumps({"grammars": grammars})


def _lark(params: StructuredOutputsParams, vocabulary: Vocabulary) -> str:
    compact = params.disable_any_whitespace
    if params.regex is not None:
        return f"start: /{regex_to_lark(narrowed(params.regex), '') or '(?:)'}/"
    if params.choice is not None:
        # One terminal holds any number of texts, but no special token.
        pieces = [vocabulary.literal(text) for text in params.choice]
        if any(vocabulary.has_special(text) for text in params.choice):
            return "start: " + " | ".join(pieces)
        return "start: CHOICE\nCHOICE: " + " | ".join(pieces)
    if params.grammar is not None:
        return _tightened(_as_lark(params.grammar), compact)
    schema = {"type": "object"} if params.json_object else params.json
    return "start: %json " + _enforced(schema, compact, Budget())


def _enforced(schema: Any, compact: bool, budget: Budget) -> str:
    """Only what llguidance refuses is rewritten, since that may leave valid values out."""
    given, tight, problem = parse_schema(schema), None, ""
    whole = isinstance(given, dict) and given.pop(WHOLE, None) is True
    with suppress(ValueError):
        tight = tighten(parse_schema(given), compact)
    if tight and not (problem := problem_of(tight)):
        return json.dumps(tight)
    try:
        return json.dumps(tighten(rewritten(given, budget, whole), compact))
    except NothingFitsError:
        if "Unsatisfiable" in problem:
            return json.dumps(tight)  # The compiler will say which part is.
        raise


def _as_lark(grammar: str) -> str:
    if not re.search(r"^\s*root\s*::=", grammar, re.MULTILINE):
        return grammar
    try:
        return any_to_lark(grammar)
    except Exception as error:  # It raises nothing more exact.
        raise ValueError(f"the grammar is not valid GBNF: {error}") from None


def _tightened(lark: str, compact: bool = False) -> str:
    """With each of its schemas treated as one given by itself."""
    pieces, done, at = list[str](), 0, 0
    depth, depths, budget = 1, Counter[str](), Budget()
    while found := _LEXEME.search(lark, at):
        at = found.end()
        depth = max(1, depth + bool(found["open"]) - bool(found["close"]))
        if name := found["name"]:
            depths[name] = max(depths[name], depth)
        elif found[0].startswith("/") and not found[0].startswith("//"):
            check_length(found[0][1:-1])
        elif found[0].startswith("%json"):
            try:
                schema, end = json.JSONDecoder().raw_decode(lark, at)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"the grammar's %json is not JSON: {error}") from None
            pieces += lark[done:at], _enforced(schema, compact, budget)
            at = done = end
    if depths.total() > MAX_RULE_DEPTH:
        raise ValueError(f"the grammar's rules may nest past the limit of {MAX_RULE_DEPTH}")
    return "".join([*pieces, lark[done:]])
