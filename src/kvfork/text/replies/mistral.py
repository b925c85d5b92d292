"""Mistral's three generations of calls. Each is read on any of their templates.

[TOOL_CALLS][{"name": "add", "arguments": {"a": 1}, "id": "a1b2c3d4e"}]
[TOOL_CALLS]add[CALL_ID]a1b2c3d4e[ARGS]{"a": 1}
[THINK]…[/THINK][TOOL_CALLS]add[ARGS]{"a": 1}
"""

import hashlib
import re
from collections import deque
from typing import Any
from uuid import uuid4

from kvfork.text.replies.calls import Calls
from kvfork.text.replies.cursor import Wait
from kvfork.text.replies.format import THINK, Apply, Markers, ReplyFormat
from kvfork.text.replies.json_calls import fields_of, read_arguments, read_list, read_object
from kvfork.text.replies.json_lists import JsonList
from kvfork.text.replies.lark import Lark
from kvfork.text.tools import Json

ARGS, CALL_ID = "[ARGS]", "[CALL_ID]"
THOUGHT = Markers("[THINK]", "[/THINK]")
_ID = "[a-zA-Z0-9]{9}"
_NAME = re.compile(r"[^\[{\n]*")
_CALLS_END = re.compile(r'"\}(, "id": "\w+")?(\}\s*\])?')


class Mistral(ReplyFormat):
    call = Markers("[TOOL_CALLS]", "")
    tokens = (call.open, ARGS, CALL_ID, *THOUGHT, *THINK)
    after_reasoning = between_calls = ""
    not_in_names = "["
    results_need_calls = True

    @property
    def reasoning(self) -> Markers | None:
        # The last generation has these tokens, even where its template does not name them.
        latest = ARGS in self.template and CALL_ID not in self.template
        return THOUGHT if latest or THOUGHT.open in self.template else super().reasoning

    def read_calls(self, calls: Calls, opening: str) -> Wait[None]:
        text = calls.text
        yield from text.space()
        if (yield from text.peek("[", "{")):
            yield from read_list(calls, read_object, self.call)
            return
        yield from calls.read_name(_NAME, ARGS, CALL_ID, "{")
        if (yield from text.skip(CALL_ID)):
            yield from text.run(_NAME, 64)
        yield from text.skip(ARGS)
        yield from read_arguments(calls)
        calls.end()

    def call_rule(self, lark: Lark, name: str, schema: Json) -> str:
        identifier = f"({lark.text(CALL_ID)} /{_ID}/)?" if CALL_ID in self.template else ""
        return f"{lark.spelt(name)} {identifier} {lark.text(ARGS)} {lark.json(schema)}"

    def adapt(self, message: Json) -> Json:
        message = super().adapt(message)
        if message["content"] or "tool_calls" in message:
            return message
        return message | {"content": " "}  # Its templates refuse a turn with nothing in it.

    def _with_thought(self, content: str, thought: str) -> str:
        if self.reasoning != THOUGHT:
            return super()._with_thought(content, thought)
        return thought.join(THOUGHT) + content

    def render(self, messages: list[Json], tools: Any, apply: Apply) -> str:
        """Older templates leave out the text before calls, and refuse it as a turn of its own."""
        mark, messages = uuid4().hex, _with_short_ids(messages)
        marked = list(messages)
        for index, message in enumerate(messages):
            if message["content"] and "tool_calls" in message:
                first, *rest = message["tool_calls"]
                function = fields_of(first) | {"name": f"{mark}{index}:{first['function']['name']}"}
                calls = [first | {"function": function}, *rest]
                marked[index] = message | {"content": "", "tool_calls": calls}
        text = re.sub(
            rf'(\[TOOL_CALLS\](?: ?\[\{{"name": ")?){mark}(\d+):',
            lambda found: messages[int(found[2])]["content"] + found[1],
            apply(marked),
        )
        return apply(messages) if mark in text else text

    def after_calls(self, text: str) -> str:
        return text[end.end() :] if (end := _CALLS_END.match(text)) else text


class MistralList(JsonList, Mistral):
    read_calls = Mistral.read_calls
    not_in_names = ""

    def _last_fields_rule(self, lark: Lark) -> str:
        field = lark.text(', "id": "')
        return rf'({field} /{_ID}/ "\"")? "}}"'


def _with_short_ids(messages: list[Json]) -> list[Json]:
    """Its templates take only nine letters and digits. A result with no id is the next call's."""
    changed, waiting = [], deque[str]()
    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = deque(_short(call.get("id") or place) for place, call in enumerate(calls))
            calls = [call | {"id": short} for call, short in zip(calls, waiting, strict=True)]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            following = waiting.popleft() if waiting else None
            message = message | {"tool_call_id": _short(message.get("tool_call_id") or following)}
        changed.append(message)
    return changed


def _short(given: object) -> str:
    if isinstance(given, str) and re.fullmatch(_ID, given):
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]
