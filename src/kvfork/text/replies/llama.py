"""Llama 3, whose calls are the whole reply.

{"name": "add", "parameters": {"a": 1}}; {"name": "add", "parameters": {"a": 2}}
"""

import re

from kvfork.text.replies.calls import Calls
from kvfork.text.replies.cursor import Wait
from kvfork.text.replies.format import THINK, Markers, ReplyFormat, Stage
from kvfork.text.replies.json_calls import read_list, read_object
from kvfork.text.replies.lark import SPACE, Lark
from kvfork.text.replies.pythonic import Pythonic, read_call
from kvfork.text.replies.strings import dumped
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

    def _shows(self, calls: list[Json]) -> bool:
        return len(calls) == 1 or "single tool-call" not in self.template

    def _with_calls(self, content: str, calls: list[Json]) -> str:
        functions = (call["function"] for call in calls)
        written = (
            dumped({"name": one["name"], "parameters": one["arguments"]}) for one in functions
        )
        return "\n".join(filter(None, [content, "; ".join(written)]))

    def call_rule(self, lark: Lark, name: str, schema: Json) -> str:
        head = f'{{"name": "{name}", "parameters": '
        return f"{lark.text(head)} {lark.json(schema)} {lark.text('}')}"

    def _calls_rule(self, lark: Lark, call: str, parallel: bool) -> str:
        return call

    def reply_rule(
        self, lark: Lark, stage: Stage, use: ToolUse, call: str | None, answer: str | None
    ) -> str:
        tag = lark.text(self.call.open)
        call = call and self._calls_rule(lark, call, use.parallel)
        if answer:  # Only the tag tells a call from an answer in JSON.
            ways = [answer, *([f"{tag} {call}"] if call else [])]
        else:
            others = re.escape(self.bare_opening) + SPACE
            text = self._free_text(lark, stage, f"/[{SPACE}]*[^{others}](?s:.*)/")
            text = lark.without(self.call.open, text)
            ways = [f"({tag})? {call}", *([] if use.required else [text])]
        return f"{self._reasoning_rule(lark, stage)} {lark.either(ways)}"


class LlamaPythonic(Pythonic, Llama):
    """Llama 3.2 and Gemma 3, on a template that asks for `[add(a=1), add(a=2)]`."""

    brackets = Markers("[", "]")
    bare_opening = brackets.open
    between_calls = ", "
    results_need_calls = True

    def read_calls(self, calls: Calls, opening: str) -> Wait[None]:
        return read_list(calls, read_call, self.call)

    def after_calls(self, text: str) -> str:
        return text[text.index(")]") + 2 :]
