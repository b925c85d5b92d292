"""Llama 3, whose call is the whole reply.

{"name": "add", "parameters": {"a": 1}}
"""

from collections.abc import Mapping

from kvfork.text.replies.format import THINK, Markers, ReplyFormat, Stage, ToolCall
from kvfork.text.replies.hermes import read_json_call
from kvfork.text.replies.lark import SPACE, Lark
from kvfork.text.tools import Json, Tool, ToolUse


class Llama(ReplyFormat):
    call = Markers("<|python_tag|>", "")  # It may leave the tag out.
    tokens = (call.open, *THINK)
    takes_data = True

    def read_call(self, text: str, tools: Mapping[str, Tool]) -> ToolCall:
        if '"parameters"' not in text and '"arguments"' not in text:
            raise ValueError("an answer in JSON, which happens to have a name")
        return read_json_call(text, tools)

    def call_rule(self, lark: Lark, name: str, schema: Json) -> str:
        head = f'{{"name": "{name}", "parameters": '
        return f"{lark.text(head)} {lark.json(schema)} {lark.text('}')}"

    def reply_rule(
        self, lark: Lark, stage: Stage, use: ToolUse, call: str | None, answer: str | None
    ) -> str:
        tag = lark.text(self.call.open)
        if answer:  # Only the tag tells a call from an answer in JSON.
            ways = [answer, *([f"{tag} {call}"] if call else [])]
        else:
            text = self._free_text(lark, stage, f"/[{SPACE}]*[^{{{SPACE}](?s:.*)/")
            text = lark.without(self.call.open, text)
            ways = [f"({tag})? {call}", *([] if use.required else [text])]
        return f"{self._reasoning_rule(lark, stage)} {lark.either(ways)}"
