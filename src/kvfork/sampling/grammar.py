"""Every kind of shape as a grammar in llguidance's Lark."""

import json
import re

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from kvfork.params import StructuredOutputsParams, parse_schema
from kvfork.sampling.patterns import narrowed
from kvfork.sampling.schema import tighten
from kvfork.sampling.vocabulary import Vocabulary

# Comments, strings and regular expressions are matched only so as to be passed over.
_LEXEME = re.compile(r'%json\s*|(?:#|//).*|"(?:\\.|[^"\\\n])*+"?|/(?:\\.|[^/\\])*+/?|<[^<>\s]*+>')


def grammar_of(params: StructuredOutputsParams, vocabulary: Vocabulary) -> str:
    """As llguidance's matcher takes it."""
    grammars = [{"name": "shape", "lark_grammar": _lark(params, vocabulary)}]
    if params.within is not None:
        grammars.insert(0, {"lark_grammar": _with_tight_schemas(params.within)})
    return json.dumps({"grammars": grammars})


def _lark(params: StructuredOutputsParams, vocabulary: Vocabulary) -> str:
    if params.regex is not None:
        return f"start: /{regex_to_lark(narrowed(params.regex), '') or '(?:)'}/"
    if params.choice is not None:
        # One terminal holds any number of texts, but no special token.
        pieces = [vocabulary.literal(text) for text in params.choice]
        if any(vocabulary.has_special(text) for text in params.choice):
            return "start: " + " | ".join(pieces)
        return "start: CHOICE\nCHOICE: " + " | ".join(pieces)
    if params.grammar is not None:
        return _with_tight_schemas(_as_lark(params.grammar))
    schema = {"type": "object"} if params.json_object else params.json
    return "start: %json " + json.dumps(tighten(parse_schema(schema)))


def _as_lark(grammar: str) -> str:
    if not re.search(r"^\s*root\s*::=", grammar, re.MULTILINE):
        return grammar
    try:
        return any_to_lark(grammar)
    except Exception as error:  # It raises nothing more exact.
        raise ValueError(f"the grammar is not valid GBNF: {error}") from None


def _with_tight_schemas(lark: str) -> str:
    pieces, done, at = list[str](), 0, 0
    while found := _LEXEME.search(lark, at):
        at = found.end()
        if found[0].startswith("%json"):
            try:
                schema, end = json.JSONDecoder().raw_decode(lark, at)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"the grammar's %json is not JSON: {error}") from None
            pieces += lark[done:at], json.dumps(tighten(parse_schema(schema)))
            at = done = end
    return "".join([*pieces, lark[done:]])
