"""Llama 3, whose calls are the whole reply.

{"name": "add", "parameters": {"a": 1}}; {"name": "add", "parameters": {"a": 2}}
"""

from kvfork.text.replies.calls import Calls
from kvfork.text.replies.cursor import Wait
from kvfork.text.replies.format import THINK, Markers, ReplyFormat, Stage
from kvfork.text.replies.json_calls import read_object
from kvfork.text.replies.lark import SPACE, Lark
from kvfork.text.tools import Json, ToolUse


class Llama(ReplyFormat):
    call = Markers("<|python_tag|>", "")
    bare_opening = "{"
    tokens = (call.open, *THINK)
    takes_data = True

    def read_calls(self, calls: Calls, opening: str) -> Wait[None]:
        text, more = calls.text, True
        while more:
            yield from read_object(calls, needs_arguments=True)
            parted = yield from text.skip_spaced(";")
            yield from text.space()
            if not (more := bool(parted) and text.is_at("{")):
                yield from text.close()
            calls.end()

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
