"""The messages of a request's body."""

from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from kvfork.frontends.openai.objects import Many, Object
from kvfork.text.messages import TEXT_PARTS


class TextPart(Object):
    type: str
    text: str

    # These cannot change an answer. The last three come back with an earlier reply.
    cache_control: Any = None
    prompt_cache_breakpoint: Any = None
    annotations: Any = None
    logprobs: Any = None
    parsed: Any = None

    @model_validator(mode="before")
    @classmethod
    def _name_other_types(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type") == "refusal":
            return {"type": "text", "text": data.get("refusal")}
        if isinstance(data, dict) and data.get("type") not in (None, *TEXT_PARTS):
            raise ValueError(f"a part of type {data['type']!r} is not supported, only text")
        return data


def text_of(content: str | list[TextPart]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


class Function(Object):
    name: str
    arguments: str | dict[str, Any] = ""
    parsed_arguments: Any = None  # The official client's addition.


class ToolCall(Object):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Function
    index: int | None = None  # Left in by clients that put a stream's chunks together.
    cache_control: Any = None


class Message(Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[TextPart]
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for it.
    tool_calls: Many[ToolCall] = Field([])
    tool_call_id: str | None = None
    type: Literal["message"] = "message"
    refusal: str | None = None
    parsed: Any = None  # The official client's addition.
    cache_control: Any = None

    @model_validator(mode="before")
    @classmethod
    def _allow_no_content(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("role") == "assistant" and not data.get("content"):
            return data | {"content": data.get("refusal") or ""}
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
        names = dict.fromkeys(["role", "name", "tool_call_id"], True)
        include: Any = names | {"tool_calls": {"__all__": call}}
        plain = self.model_dump(include=include, exclude_none=True)
        plain["content"] = text_of(self.content)
        if reasoning := self.reasoning_content or self.reasoning:
            plain["reasoning_content"] = reasoning
        return plain
