"""DeepSeek-R1's distillations into Llama and Qwen. Between CALLS, each call is between CALL:

function{SEPARATOR}add
```json
{"a": 1}
```
"""

import re

from kvfork.text.replies.calls import Calls
from kvfork.text.replies.cursor import Wait
from kvfork.text.replies.format import THINK, Markers, ReplyFormat
from kvfork.text.replies.hermes import Hermes
from kvfork.text.replies.lark import Lark
from kvfork.text.replies.strings import dumped
from kvfork.text.replies.values import JSON
from kvfork.text.tools import Json


def _marker(words: str) -> str:
    """Its bars are full-width ones, and its spaces are SentencePiece's."""
    return f"<\uff5c{words.replace(' ', '▁')}\uff5c>"


CALLS = Markers(_marker("tool calls begin"), _marker("tool calls end"))
CALL = Markers(_marker("tool call begin"), _marker("tool call end"))
SEPARATOR = _marker("tool sep")
FENCE = Markers("```json", "```")
_NAME = re.compile(r"[^\n<]*")


class DeepSeek(ReplyFormat):
    call = CALLS
    # Its template shows no tools, so they are described by hand, and often with this.
    other_openings = (Hermes.call.open,)
    tokens = (*CALLS, *CALL, SEPARATOR, *THINK, *Hermes.call)

    def read_calls(self, calls: Calls, opening: str) -> Wait[None]:
        if opening == Hermes.call.open:
            yield from Hermes(self.template).read_calls(calls, opening)
            return
        text = calls.text
        more = yield from text.expect(CALL.open)
        while more:
            yield from text.expect(f"function{SEPARATOR}")
            yield from calls.read_name(_NAME, "\n")
            yield from text.expect(FENCE.open)
            yield from calls.read_arguments(JSON)
            yield from text.expect(FENCE.close)
            yield from text.close(CALL.close)
            calls.end()
            more = yield from text.skip_spaced(CALL.open)
        yield from text.skip_spaced(CALLS.close)

    def call_rule(self, lark: Lark, name: str, schema: Json) -> str:
        head, tail = _around(name)
        return f"{lark.text(head)} {lark.json(schema)} {lark.text(tail)}"

    def _calls_rule(self, lark: Lark, call: str, parallel: bool) -> str:
        return f"{lark.listed(call, self.between_calls, parallel)} {lark.text(CALLS.close)}"

    def _shows(self, calls: list[Json]) -> bool:
        """Its templates lose the text beside calls, or the calls, or the last marker."""
        return False

    def _with_calls(self, content: str, calls: list[Json]) -> str:
        functions = (call["function"] for call in calls)
        written = (dumped(one["arguments"]).join(_around(one["name"])) for one in functions)
        return content + self.between_calls.join(written).join(CALLS)


def _around(name: str) -> Markers:
    head = f"{CALL.open}function{SEPARATOR}{name}\n{FENCE.open}\n"
    return Markers(head, f"\n{FENCE.close}{CALL.close}")
