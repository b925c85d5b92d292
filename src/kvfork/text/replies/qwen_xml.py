"""Qwen3.5 and Qwen3-Coder, and also LFM3 and Granite 4.2.

<tool_call>
<function=add>
<parameter=a>
1
</parameter>
</function>
</tool_call>
"""

import re

from kvfork.text.replies.calls import Calls
from kvfork.text.replies.cursor import Cursor, Wait
from kvfork.text.replies.format import THINK, Markers
from kvfork.text.replies.lark import Lark
from kvfork.text.replies.tagged import Tagged
from kvfork.text.tools import Json

_FUNCTION = Markers("<function=", "</function>")
_NAME = re.compile(r"[^>\n]*")


class QwenXml(Tagged):
    call = Markers("<tool_call>", "</tool_call>")
    other_openings = (_FUNCTION.open,)
    key = Markers("<parameter=", ">")
    value = Markers("\n", "\n</parameter>\n")
    value_ends = ("\n</parameter>", "</parameter>")
    after_values = (_FUNCTION.close, call.close)
    tokens = (*call, *THINK, *_FUNCTION, key.open, "</parameter>")

    def read_calls(self, calls: Calls, opening: str) -> Wait[None]:
        text = calls.text
        if opening != _FUNCTION.open:
            yield from text.expect(_FUNCTION.open)
        yield from calls.read_name(_NAME, ">")
        text.take(1)
        yield from self._read_arguments(calls)
        yield from text.expect(_FUNCTION.close)
        start = text.position
        yield from text.space()
        if not (yield from text.skip(self.call.close)):  # Models leave either marker out.
            if text.cut_off and text.is_within(self.call.close):
                raise ValueError("cut off")
            text.back_to(start)
        calls.end()

    def _open_value(self, text: Cursor) -> Wait[str]:
        return text.skip("\n")

    def call_rule(self, lark: Lark, name: str, schema: Json) -> str:
        head, tail = f"\n<function={name}>\n", f"</function>\n{self.call.close}"
        body = self._arguments_rule(lark, schema, "\n")
        return f"{lark.text(head)} {body} {lark.text(tail)}"
