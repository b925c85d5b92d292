"""ShareGPT's conversations, as messages."""

from collections.abc import Mapping
from typing import Any

_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    "observation": "tool",
    **{role: role for role in ("system", "user", "assistant", "tool")},
}


def is_sharegpt(turns: list[Any]) -> bool:
    return isinstance(turns[0], Mapping) and "from" in turns[0] and not turns[0].get("role")


def from_sharegpt(turns: list[Any], system: object) -> list[dict[str, Any]]:
    """Without the last answer, which is the one to be drawn."""
    messages = [_message(index, turn) for index, turn in enumerate(turns)]
    if system and isinstance(system, str) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise ValueError("the conversation has no turn but the assistant's")
    return messages


def _message(index: int, turn: Any) -> dict[str, Any]:
    if not isinstance(turn, Mapping) or "value" not in turn:
        raise ValueError(f'turn {index} must be an object with "from" and "value"')
    if not (role := _ROLES.get(str(turn.get("from")).strip().lower())):
        raise ValueError(f"turn {index} is from {turn.get('from')!r}, not {', '.join(_ROLES)}")
    return {"role": role, "content": turn["value"]}
