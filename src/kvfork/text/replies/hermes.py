"""Qwen2.5, Qwen3, SmolLM3 and Granite 4.0, and any model with no format of its own.

<tool_call>
{"name": "add", "arguments": {"a": 1}}
</tool_call>
"""

from kvfork.text.replies.calls import Calls
from kvfork.text.replies.cursor import Wait
from kvfork.text.replies.format import THINK, Markers, ReplyFormat
from kvfork.text.replies.json_calls import fields_of, read_object
from kvfork.text.replies.lark import Lark
from kvfork.text.replies.strings import dumped
from kvfork.text.tools import Json


class Hermes(ReplyFormat):
    call = Markers("<tool_call>", "</tool_call>")
    tokens = (*call, *THINK)

    def read_calls(self, calls: Calls, opening: str) -> Wait[None]:
        yield from read_object(calls)
        yield from calls.text.close(self.call.close)
        calls.end()

    def call_rule(self, lark: Lark, name: str, schema: Json) -> str:
        head, tail = f'\n{{"name": "{name}", "arguments": ', f"}}\n{self.call.close}"
        return f"{lark.text(head)} {lark.json(schema)} {lark.text(tail)}"

    def _with_calls(self, content: str, calls: list[Json]) -> str:
        written = (f"\n{dumped(fields_of(call))}\n".join(self.call) for call in calls)
        return "\n".join(filter(None, [content, *written]))
