"""GLM-4.7. Its forerunners put each tag on a line of its own.

<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>
"""

import re

from kvfork.text.replies.calls import Calls
from kvfork.text.replies.cursor import Cursor, Wait
from kvfork.text.replies.format import THINK, Markers
from kvfork.text.replies.lark import Lark
from kvfork.text.replies.tagged import Tagged
from kvfork.text.tools import Json

_VALUE = Markers("<arg_value>", "</arg_value>")
_NAME = re.compile(r"[^<{\n]*")


class Glm(Tagged):
    call = Markers("<tool_call>", "</tool_call>")
    key = Markers("<arg_key>", "</arg_key>")
    value = _VALUE
    value_ends = (_VALUE.close,)
    after_values = (call.close,)
    tokens = (*call, *THINK, *key, *_VALUE)
    after_reasoning = between_calls = ""

    def read_calls(self, calls: Calls, opening: str) -> Wait[None]:
        yield from calls.text.skip("\n")
        yield from calls.read_name(_NAME, *"<{\n")
        yield from self._read_arguments(calls)
        yield from calls.text.close(self.call.close)
        calls.end()

    def _open_value(self, text: Cursor) -> Wait[str]:
        return text.expect(_VALUE.open)

    def call_rule(self, lark: Lark, name: str, schema: Json) -> str:
        body = self._arguments_rule(lark, schema, self.between_calls)
        return f"{lark.spelt(name + self.between_calls)} {body} {lark.text(self.call.close)}"


class GlmInLines(Glm):
    value = Markers(f"\n{_VALUE.open}", f"{_VALUE.close}\n")
    before_reasoning = after_reasoning = between_calls = "\n"
