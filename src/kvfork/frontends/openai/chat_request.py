"""A request for a chat's next message, of which each of the three APIs' bodies is a spelling."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kvfork.frontends.openai.errors import ApiError
from kvfork.frontends.openai.protocol import Body, ChatBody, Drawing, Envelope
from kvfork.text.tools import Json


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    body: Body  # All but the conversation.
    messages: list[Json]  # As the library takes them.
    options: Json  # The chat template's, with the tools.
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    max_tokens: int | None = None
    fits_context: bool = True  # A `max_tokens` past the context's end is lowered, and not refused.
    top_logprobs: int | None = None  # None for no logprobs at all.
    parsed: bool = True  # False if its client may look for `<think>` in the content.
    names: Mapping[str, str] = field(default_factory=dict)  # Its API's, for the fields in errors.

    @staticmethod
    def of(body: ChatBody) -> "ChatRequest":
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        asks = body.tools or body.reasoning_effort or body.include_reasoning is not None
        return ChatRequest(
            body=body,
            messages=[message.plain() for message in body.messages],
            options=body.options(),
            tool_choice=body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls is not False,
            max_tokens=body.max_completion_tokens or body.max_tokens,
            fits_context=False,
            top_logprobs=body.top_logprobs if body.logprobs else None,
            parsed=bool(asks),
        )


def body_of(given: Drawing, **others: Any) -> Body:
    """With what another API's body has in common with it. A field that was not sent stays unset."""
    common = (Drawing.model_fields | Envelope.model_fields).keys() & given.model_fields_set
    return Body.model_construct(**{name: getattr(given, name) for name in common} | others)


def add_message(messages: list[Json], message: Json) -> None:
    """Parts of one turn of the assistant's, which come one by one, are joined in one message."""
    last: Json = messages[-1] if messages else {"role": None}
    # Reasoning after an answer opens another turn.
    opens = "reasoning_content" in message and (last.get("content") or "tool_calls" in last)
    if opens or not last["role"] == message["role"] == "assistant":
        messages.append(message)
        return
    for name in ("reasoning_content", "content"):
        if message.get(name):
            last[name] = "\n".join(filter(None, (last.get(name), message[name])))
    if "tool_calls" in message:
        last.setdefault("tool_calls", []).extend(message["tool_calls"])


def calling(identifier: str, name: str, arguments: str | Json) -> Json:
    """The message of one call."""
    call = {
        "id": identifier,
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def function_tool(given: Mapping[str, Any], schema: str) -> Json:
    """From a flat one, whose field `schema` has the parameters. Templates print them in order."""
    names = {"name": "name", "description": "description", schema: "parameters", "strict": "strict"}
    kept = ((name, value) for name, value in given.items() if name in names)
    function = {names[name]: value for name, value in kept if value not in (None, False)}
    return {"type": "function", "function": function}
