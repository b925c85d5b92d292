"""Reasoning between two markers, and then content, in which other markers open calls."""

import re

from kvfork.text.replies.calls import Calls, Identify
from kvfork.text.replies.cursor import Wait
from kvfork.text.replies.events import Reasoning
from kvfork.text.replies.format import Markers, ReplyFormat, Stage
from kvfork.text.replies.parser import Parser
from kvfork.text.tools import ToolUse


class TagParser(Parser):
    def __init__(self, form: ReplyFormat, use: ToolUse, stage: Stage, identify: Identify) -> None:
        super().__init__(form, use, stage, identify)
        self._thought = form.reasoning or Markers("", "")
        self._padding = re.compile(f"[{form.padding}]*")
        # Space is held back, since beside a marker it belongs to the format.
        self._space: list[str] = []
        self._thought_space: list[str] = []
        self._said = False
        # A grammar knows only the one opening, and has not checked what follows another.
        self._openings = (form.call.open, *(() if use.exact else form.other_openings))
        self._openings *= bool(use.tools)

    def _read(self, stage: Stage) -> Wait[None]:
        text, use = self._text, self._use
        if stage == "start":
            self._undecided = 0
            stage = "reasoning" if (yield from text.skip_spaced(self._thought.open)) else "answer"
            self._undecided = None
        if stage == "reasoning":
            yield from self._reasoning()
        if use.or_grammar and not (yield from text.peek(*self._openings)):
            yield from self._rest()
        elif use.tools and self._form.bare_opening:
            yield from self._calls_or_content(self._form.bare_opening)
        else:
            yield from self._answer()

    def _reasoning(self) -> Wait[None]:
        text, closing = self._text, self._thought.close
        markers = (closing, *(() if self._use.exact else self._openings[:1]))
        yield from text.run(self._padding)
        while (marker := (yield from text.until(markers, self._think))) not in (closing, ""):
            # They are calls only if they end the reply, so none is shown before that.
            calls, start = Calls(text, self._use, self._identify), text.position
            if (yield from self._attempt(self._last_calls(calls, marker), calls)):
                self._calls.events += calls.events
                self._calls.count += calls.count
            else:
                text.back_to(start)
                self._think(marker)
        self._thought_space = []
        yield from text.run(self._padding)

    def _last_calls(self, calls: Calls, opening: str) -> Wait[None]:
        while opening:
            yield from self._form.read_calls(calls, opening)
            opening = yield from self._text.skip_spaced(*self._openings)
        yield from self._text.skip_spaced(self._thought.close)
        yield from self._text.close()

    def _think(self, text: str) -> None:
        if kept := text.rstrip(self._form.padding):
            self._emit(Reasoning, "".join([*self._thought_space, kept]))
            self._thought_space = []
        self._thought_space.append(text[len(kept) :])

    def _calls_or_content(self, bare: str) -> Wait[None]:
        text, calls = self._text, self._calls
        start = self._undecided = text.position
        opening = yield from text.skip_spaced(*self._openings)
        yield from text.space()
        if opening or text.is_at(bare):
            yield from self._attempt(self._form.read_calls(calls, opening), calls)
        if not calls.count:
            text.back_to(start)
        yield from self._rest()

    def _answer(self) -> Wait[None]:
        text, form = self._text, self._form
        say = self._say if self._openings else self._content
        again = form.reasons_again if self._thought.open and not self._use.exact else ()
        markers = (*self._openings, *again, *(() if self._use.or_grammar else form.ignored))
        while marker := (yield from text.until(markers, say)):
            if marker in self._openings:
                yield from self._call(marker)
                continue
            self.settled, self._undecided = text.position, None
            if marker in again:
                yield from text.skip(self._thought.open.removeprefix(marker).rstrip())
                yield from self._reasoning()
        if not self._calls.count:
            self._content("".join(self._space))

    def _call(self, opening: str) -> Wait[None]:
        text, calls, start = self._text, self._calls, self._text.position
        if self._undecided is None:
            self._undecided = start - len(opening)
        if (yield from self._attempt(self._form.read_calls(calls, opening), calls)):
            return
        if text.position == start:
            self._say(opening)
        else:
            self.settled = max(self.settled, text.position)
        if self._use.exact:  # It was cut off, and one of its strings may spell a call.
            yield from text.until((), self._say)

    def _say(self, text: str) -> None:
        kept = text.rstrip()
        space = text[len(kept) :]
        if kept:
            kept = "".join([*self._space, kept])
            self._content(
                kept.lstrip() if self._calls.count and not self._said else kept, len(space)
            )
            self._space, self._said, self._undecided = [], True, None
        if space:
            self._space.append(space)
            if self._undecided is None:
                self._undecided = self._text.position - len(space)
