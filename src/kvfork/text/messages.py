"""Messages as users write them, to messages as chat templates read them."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from kvfork.text.replies.format import ReplyFormat
from kvfork.text.tools import Json, load_json

Message = Mapping[str, Any]

TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING = ("reasoning_content", "thinking", "reasoning")


def check_messages(messages: object) -> None:
    if not isinstance(messages, list | tuple):
        raise TypeError(f"a conversation is a list of messages, not {type(messages).__name__}")
    if not messages:
        raise ValueError("the conversation is empty")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise TypeError(f'message {index} must be a dict with a "role"')


def for_template(messages: Any, form: ReplyFormat) -> list[Json]:
    """Each one's content is text, or a tool's data. It is still to be `adapted`."""
    check_messages(messages)
    plain = []
    for index, message in enumerate(messages):
        try:
            plain.append(_plain(message, form))
        except (ValueError, TypeError) as error:
            raise ValueError(f"message {index} {error}") from None
    return plain


def _plain(message: Message, form: ReplyFormat) -> Json:
    # Some templates take an empty list of calls for a call.
    plain = {name: value for name, value in message.items() if name != "tool_calls"}
    calls, content = message.get("tool_calls"), message.get("content")
    if message["role"] == "assistant" and content in (None, [], ()):
        content = message.get("refusal") or ""
    if content is None:
        raise ValueError('has no "content"')
    if message["role"] == "tool" and not isinstance(content, str) and not _is_parts(content):
        plain["content"] = content if form.takes_data else _as_json(content)
    else:
        plain["content"] = _text(content)
    if calls:
        if not isinstance(calls, list | tuple):
            raise ValueError('must have a list as its "tool_calls"')
        plain["tool_calls"] = list(map(_call, calls))
    if message["role"] == "developer" and not re.search("[\"']developer[\"']", form.template):
        plain["role"] = "system"  # OpenAI's name for it, which this template does not know.
    return plain


def adapted(message: Json, form: ReplyFormat) -> Json:
    if message["role"] != "assistant":
        return message
    message = form.adapt(message)
    # Templates read it under two names, and older transformers fill in neither.
    given = (message[name] for name in _REASONING if message.get(name) is not None)
    thought = next(given, None)
    return message if thought is None else {"thinking": thought, **message, _REASONING[0]: thought}


def _is_parts(content: object) -> bool:
    parts = content if isinstance(content, list | tuple) else ()
    kinds = (*TEXT_PARTS, "image", "image_url")
    return any(isinstance(part, Mapping) and part.get("type") in kinds for part in parts)


def _as_json(result: object) -> str:
    try:
        return json.dumps(result, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f'has a "content" that is neither text nor JSON: {error}') from None


def _text(content: object) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise ValueError(f'must have text as its "content", not {type(content).__name__}')
    if not content:
        raise ValueError('has no "content"')
    return "\n".join(map(_part, content))


def _part(part: object) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        raise ValueError(f"has a part that is {type(part).__name__}, not text")
    if (kind := part.get("type", "text")) not in TEXT_PARTS:
        raise ValueError(f"has a part of type {kind!r}, and only text is supported")
    if not isinstance(text := part.get("text"), str):
        raise ValueError('has a part with no "text"')
    return text


def _arguments(given: object) -> Mapping[str, Any]:
    """A model may have written anything, and its conversation must be able to go on."""
    value = given
    if isinstance(given, str):
        with suppress(ValueError):
            value = load_json(given.strip() or "{}")
    return value if isinstance(value, Mapping) else {"arguments": given} if value else {}


def _call(call: Any) -> Json:
    """The API has arguments as JSON text, and templates want the object."""
    call = call.model_dump() if hasattr(call, "model_dump") else call
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError('has a tool call with no "name"')
    function = {**function, "arguments": _arguments(function.get("arguments"))}
    return {**call, **(function if "function" not in call else {}), "function": function}
