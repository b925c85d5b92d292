"""The content blocks of a Messages request, and the messages that they stand for."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from kvfork.frontends.openai.chat_request import add_message, calling
from kvfork.frontends.openai.objects import Many, Object, by_type
from kvfork.text.tools import Json

# Claude Code's note for Anthropic's billing differs in each request, and would spoil every hit.
_BILLING = re.compile(r"x-anthropic-billing-header:.*\s*")


class _Block(Object):
    cache_control: Any = None  # Every prefix is cached.


class Text(_Block):
    type: Literal["text"]
    text: str
    citations: Any = None
    parsed_output: Any = None  # The official client's addition.


Texts = str | Many[Annotated[Text, by_type("a block", {"text": Text})]]


class Thinking(_Block):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""
    data: str = ""  # Another server's, which nobody else can read.


class ToolUse(_Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]
    caller: Any = None


class ToolResult(_Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts = ""
    is_error: bool = False


_BLOCKS: dict[str, type[Object]] = {
    "text": Text,
    "thinking": Thinking,
    "redacted_thinking": Thinking,
    "tool_use": ToolUse,
    "tool_result": ToolResult,
}
Block = Annotated[Text | Thinking | ToolUse | ToolResult, by_type("a block", _BLOCKS)]


class Turn(Object):
    role: Literal["user", "assistant", "system"]
    content: str | Many[Block]


def instructions_of(system: Texts) -> list[Json]:
    texts = [system] if isinstance(system, str) else [block.text for block in system]
    text = "\n".join(one for one in texts if not _BILLING.fullmatch(one))
    return [{"role": "system", "content": text}] if text else []


def messages_of(turns: Iterable[Turn]) -> list[Json]:
    """Turns of one role in a row are one turn, as in Anthropic's API."""
    messages: list[Json] = []
    for index, turn in enumerate(turns):
        blocks: list[Block] = [] if isinstance(turn.content, str) else turn.content
        text = turn.content if isinstance(turn.content, str) else ""
        for block in blocks or [Text(type="text", text=text)]:
            if (message := _message(block, turn.role)) is None:
                raise ValueError(f"message {index} is the {turn.role}'s, and has a {block.type}")
            if messages and messages[-1]["role"] == message["role"] == "user":
                messages[-1]["content"] += f"\n{message['content']}"
            else:
                add_message(messages, message)
    return messages


def _message(block: Block, role: str) -> Json | None:
    match block, role:
        case Text(text=text), _:
            return {"role": role, "content": text}
        case Thinking(thinking=text), "assistant":
            return {"role": role, "content": ""} | ({"reasoning_content": text} if text else {})
        case ToolUse(id=identifier, name=name, input=arguments), "assistant":
            return calling(identifier, name, arguments)
        case ToolResult(tool_use_id=identifier, content=content, is_error=failed), "user":
            text = content if isinstance(content, str) else "\n".join(one.text for one in content)
            # No template has a place for the flag.
            text = f"Error: {text}" if failed else text
            return {"role": "tool", "content": text, "tool_call_id": identifier}
    return None
