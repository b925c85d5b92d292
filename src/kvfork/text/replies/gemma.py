"""Gemma 4: JSON with bare keys, and with a token for the quotes of its unescaped strings.

<|channel>thought
…
<channel|><|tool_call>call:greet{name:<|"|>Ada<|"|>,times:2}<tool_call|>
"""

import json
import re
from collections.abc import Mapping

from kvfork.text.replies.format import Markers, ReplyFormat, ToolCall, checked_call
from kvfork.text.replies.lark import Lark
from kvfork.text.replies.schemas import Member, members_of
from kvfork.text.tools import Json, Tool, load_json

_QUOTE = '<|"|>'
# A string of Gemma's, one of JSON's, a bare key, or null as the first templates print it.
_LEXEME = re.compile(
    r'<\|"\|>(?P<string>.*?)<\|"\|>|"(?:\\.|[^"\\])*+"'
    r'|(?<=[{,])\s*+(?P<key>[^{}\[\],:"<]++)(?=:)|(?P<none>None)',
    re.DOTALL,
)


class Gemma(ReplyFormat):
    call = Markers("<|tool_call>", "<tool_call|>")
    tokens = (*call, "<|channel>", "<channel|>", _QUOTE)
    after_reasoning = between_calls = ""
    takes_data = True

    @property
    def reasoning(self) -> Markers:
        return Markers("<|channel>thought\n", "<channel|>")

    def read_call(self, text: str, tools: Mapping[str, Tool]) -> ToolCall:
        head, brace, rest = text.partition("{")
        arguments = load_json(_LEXEME.sub(_as_json, brace + rest))
        name = head.lstrip().removeprefix("call:")
        return checked_call(name if name in tools else name.rstrip(), arguments, tools)

    def call_rule(self, lark: Lark, name: str, schema: Json) -> str:
        arguments = _value(lark, Member("", schema, schema))
        return f"{lark.text(f'call:{name}')} {arguments} {lark.text(self.call.close)}"


def _value(lark: Lark, member: Member) -> str:
    """What this spelling cannot hold to its schema is written in JSON, which is read as well."""
    rules = member.rules
    if member.any_string:
        string = f"{lark.text(_QUOTE)} {lark.up_to(_QUOTE)}"
        return lark.either([string, *(['"null"'] if member.nullable else [])])
    if member.strings and not any(_QUOTE in string + _QUOTE[:-1] for string in member.strings):
        quote = lark.text(_QUOTE)
        return f"{quote} {lark.either(map(lark.spelt, member.strings))} {quote}"
    if rules.keys() == {"type", "items"} and rules["type"] == "array":
        item = lark.either([_value(lark, Member("", rules["items"], member.root))])
        return f'"[" ({item} ("," {item})*)? "]"'
    if (members := members_of(rules, member.root)) is None:
        return lark.json(member.schema)
    members.sort(key=lambda one: one.name.lower())  # As the template shows them.
    pairs = [(f"{lark.text(f'{m.name}:')} {_value(lark, m)}", m.required) for m in members]
    return f'"{{" {lark.members(pairs, ",")} "}}"'


def _as_json(lexeme: re.Match[str]) -> str:
    if lexeme["key"]:
        return json.dumps(lexeme["key"].strip())
    if lexeme["string"] is not None:
        return json.dumps(lexeme["string"])
    return "null" if lexeme["none"] else lexeme[0]
