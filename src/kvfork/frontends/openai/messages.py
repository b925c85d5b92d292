"""The messages of a request's body."""

from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from kvfork.frontends.openai.objects import Many, Object
from kvfork.text.messages import TEXT_PARTS


class TextPart(Object):
    type: str
    text: str

    @model_validator(mode="before")
    @classmethod
    def _name_other_types(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type") not in (None, *TEXT_PARTS):
            raise ValueError(f"a part of type {data['type']!r} is not supported, only text")
        return data


class Function(Object):
    name: str
    arguments: str | dict[str, Any] = ""
    parsed_arguments: Any = None  # The official client's addition.


class ToolCall(Object):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Function
    index: int | None = None  # Left in by clients that put a stream's chunks together.


class Message(Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[TextPart]
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for it.
    tool_calls: Many[ToolCall] = Field([])
    tool_call_id: str | None = None
    type: Literal["message"] = "message"
    parsed: Any = None  # The official client's addition.

    @model_validator(mode="before")
    @classmethod
    def _allow_no_content(cls, data: Any) -> Any:
        others = "tool_calls", "reasoning_content", "reasoning"
        if isinstance(data, dict) and not data.get("content") and any(map(data.get, others)):
            return data | {"content": ""}
        return data

    @field_validator("role", mode="before")
    @classmethod
    def _name_functions(cls, role: Any) -> Any:
        if role == "function":
            raise ValueError("function messages are not supported, only tool messages")
        return role

    def plain(self) -> dict[str, Any]:
        """As the library takes it."""
        call = {"id": True, "type": True, "function": {"name", "arguments"}}
        names = dict.fromkeys(["role", "content", "name", "tool_call_id"], True)
        include: Any = names | {"tool_calls": {"__all__": call}}
        plain = self.model_dump(include=include, exclude_none=True)
        plain["content"] = plain["content"] or ""
        if reasoning := self.reasoning_content or self.reasoning:
            plain["reasoning_content"] = reasoning
        return plain
