"""Stop strings in a chat's reply, which count in its content and not in its reasoning or calls."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from kvfork.text.reader import ChatPrompt
from kvfork.text.replies.choice import parser_of
from kvfork.text.stops import StopFinder, StopStrings


@dataclass(frozen=True)
class ReplyStops:
    """Those of all samples of a prompt."""

    prompt: ChatPrompt
    in_content: StopStrings
    anywhere: StopStrings

    @classmethod
    def of(cls, prompt: ChatPrompt, strings: Sequence[str]) -> "ReplyStops | None":
        """None if they count as in any other text."""
        form, use = prompt.form, prompt.use
        if prompt.stops_anywhere or use.required or use.or_grammar:
            return None
        if not (use.tools or form.reasoning):
            return None
        # Whoever names a marker wants to stop at it, but a strict call may spell one in a string.
        markers = () if use.enforced else (*form.tokens, *form.call, *(form.reasoning or ()))
        marked = {one for one in strings if any(m and m.strip() in one for m in markers)}
        return cls(prompt, StopStrings(set(strings) - marked), StopStrings(marked))


class ReplyStopFinder:
    """A `StopFinder` that reads the reply as it goes.

    The parser's positions count markers that are special tokens, which the sample's text lacks.
    """

    def __init__(self, stops: ReplyStops, include: bool) -> None:
        prompt = stops.prompt
        self._strings, self._include = stops.in_content, include
        self._anywhere = StopFinder(stops.anywhere, include)
        self._hidden = prompt.hidden_markers
        self._parser = parser_of(prompt.form, prompt.use, prompt.stage, lambda *_: "")
        self._parser.push(prompt.said)
        self._parser.watch = self._look
        # What the parser has read and the text lacks: its start and end, and its place in the text.
        self._gaps = [(0, len(prompt.said), 0)]
        self._length = self._given = 0  # Of the text, and of the part that was certain.
        self._waiting: list[str] = []  # The text after that.
        self._tail, self._tail_end = "", 0  # Of the content, where it may start a stop string.
        self._may_stop = False
        self._found: tuple[int, str] | None = None

    @property
    def held(self) -> str:
        return "".join([*self._waiting, self._anywhere.held])

    def push(
        self, token: int, new: str, may_stop: bool, reason: str | None
    ) -> tuple[str, str | None]:
        if marker := self._hidden.get(token, ""):
            _, end, place = self._gaps[-1]
            start = end + self._length - place
            self._gaps.append((start, start + len(marker), self._length))
        self._length, self._may_stop = self._length + len(new), may_stop
        self._parser.push(marker + new, ended=bool(reason), cut_off=reason != "stop")
        text, stop = self._anywhere.push(token, new, may_stop, reason)
        self._waiting.append(text)
        if self._found:
            end, held = self._place(self._found[0]), self.held
            if not stop or end <= len(held):
                return held[:end], self._found[1]
        if stop or reason:
            return self.held, stop
        if (settled := self._parser.settled) == self._tail_end:
            settled -= len(self._tail)
        if not (count := self._place(settled)):
            return "", None
        text = "".join(self._waiting)
        text, self._waiting = text[:count], [text[count:]]
        self._given += len(text)
        return text, None

    def _look(self, start: int, content: str) -> None:
        tail = self._tail if start == self._tail_end else ""
        text = tail + content
        if self._may_stop and not self._found and (found := self._strings.find(text, len(tail))):
            at, stop = found
            self._found = start - len(tail) + at + len(stop) * self._include, stop
        self._tail, self._tail_end = text[self._strings.safe_length(text) :], start + len(content)

    def _place(self, position: int) -> int:
        """Of one of the parser's positions, in the text that is held."""
        _, end, place = self._gaps[bisect_right(self._gaps, position, key=lambda gap: gap[0]) - 1]
        return max(0, place + max(0, position - end) - self._given)
