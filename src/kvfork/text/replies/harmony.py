"""gpt-oss, whose reply is a row of messages. Each one's header says what it is.

<|channel|>analysis<|message|>…<|end|>
<|start|>assistant to=functions.add<|channel|>commentary json<|message|>{"a": 1}<|call|>
"""

import re
from itertools import zip_longest
from typing import Any

from kvfork.text.replies.calls import Calls
from kvfork.text.replies.cursor import Wait
from kvfork.text.replies.format import Apply, Markers, ReplyFormat, Stage
from kvfork.text.replies.lark import ANY_TEXT, Lark
from kvfork.text.replies.values import JSON
from kvfork.text.tools import Json, ToolUse

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
ENDS = (END, "<|call|>", "<|return|>")
ANALYSIS = f"{CHANNEL}analysis"
CONSTRAIN = "<|constrain|>"
RECIPIENT = " to="
_FUNCTION = re.compile(r" to=functions\.([^<]+)")


class Harmony(ReplyFormat):
    call = Markers(RECIPIENT, ENDS[1])
    tokens = (START, CHANNEL, MESSAGE, CONSTRAIN, *ENDS)
    takes_data = results_need_calls = pairs_results = True

    @property
    def reasoning(self) -> Markers:
        return Markers(ANALYSIS + MESSAGE, END)

    def read_calls(self, calls: Calls, opening: str) -> Wait[None]:
        """The `opening` is a message's header, where the recipient may follow the channel."""
        function = _FUNCTION.search(opening)
        rest = f"{function[1]} " if function else ""  # A name may hold spaces, as may what follows.
        names = (name for name in calls.tools if rest.startswith((f"{name} ", f"{name}\n")))
        calls.begin(max(names, key=len, default=None))
        yield from calls.read_arguments(JSON)
        yield from calls.text.close(*ENDS)
        calls.end()

    def call_rule(self, lark: Lark, name: str, schema: Json) -> str:
        to, channel = f"{RECIPIENT}functions.{name}", f"{CHANNEL}commentary"
        headers = f"{to}{channel} json{MESSAGE}", f"{channel}{to} {CONSTRAIN}json{MESSAGE}"
        header = lark.either(map(lark.text, headers))
        return f"{header} {lark.json(schema)} {lark.text(self.call.close)}"

    def reply_rule(
        self, lark: Lark, stage: Stage, use: ToolUse, call: str | None, answer: str | None
    ) -> str:
        if stage == "answer":
            if use.required:
                raise ValueError("tool_choice: this model cannot go on from an answer to a call")
            return answer or _unended(lark)
        final = f"{lark.text(f'{CHANNEL}final{MESSAGE}')} {answer or _unended(lark)}"
        ways = [*([call] if call else []), *([] if use.required else [final])]
        reasoning = lark.up_to(END, _unended(lark))
        thought = f"{lark.text(ANALYSIS + MESSAGE)} {reasoning} {lark.text(f'{START}assistant')}"
        return f"({thought})? {lark.either(ways)}"

    def adapt(self, message: Json) -> Json:
        # Before a call the template has one place for text, and refuses a message with two.
        if "tool_calls" in message and message["content"] and message.get("reasoning_content"):
            thought = f"{message['reasoning_content']}\n{message['content']}"
            return message | {"content": "", "reasoning_content": thought}
        return message

    def render(self, messages: list[Json], tools: Any, apply: Apply) -> str:
        """The template shows only a message's first call, and names a result by the last call."""
        turns: list[list[Json]] = []
        for message in messages:
            if message["role"] == "tool" and turns:
                turns[-1].append(message)
            else:
                turns.append([message])
        return apply([message for turn in turns for message in _paired(*turn)])

    def stage(self, prompt: str, begun: str | None) -> Stage:
        return "start" if begun is None else "answer"


def _paired(message: Json, *results: Json) -> list[Json]:
    if len(calls := message.get("tool_calls", ())) < 2:
        return [message, *results]
    places = {str(call["id"]): place for place, call in enumerate(calls) if call.get("id")}
    ordered = sorted(results, key=lambda one: places.get(str(one.get("tool_call_id")), len(calls)))
    bare = {"role": message["role"], "content": ""}
    said = [
        (bare if place else message) | {"tool_calls": [call]} for place, call in enumerate(calls)
    ]
    return [one for pair in zip_longest(said, ordered) for one in pair if one]


def _unended(lark: Lark) -> str:
    """Text that spells no end of a message, after which a header of its own would be read."""
    text = ANY_TEXT
    for marker in ENDS:
        text = lark.without(marker, text)
    return text
