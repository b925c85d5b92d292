"""What a family's way of writing a reply has to supply."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from kvfork.text.replies.calls import Calls
from kvfork.text.replies.cursor import Wait
from kvfork.text.replies.lark import ANY_TEXT, Lark
from kvfork.text.replies.strings import dumped
from kvfork.text.tools import Json, ToolUse, described

# Where a prompt leaves the reply: free to think first, within the reasoning, or past it.
Stage = Literal["start", "reasoning", "answer"]
Apply = Callable[[list[Json]], str]  # The chat template.


class Markers(NamedTuple):
    open: str
    close: str


THINK = Markers("<think>", "</think>")
_TOOLS_VARIABLE = re.compile(r"\b(?:if|and|in) tools\b")
_INSTRUCTIONS = "You are a helpful assistant with some tools."


@dataclass(frozen=True)
class ReplyFormat(ABC):
    template: str  # Its source.

    call: ClassVar[Markers]
    tokens: ClassVar[tuple[str, ...]]  # The parts of its markers that a tokenizer may have added.

    # How a reply is read.
    other_openings: ClassVar[tuple[str, ...]] = ()  # Of a call, which models write as well.
    bare_opening: ClassVar[str] = ""  # Calls are the whole reply, and may open with just this.
    reasons_again: ClassVar[tuple[str, ...]] = ()  # What opens more reasoning, within the answer.
    ignored: ClassVar[tuple[str, ...]] = ()  # Markers that are no part of the answer.
    padding: ClassVar[str] = "\n"  # Characters that are dropped beside the reasoning's markers.
    not_in_names: ClassVar[str] = ""  # Characters that would end a bare name.

    # The space that a grammar writes.
    before_reasoning: ClassVar[str] = ""
    after_reasoning: ClassVar[str] = "\n\n"
    between_calls: ClassVar[str] = "\n"

    # What its templates want.
    takes_data: ClassVar[bool] = False  # They spell out a tool's result that is no text.
    results_need_calls: ClassVar[bool] = False  # They show one only after a message with calls.
    pairs_results: ClassVar[bool] = False  # They want each call right before its result.
    tools_field: ClassVar[str] = ""  # Of the system message, where some of them look for tools.

    @property
    def reasoning(self) -> Markers | None:
        return THINK if THINK.open in self.template or THINK.close in self.template else None

    def check(self, names: Iterable[str]) -> None:
        """That calls of these tools could be read."""
        for name in names if self.not_in_names else ():
            if name != name.strip() or not set(name).isdisjoint(self.not_in_names):
                raise ValueError(f"tools: this model's calls could not spell the name {name!r}")

    @abstractmethod
    def read_calls(self, calls: Calls, opening: str) -> Wait[None]:
        """Those that follow one opening marker. A malformed one is a `ValueError`."""

    @abstractmethod
    def call_rule(self, lark: Lark, name: str, schema: Json) -> str:
        """A call of this tool, as `_calls_rule` repeats it. Mostly all but its opening marker."""

    def reply_rule(
        self, lark: Lark, stage: Stage, use: ToolUse, call: str | None, answer: str | None
    ) -> str:
        """With no `answer`, any text may stand before the calls, or in their place."""
        if not call:
            return f"{self._reasoning_rule(lark, stage)} {answer}"
        call = self._calls_rule(lark, call, use.parallel)
        ways = [f"{lark.text(self.call.open)} {call}", *([answer] if answer else [])]
        if not (use.required or answer):
            text = self._free_text(lark, stage)
            ways = [
                f"{lark.up_to(self.call.open, text)} {call}",
                lark.without(self.call.open, text),
            ]
        return f"{self._reasoning_rule(lark, stage)} {lark.either(ways)}"

    def _calls_rule(self, lark: Lark, call: str, parallel: bool) -> str:
        """All that follows the first opening marker."""
        # A model that was never taught to call would not know when to stop.
        several = parallel and self.call.open in self.template
        return lark.listed(call, self.between_calls + self.call.open, several)

    def _free_text(self, lark: Lark, stage: Stage, text: str = ANY_TEXT) -> str:
        """What would be read as reasoning is not free: a call after it would be read otherwise."""
        markers = self.reasoning
        return lark.not_opening_with(markers.open, text) if markers and stage == "start" else text

    def _reasoning_rule(self, lark: Lark, stage: Stage) -> str:
        if stage == "answer" or not (markers := self.reasoning):
            return ""
        rest = f"{lark.up_to(markers.close)} {lark.text(self.after_reasoning)}"
        opening = lark.text(self.before_reasoning + markers.open)
        return rest if stage == "reasoning" else f"({opening} {rest})?"

    def adapt(self, message: Json) -> Json:
        """An assistant's message, in the fields that the template reads."""
        if "tool_calls" in message and not self._shows(calls := message["tool_calls"]):
            message = {name: message[name] for name in message if name != "tool_calls"}
            message["content"] = self._with_calls(message["content"], calls)
        reads = "reasoning_content" in self.template or ".thinking" in self.template
        if (thought := message.get("reasoning_content")) and not reads:
            return message | {"content": self._with_thought(message["content"], str(thought))}
        return message

    def _shows(self, calls: list[Json]) -> bool:
        return "tool_calls" in self.template

    def _with_calls(self, content: str, calls: list[Json]) -> str:
        """For a template that has no place for them."""
        return content

    def _with_thought(self, content: str, thought: str) -> str:
        """Likewise."""
        return f"<think>\n{thought}\n</think>\n\n{content}" if self.reasoning == THINK else content

    def render(self, messages: list[Json], tools: Any, apply: Apply) -> str:
        """A whole conversation, whose messages have been adapted."""
        if not (tools and self.tools_field) or _TOOLS_VARIABLE.search(self.template):
            return apply(messages)
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": _INSTRUCTIONS}, *messages]
        listed = dumped([self._listed(described(tool)) for tool in tools])
        return apply([{self.tools_field: listed} | messages[0], *messages[1:]])

    def _listed(self, tool: Any) -> Any:
        return tool

    def after_calls(self, text: str) -> str:
        """From the end of the last argument's text to the closing marker, which stays."""
        return text[text.index(self.call.close) :]

    def stage(self, prompt: str, begun: str | None) -> Stage:
        """`begun` is the content of the message that the reply goes on with, if it does."""
        if not (markers := self.reasoning):
            return "answer"
        opening, end = markers.open.rstrip(), prompt.rstrip()
        if end.endswith(opening) or (begun and begun.rfind(opening) > begun.rfind(markers.close)):
            return "reasoning"
        return "answer" if begun or end.endswith(markers.close) else "start"
