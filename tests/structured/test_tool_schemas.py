"""Which tools are held to their schemas, and which are refused."""

from functools import cache
from pathlib import Path

import pydantic
import pytest
from formats import FAMILIES, HI, VOCAB, WEATHER, tokenizer_of

from kvfork import SamplingParams, StructuredOutputsParams
from kvfork.engine.limits import Limits
from kvfork.structured.compiler import GrammarCompiler
from kvfork.text.reader import chat_prompt
from kvfork.text.tokenizer import Tokenizer
from kvfork.text.tools import tool_use


def tool(name, strict=False, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"function": {"name": name, "parameters": parameters, "strict": strict}}


STRICT, UNREAD = tool("ping", strict=True), {"type": "string", "pattern": r"(a)\1"}


@cache
def limits_for(family):
    tokenizer = Tokenizer(tokenizer_of(family), VOCAB)
    return Limits(tokenizer, frozenset(), 999, 999, int, GrammarCompiler(tokenizer))


def allowing(tools, choice="auto", family="plain", grammar=None):
    """A function that says whether the reply may be some call."""
    limits, thought = limits_for(family), FAMILIES[family].thought
    prompt = chat_prompt(limits.tokenizer, HI, {"tools": tools}, tool_use(tools, choice))
    _, start = limits.for_reply(prompt, SamplingParams(structured_outputs=grammar))

    def allows(call):
        tokens = limits.tokenizer.encode((thought and thought % "Hm.") + call, start=False)
        return start.follow(tokens)[0] == len(tokens)

    return allows


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_strict_tool_takes_a_path_and_a_set(family, choice):
    city, days = (pydantic.TypeAdapter(kind).json_schema() for kind in (Path, set[int]))
    tools = [tool("weather", strict=True, city=city, days=days, never={"not": {}})]
    allows, call = allowing(tools, choice, family), FAMILIES[family].call
    assert allows(call.replace("2", "[21, 2, 1]"))
    assert not allows(call.replace("2", "[2, 1, 2]"))


@pytest.mark.parametrize(
    ("strict", "choice"), [(True, "auto"), (False, "required"), (False, "odd")]
)
def test_a_refusal_names_the_tool_and_the_keyword(strict, choice):
    with pytest.raises(
        ValueError, match=r'^tools: odd: the schema\'s "pattern" cannot be enforced'
    ):
        allowing([WEATHER, tool("odd", strict, a=UNREAD), STRICT], choice)


@pytest.mark.parametrize(
    "odd",
    [UNREAD, {"anyOf": [UNREAD, {"type": "null"}]}, {"type": "text"}, {"title": "a" * 200_000}],
)
def test_a_tool_that_need_not_be_enforced_is_free_and_loosens_no_other(odd):
    tools, call = [WEATHER, tool("odd", a=odd), STRICT], FAMILIES["plain"].call
    allows = allowing(tools)
    assert allows(call.replace("weather", "odd"))
    assert allows(call)
    assert not allows(call.replace("2", "0"))
    assert allowing(tools, "weather")(call)


def test_a_bad_grammar_is_not_blamed_on_a_tool():
    with pytest.raises(ValueError, match=r"^the grammar"):
        allowing([STRICT, tool("odd", a=UNREAD)], grammar=StructuredOutputsParams(regex="(a"))
