"""Gemma 4: JSON with bare keys, and with a token for the quotes of its unescaped strings.

<|channel>thought
…
<channel|><|tool_call>call:greet{name:<|"|>Ada<|"|>,times:2}<tool_call|>
"""

import re
from typing import ClassVar

from kvfork.text.replies.calls import Calls
from kvfork.text.replies.cursor import Wait
from kvfork.text.replies.format import Markers, ReplyFormat
from kvfork.text.replies.lark import Lark
from kvfork.text.replies.schemas import Member, members_of
from kvfork.text.replies.values import quoted_by
from kvfork.text.tools import Json

_NAME = re.compile(r"[^{<]*")


class FunctionGemma(ReplyFormat):
    """The same notation, with other markers and no reasoning."""

    call = Markers("<start_function_call>", "<end_function_call>")
    quote: ClassVar[str] = "<escape>"
    tokens: ClassVar[tuple[str, ...]] = (*call, quote)
    after_reasoning = between_calls = ""
    takes_data = results_need_calls = True

    def read_calls(self, calls: Calls, opening: str) -> Wait[None]:
        yield from calls.text.skip_spaced("call:", ":")
        yield from calls.read_name(_NAME, "{")
        yield from calls.read_arguments(quoted_by(self.quote))
        yield from calls.text.close(self.call.close)
        calls.end()

    def call_rule(self, lark: Lark, name: str, schema: Json) -> str:
        arguments = _value(lark, Member("", schema, schema), self.quote)
        return f"{lark.text(f'call:{name}')} {arguments} {lark.text(self.call.close)}"


class Gemma(FunctionGemma):
    call = Markers("<|tool_call>", "<tool_call|>")
    quote = '<|"|>'
    reasons_again, ignored = ("<|channel>",), ("<channel|>",)
    tokens = (*call, *reasons_again, *ignored, quote)

    @property
    def reasoning(self) -> Markers:
        return Markers("<|channel>thought\n", "<channel|>")


def _value(lark: Lark, member: Member, quote: str) -> str:
    """What this spelling cannot hold to its schema is written in JSON, which is read as well."""
    if member.any_string:
        string = f"{lark.text(quote)} {lark.up_to(quote)}"
        return lark.either([string, *(['"null"'] if member.nullable else [])])
    if member.strings and not any(quote in string + quote[:-1] for string in member.strings):
        strings = lark.either(map(lark.spelt, member.strings))
        return f"{lark.text(quote)} {strings} {lark.text(quote)}"
    if items := member.items:
        item = lark.either([_value(lark, items, quote)])
        return f'"[" ({item} ("," {item})*)? "]"'
    if not member.rules or (members := members_of(member.given, member.root)) is None:
        return lark.json(member.schema)
    members.sort(key=lambda one: one.name.lower())  # As the template shows them.
    pairs = [(f"{lark.text(f'{m.name}:')} {_value(lark, m, quote)}", m.required) for m in members]
    return f'"{{" {lark.members(pairs, ",")} "}}"'
