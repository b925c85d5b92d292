"""A row of gpt-oss's messages."""

import re
from functools import partial

from kvfork.text.replies.cursor import Wait
from kvfork.text.replies.events import Content, Reasoning
from kvfork.text.replies.format import Stage
from kvfork.text.replies.harmony import ANALYSIS, CHANNEL, ENDS, MESSAGE, RECIPIENT, START
from kvfork.text.replies.parser import Parser

_BARE_HEADER = re.compile(r"(<\|start\|>\w*)?(<\|channel\|>\w*)?")


class HarmonyParser(Parser):
    def _read(self, stage: Stage) -> Wait[None]:
        text = self._text
        if stage != "start":
            yield from self._body("")
        while not (yield from text.at_end()):
            pieces: list[str] = []
            headed = yield from text.peek(START, CHANNEL, RECIPIENT)
            whole = not headed or (yield from text.until((MESSAGE,), pieces.append))
            header = "".join(pieces)
            if not whole:
                self._emit(Content, "" if _BARE_HEADER.fullmatch(header) else header)
            elif RECIPIENT in header:
                yield from self._call(header)
            else:
                yield from self._body(header)

    def _body(self, header: str) -> Wait[str]:
        if ANALYSIS in header:
            return self._text.until(ENDS, partial(self._emit, Reasoning))
        # An answer in a grammar is the grammar's to its end.
        return self._text.until(() if self._use.or_grammar else ENDS, self._content)

    def _call(self, header: str) -> Wait[None]:
        if (yield from self._attempt(self._form.read_calls(self._calls, header), self._calls)):
            return
        # The template refuses content that has a channel's markers.
        recipient = header.partition(RECIPIENT)[2].partition("<")[0].strip()
        self._emit(Content, f"to={recipient} ")
        yield from self._text.until(() if self._use.exact else ENDS, self._content)
