"""`--system`: the system message of each row that has none of its own."""

from collections.abc import Mapping
from typing import Any


def with_system(prompt: str | list[Any], system: str) -> list[Any]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(messages[0], Mapping):
        raise ValueError("--system needs text or messages, not token ids")
    if messages[0].get("role") in ("system", "developer"):
        return messages
    return [{"role": "system", "content": system}, *messages]


def body_with_system(body: dict[str, Any], system: str) -> dict[str, Any]:
    """Of a request of an OpenAI batch file."""
    if body.get("instructions"):
        return body
    for name in ("messages", "input"):
        match body.get(name):
            case str() | [dict(), *_] as prompt:
                return body | {name: with_system(prompt, system)}
    raise ValueError("--system needs a request with 'messages' or 'input'")
