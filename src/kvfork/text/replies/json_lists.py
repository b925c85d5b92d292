"""Granite 3 and Phi-4-mini, whose calls are one JSON list.

<|tool_call|>[{"name": "add", "arguments": {"a": 1}}]
"""

from typing import Any, ClassVar

from kvfork.text.replies.calls import Calls
from kvfork.text.replies.cursor import Wait
from kvfork.text.replies.format import THINK, Markers, ReplyFormat
from kvfork.text.replies.json_calls import fields_of, read_list, read_object
from kvfork.text.replies.lark import Lark
from kvfork.text.replies.strings import dumped
from kvfork.text.tools import Json


class JsonList(ReplyFormat):
    list_opening: ClassVar[str] = '" "? "["'  # In Lark.

    def read_calls(self, calls: Calls, opening: str) -> Wait[None]:
        return read_list(calls, read_object, Markers(opening, self.call.close))

    def call_rule(self, lark: Lark, name: str, schema: Json) -> str:
        head = f'{{"name": "{name}", "arguments": '
        return f"{lark.text(head)} {lark.json(schema)} {self._last_fields_rule(lark)}"

    def _last_fields_rule(self, lark: Lark) -> str:
        return lark.text("}")

    def _calls_rule(self, lark: Lark, call: str, parallel: bool) -> str:
        calls = lark.listed(call, ", ", parallel)
        return f"{self.list_opening} {calls} {lark.text(']' + self.call.close)}"

    def _with_calls(self, content: str, calls: list[Json]) -> str:
        listed = dumped(list(map(fields_of, calls)))
        return f"{content}{self.call.open.removesuffix('[')}{listed}{self.call.close}"


class Granite(JsonList):
    call = Markers("<|tool_call|>", "")
    other_openings = ("<tool_call>",)
    tokens = (call.open, *THINK)


class Granite32(Granite):
    """It introduces its reasoning and its answer in words."""

    padding = " \n"

    @property
    def reasoning(self) -> Markers:
        return Markers("Here is my thought process:", "Here is my response:")


class Granite33(Granite):
    ignored = ("<response>", "</response>")
    after_reasoning = ""

    def _with_thought(self, content: str, thought: str) -> str:
        is_call = self.call.open in content
        return thought.join(THINK) + (content if is_call else content.join(self.ignored))


class Phi(JsonList):
    call = Markers("<|tool_call|>", "<|/tool_call|>")
    other_openings = ("functools[",)
    tokens = (*call, *THINK)
    tools_field = "tools"

    def _listed(self, tool: Any) -> Any:
        return tool.get("function", tool)


class Functools(JsonList):
    """What vLLM's template asks of Phi-4-mini."""

    call = Markers("functools[", "")
    tokens = THINK
    list_opening = ""

    def _shows(self, calls: list[Json]) -> bool:
        """That template writes them otherwise than it asks for them, and not beside text."""
        return False
