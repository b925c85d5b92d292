"""Qwen3.5 and Qwen3-Coder. A string is bare, so only the tool's schema tells "1" from 1.

<tool_call>
<function=add>
<parameter=a>
1
</parameter>
</function>
</tool_call>
"""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from kvfork.text.replies.format import THINK, Markers, ReplyFormat, ToolCall, checked_call
from kvfork.text.replies.lark import Lark
from kvfork.text.replies.schemas import Member, arguments_schema, members_of, types_of
from kvfork.text.tools import Json, Tool, load_json

_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(
    r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))", re.DOTALL
)
# Its value would otherwise run on into the next call.
_UNCLOSED = re.compile(r"</parameter>\s*</tool_call>")
_VALUE_END = "\n</parameter>\n"
_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


class QwenXml(ReplyFormat):
    call = Markers("<tool_call>", "</tool_call>")
    tokens = (*call, *THINK)

    def read_call(self, text: str, tools: Mapping[str, Tool]) -> ToolCall:
        if not (function := _FUNCTION.fullmatch(text.strip())) or _UNCLOSED.search(text):
            raise ValueError("no function")
        name, body = function[1], function[2].strip()
        if body.startswith("{"):
            return checked_call(name, load_json(body), tools)
        call, at = checked_call(name, {}, tools), 0
        while at < len(body):
            if not (parameter := _PARAMETER.match(body, at)):
                raise ValueError("no parameter")
            key, at = parameter[1], parameter.end()
            call.arguments[key] = _typed(parameter[2], types_of(tools[name].parameters, key))
        return call

    def read_exact_call(self, text: str, tools: Mapping[str, Tool]) -> ToolCall:
        if not text.endswith(("}\n</function>\n", ">\n</function>\n")):
            raise ValueError("no end")
        head, _, body = text.removesuffix("</function>\n").partition(">\n")
        name = head.removeprefix("\n<function=")
        if body.startswith("{"):
            return checked_call(name, load_json(body), tools)
        call, schema = checked_call(name, {}, tools), arguments_schema(tools[name])
        members = {member.name: member for member in members_of(schema, schema) or ()}
        while body:
            key, _, body = body.removeprefix("<parameter=").partition(">\n")
            value, ended, body = body.partition(_VALUE_END)
            if not ended or key not in members:
                raise ValueError("the marker is within a value")
            bare = members[key].any_string or members[key].strings
            call.arguments[key] = _typed(value, types_of(schema, key)) if bare else _value(value)
        return call

    def call_rule(self, lark: Lark, name: str, schema: Json) -> str:
        head, tail = f"\n<function={name}>\n", f"</function>\n{self.call.close}"
        members = members_of(schema, schema)
        if members is None or not all(_can_be_bare(schema, member) for member in members):
            body = lark.json(schema) + " " + lark.text("\n")  # Only JSON can hold to this schema.
        else:
            body = lark.members([(_parameter(lark, one), one.required) for one in members])
        return f"{lark.text(head)} {body} {lark.text(tail)}"


def _can_be_bare(schema: Json, member: Member) -> bool:
    types = types_of(schema, member.name)
    if member.strings:
        return not any(_VALUE_END in string + _VALUE_END[:-1] for string in member.strings)
    return bool(member.any_string or (types and "string" not in types))


def _parameter(lark: Lark, member: Member) -> str:
    head, tail = f"<parameter={member.name}>\n", _VALUE_END
    if member.any_string:
        value = lark.through(tail)
    elif member.strings:
        value = lark.either(lark.spelt(string + tail) for string in member.strings)
    elif member.rules == {"type": "boolean"}:
        value = lark.either(lark.text(word + tail) for word in ("true", "false", "True", "False"))
    else:
        value = f"{lark.json(member.schema)} {lark.text(tail)}"
    return f"{lark.text(head)} {value}"


def _value(text: str) -> Any:
    """Templates print some values as JSON, and others as Python does."""
    try:
        return load_json(text)
    except ValueError:
        try:
            return load_json(json.dumps(ast.literal_eval(text.strip())))
        except (TypeError, SyntaxError, RecursionError, MemoryError) as error:
            raise ValueError(f"no value: {error}") from None


def _typed(text: str, types: set[str]) -> Any:
    if types == {"string"}:
        return text
    try:
        value = _value(text)
    except ValueError:
        return text
    fits = _TYPES.get(type(value), set())
    return value if fits & types or (fits and "string" not in types) else text
