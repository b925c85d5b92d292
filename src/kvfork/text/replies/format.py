"""What a family's way of writing a reply has to supply."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from kvfork.text.replies.calls import Calls
from kvfork.text.replies.cursor import Wait
from kvfork.text.replies.lark import ANY_TEXT, Lark
from kvfork.text.tools import Json, ToolUse

# Where a prompt leaves the reply: free to think first, within the reasoning, or past it.
Stage = Literal["start", "reasoning", "answer"]


class Markers(NamedTuple):
    open: str
    close: str


THINK = Markers("<think>", "</think>")


@dataclass(frozen=True)
class ReplyFormat(ABC):
    template: str  # Its source.

    call: ClassVar[Markers]
    tokens: ClassVar[tuple[str, ...]]  # The parts of its markers that a tokenizer may have added.
    other_openings: ClassVar[tuple[str, ...]] = ()  # Of a call, which models write as well.
    bare_opening: ClassVar[str] = ""  # Calls are the whole reply, and may open with just this.
    reasons_again: ClassVar[tuple[str, ...]] = ()  # What opens more reasoning, within the answer.
    ignored: ClassVar[tuple[str, ...]] = ()  # Markers that are no part of the answer.
    padding: ClassVar[str] = (
        "\n"  # Characters that are none of the text beside reasoning's markers.
    )
    after_reasoning: ClassVar[str] = "\n\n"
    between_calls: ClassVar[str] = "\n"
    takes_data: ClassVar[bool] = False  # Its templates spell out a tool's result that is no text.

    @property
    def reasoning(self) -> Markers | None:
        return THINK if THINK.open in self.template or THINK.close in self.template else None

    @abstractmethod
    def read_calls(self, calls: Calls, opening: str) -> Wait[None]:
        """Those that follow one opening marker. A malformed one is a `ValueError`."""

    @abstractmethod
    def call_rule(self, lark: Lark, name: str, schema: Json) -> str:
        """What follows the opening marker in a call of this tool, with the closing one."""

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
        if parallel and self.call.open in self.template:
            return f"{call} ({lark.text(self.between_calls + self.call.open)} {call})*"
        return call

    def _free_text(self, lark: Lark, stage: Stage, text: str = ANY_TEXT) -> str:
        """What would be read as reasoning is not free: a call after it would be read otherwise."""
        markers = self.reasoning
        return lark.not_opening_with(markers.open, text) if markers and stage == "start" else text

    def _reasoning_rule(self, lark: Lark, stage: Stage) -> str:
        if stage == "answer" or not (markers := self.reasoning):
            return ""
        rest = f"{lark.up_to(markers.close)} {lark.text(self.after_reasoning)}"
        return rest if stage == "reasoning" else f"({lark.text(markers.open)} {rest})?"

    def adapt(self, message: Json) -> Json:
        """An assistant's message, in the fields that the template reads."""
        if "tool_calls" in message and "tool_calls" not in self.template:
            content = self._with_calls(message["content"], message["tool_calls"])
            message = message | {"content": content}
        thought = message.get("reasoning_content")
        reads = "reasoning_content" in self.template or ".thinking" in self.template
        if thought and self.reasoning == THINK and not reads:
            return message | {"content": f"<think>\n{thought}\n</think>\n\n{message['content']}"}
        return message

    def _with_calls(self, content: str, calls: list[Json]) -> str:
        """For a template that has no place for calls."""
        return content

    def stage(self, prompt: str, begun: str | None) -> Stage:
        """`begun` is the content of the message that the reply goes on with, if it does."""
        if not (markers := self.reasoning):
            return "answer"
        opening, end = markers.open.rstrip(), prompt.rstrip()
        if end.endswith(opening) or (begun and begun.rfind(opening) > begun.rfind(markers.close)):
            return "reasoning"
        return "answer" if begun or end.endswith(markers.close) else "start"
