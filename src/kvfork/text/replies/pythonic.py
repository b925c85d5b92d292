"""LFM2 and Olmo 3, whose calls look like Python's. Their values may be Python's or JSON's.

<|tool_call_start|>[add(a=1), greet(name='Ada')]<|tool_call_end|>
<function_calls>add(a=1)
greet(name="Ada")</function_calls>
"""

import re
from typing import Any, ClassVar

from kvfork.text.replies.calls import Calls
from kvfork.text.replies.cursor import Wait
from kvfork.text.replies.format import THINK, Apply, Markers, ReplyFormat
from kvfork.text.replies.json_calls import read_list, read_object
from kvfork.text.replies.lark import Lark
from kvfork.text.replies.schemas import Member, members_of
from kvfork.text.replies.strings import dumped
from kvfork.text.replies.values import PYTHON, copy_value
from kvfork.text.tools import Json

_NAME = re.compile(r"[^(<\n]*")
_KEY = re.compile(r"[^\s=,()<]*")
_SINGLY_QUOTED = r"""/'([^'\\]|\\[\\'"nrt])*'/"""


class Pythonic(ReplyFormat):
    brackets: ClassVar[Markers]  # Around the calls, within the markers.
    not_in_names = "(["

    def call_rule(self, lark: Lark, name: str, schema: Json) -> str:
        if (members := members_of(schema, schema)) is None:  # Only JSON can hold to this schema.
            return f'{lark.spelt(f"{name}(**")} {lark.json(schema)} ")"'
        pairs = [(f"{lark.spelt(f'{m.name}=')} {_value(lark, m)}", m.required) for m in members]
        return f'{lark.spelt(f"{name}(")} {lark.members(pairs, ", ")} ")"'

    def _calls_rule(self, lark: Lark, call: str, parallel: bool) -> str:
        calls, (opening, closing) = lark.listed(call, self.between_calls, parallel), self.brackets
        return f"{lark.text(opening)} {calls} {lark.text(closing + self.call.close)}"

    def _with_calls(self, content: str, calls: list[Json]) -> str:
        written = self.between_calls.join(_written(call["function"]) for call in calls)
        return content + written.join(self.brackets).join(self.call)


class Lfm(Pythonic):
    call = Markers("<|tool_call_start|>", "<|tool_call_end|>")
    brackets = Markers("[", "]")
    tokens = (*call, *THINK)
    after_reasoning, between_calls = "", ", "

    def read_calls(self, calls: Calls, opening: str) -> Wait[None]:
        return read_list(calls, _read_either, self.call)


class Olmo(Pythonic):
    call = Markers("<function_calls>", "</function_calls>")
    brackets = Markers("", "")
    tokens = (*call, *THINK)
    tools_field = "functions"

    def read_calls(self, calls: Calls, opening: str) -> Wait[None]:
        text = calls.text
        while True:
            yield from read_call(calls)
            calls.end()
            yield from text.space()
            if (yield from text.skip(self.call.close)) or not text.unread:
                return

    def render(self, messages: list[Json], tools: Any, apply: Apply) -> str:
        if not re.search("[\"']tool[\"']", self.template):
            messages = [m | {"role": "environment"} if m["role"] == "tool" else m for m in messages]
        return super().render(messages, tools, apply)


def _read_either(calls: Calls) -> Wait[None]:
    """LFM2 writes JSON if it is asked to."""
    yield from calls.text.space()
    yield from (read_object if calls.text.is_at("{") else read_call)(calls)


def read_call(calls: Calls) -> Wait[None]:
    """All but `calls.end`."""
    text = calls.text
    yield from text.space()
    yield from calls.read_name(_NAME, "(")
    yield from text.expect("(")
    while not (yield from text.skip_spaced(")")):
        yield from text.space()
        if (yield from text.skip("**")):
            yield from calls.read_arguments(PYTHON)
        elif key := (yield from text.run(_KEY)):
            yield from text.expect("=")
            calls.key(key)
            yield from copy_value(text, PYTHON, calls.write)
        else:
            raise ValueError("no argument")
        if (yield from text.expect(",", ")")) == ")":
            return


def _value(lark: Lark, member: Member) -> str:
    """In JSON, and in Python where that is as easily held to the schema."""
    ways = [lark.json(member.schema)]
    if member.any_string:
        ways += [_SINGLY_QUOTED, *(['"None"'] if member.nullable else [])]
    elif member.rules == {"type": "boolean"}:
        ways += ['"True"', '"False"']
    ways += [lark.spelt(f"'{one}'") for one in member.strings if {*"'\\"}.isdisjoint(one)]
    return lark.either(ways)


def _written(function: Json) -> str:
    pairs = (f"{key}={dumped(value)}" for key, value in function["arguments"].items())
    return f"{function['name']}({', '.join(pairs)})"
