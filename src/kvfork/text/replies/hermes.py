"""Qwen2.5, Qwen3 and SmolLM3, and any model with no format of its own.

<tool_call>
{"name": "add", "arguments": {"a": 1}}
</tool_call>
"""

import json
from collections.abc import Mapping

from kvfork.text.replies.format import THINK, Markers, ReplyFormat, ToolCall, checked_call
from kvfork.text.replies.lark import Lark
from kvfork.text.tools import Json, Tool, load_json


class Hermes(ReplyFormat):
    call = Markers("<tool_call>", "</tool_call>")
    tokens = (*call, *THINK)

    def read_call(self, text: str, tools: Mapping[str, Tool]) -> ToolCall:
        return read_json_call(text, tools)

    def call_rule(self, lark: Lark, name: str, schema: Json) -> str:
        head, tail = f'\n{{"name": "{name}", "arguments": ', f"}}\n{self.call.close}"
        return f"{lark.text(head)} {lark.json(schema)} {lark.text(tail)}"

    def adapt(self, message: Json) -> Json:
        if "tool_calls" in message and "tool_calls" not in self.template:
            parts = [message["content"], *(self._written(c) for c in message["tool_calls"])]
            message = message | {"content": "\n".join(filter(None, parts))}
        return super().adapt(message)

    def _written(self, call: Json) -> str:
        fields = {name: call["function"][name] for name in ("name", "arguments")}
        return f"{self.call.open}\n{json.dumps(fields, ensure_ascii=False)}\n{self.call.close}"


def read_json_call(text: str, tools: Mapping[str, Tool]) -> ToolCall:
    call = load_json(text)
    if not isinstance(call, dict) or call.keys() - {"type", "name", "arguments", "parameters"}:
        raise ValueError("not a call")
    arguments = call.get("arguments", call.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = load_json(arguments)
    return checked_call(call.get("name"), arguments, tools)
