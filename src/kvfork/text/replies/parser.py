"""A reply's text, as it arrives, to its reasoning, its content and its calls.

Nothing is decided until no later text could change it, so the parts do not depend on how the text
was cut. A call is held until it is whole, since one that turns out malformed is content.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from kvfork.text.replies import harmony
from kvfork.text.replies.format import ReplyFormat, Stage, ToolCall
from kvfork.text.tools import ToolUse

# A call's closing marker may stand in its strings. Trying each for ever would take cubic time,
# unless a grammar has seen to it that one of them does close the call.
_MAX_CLOSINGS = 8
_BARE_HEADER = re.compile(r"(<\|start\|>\w*)?(<\|channel\|>\w*)?")


@dataclass
class Parts:
    """What a reply has gained."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class Parser:
    """Each state is a method, which takes what it can of `_text` and says whether to go on."""

    def __init__(self, form: ReplyFormat, use: ToolUse) -> None:
        self._form = form
        self._use = use
        self._state: Callable[[], bool]
        self._text = ""
        self._parts = Parts()
        self._ended = self._cut_off = self._called = False

    def push(self, text: str, *, ended: bool = False, cut_off: bool = False) -> Parts:
        self._text += text
        self._ended, self._cut_off, self._parts = ended, cut_off, Parts()
        while self._state():
            pass
        return self._parts

    def _go(self, state: Callable[[], bool]) -> bool:
        self._state = state
        return True

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        return taken

    def _until(self, *markers: str) -> tuple[str, str | None]:
        """Take the text that is surely before any of them, and the first if it has come."""
        text = self._text
        if found := [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]:
            at, marker = min(found)
            return self._take(at), self._take(len(marker))
        starts = range(max(0, len(text) - max(map(len, markers))), len(text))
        held = (at for at in starts if self._may_become(text[at:], markers))
        return self._take(next(held, len(text))), None

    def _may_become(self, text: str, markers: Iterable[str]) -> bool:
        return not self._ended and any(m.startswith(text) and m != text for m in markers)

    def _call(self, text: str) -> bool:
        """Whether it is one."""
        read = self._form.read_exact_call if self._use.exact else self._form.read_call
        try:
            call = read(text, self._use.tools)
        except ValueError:
            return False
        if self._use.parallel or not self._called:
            self._parts.calls.append(call)
        self._called = True
        return True


class TagParser(Parser):
    """Reasoning between two markers, and then content, with calls between two others."""

    def __init__(self, form: ReplyFormat, use: ToolUse, stage: Stage) -> None:
        super().__init__(form, use)
        self._space = ""  # Held back: beside a marker it belongs to the format.
        self._said = False
        self._tried: list[int] = []  # Where closing markers are that did not end the call.
        self._opening, self._closing = form.reasoning or ("", "")
        states = {"start": self._start, "reasoning": self._open_reasoning, "answer": self._answer}
        self._state = states[stage]

    def _start(self) -> bool:
        text = self._text.lstrip()
        if text.startswith(self._opening):
            self._text = text.removeprefix(self._opening)
            return self._go(self._open_reasoning)
        return not self._may_become(text, [self._opening]) and self._go(self._answer)

    def _open_reasoning(self) -> bool:
        self._text = self._text.lstrip("\n")
        return bool(self._text) and self._go(self._reasoning)

    def _reasoning(self) -> bool:
        text, closed = self._until(self._closing)
        text = self._space + text
        kept = text.rstrip("\n")
        self._parts.reasoning += kept
        self._space = "" if closed else text[len(kept) :]
        return bool(closed) and self._go(self._after_reasoning)

    def _after_reasoning(self) -> bool:
        self._text = self._text.lstrip("\n")
        return bool(self._text) and self._go(self._answer)

    def _answer(self) -> bool:
        if not self._use.tools:
            return self._go(self._rest)
        if self._use.or_grammar and not self._text.startswith(opening := self._form.call.open):
            return not self._may_become(self._text, [opening]) and self._go(self._rest)
        return self._go(self._content if self._form.call.close else self._whole_call)

    def _rest(self) -> bool:
        self._parts.content += self._take(len(self._text))
        return False

    def _whole_call(self) -> bool:
        tag, text = self._form.call.open, self._text.lstrip()
        if self._may_become(text, [tag]) or (text.startswith((tag, "{")) and not self._ended):
            return False
        if not self._cut_off and self._call(text.removeprefix(tag)):
            self._text = ""
        return self._go(self._rest)

    def _content(self) -> bool:
        text, opened = self._until(self._form.call.open)
        self._say(text)
        if self._ended and not opened and not self._called:
            self._parts.content += self._space
        self._tried = []
        return bool(opened) and self._go(self._in_call)

    def _in_call(self) -> bool:
        opening, closing = self._form.call
        while self._use.exact or len(self._tried) < _MAX_CLOSINGS:
            at = self._text.find(closing, self._tried[-1] + 1 if self._tried else 0)
            if at < 0 and not self._ended:
                return False
            if at < 0:  # The marker may have been the stop string.
                if not self._cut_off and self._call(self._text):
                    self._text = ""
                    return False
                break
            if self._call(self._text[:at]):
                self._take(at + len(closing))
                return self._go(self._content)
            self._tried.append(at)
        # What is left of an exact call that was cut off may spell a call in one of its strings.
        self._say(opening + self._take(len(self._text) * self._use.exact))
        return self._go(self._content)

    def _say(self, text: str) -> None:
        text = self._space + text
        kept = text.rstrip()
        self._space = text[len(kept) :]
        self._parts.content += kept.lstrip() if self._called and not self._said else kept
        self._said = self._said or bool(kept)


class HarmonyParser(Parser):
    def __init__(self, form: ReplyFormat, use: ToolUse, stage: Stage) -> None:
        super().__init__(form, use)
        self._header = ""
        self._state = self._start if stage == "start" else self._body

    def _start(self) -> bool:
        openings = harmony.START, harmony.CHANNEL, harmony.RECIPIENT
        self._header = ""
        if self._text.startswith(openings):
            return self._go(self._in_header)
        return (
            bool(self._text) and not self._may_become(self._text, openings) and self._go(self._body)
        )

    def _in_header(self) -> bool:
        text, closed = self._until(harmony.MESSAGE)
        self._header += text
        if closed:
            self._header += closed
            return self._go(self._in_call if harmony.RECIPIENT in self._header else self._body)
        if self._ended and not _BARE_HEADER.fullmatch(self._header):
            self._parts.content += self._header
        return False

    def _body(self) -> bool:
        if self._use.or_grammar and harmony.ANALYSIS not in self._header:
            self._parts.content += self._take(len(self._text))  # It is the grammar's, to its end.
            return False
        text, closed = self._until(*harmony.ENDS)
        if harmony.ANALYSIS in self._header:
            self._parts.reasoning += text
        else:
            self._parts.content += text
        return bool(closed) and self._go(self._start)

    def _in_call(self) -> bool:
        text, closed = self._until(*harmony.ENDS)
        self._header += text
        if not (closed or self._ended):
            return False
        if not ((closed or not self._cut_off) and self._call(self._header)):
            if closed and self._use.exact:  # The marker is spelt in one of its strings.
                self._header += closed
                return True
            # The template refuses content that has a channel's markers.
            header, _, body = self._header.partition(harmony.MESSAGE)
            recipient = header.partition(harmony.RECIPIENT)[2].partition("<")[0].strip()
            self._parts.content += f"to={recipient} {body}"
        return bool(closed) and self._go(self._start)


def parser_of(form: ReplyFormat, use: ToolUse, stage: Stage) -> Parser:
    return (HarmonyParser if isinstance(form, harmony.Harmony) else TagParser)(form, use, stage)
