"""What all objects in a request's body have in common."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

# Validation runs on the event loop, where listing a million faults would hold up every client.
_MAX_FIELDS = 200
_MAX_MESSAGES = 1 << 15  # With the parts of their content, and their calls.

T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]

# Values that ask for nothing, most of them of features that the server lacks.
_UNUSED: dict[str, tuple[object, ...]] = {
    "annotations": ([],),
    "background": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "mcp_servers": ([],),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "tools": ([],),
}


class Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if len(data) > _MAX_FIELDS:
            raise ValueError(f"an object has {len(data)} fields, and the limit is {_MAX_FIELDS}")
        return {k: v for k, v in data.items() if v is not None and v not in _UNUSED.get(k, ())}


def by_type(
    noun: str, kinds: Mapping[str, type[Object]], usual: str | None = None
) -> BeforeValidator:
    """For a union, of which an object's "type" names the member. Any other is refused by name."""

    def chosen(data: Any) -> Object:
        if not isinstance(data, dict):
            raise ValueError(f"{noun} must be an object, not {type(data).__name__}")
        if not isinstance(kind := data.get("type") or usual, str) or kind not in kinds:
            raise ValueError(f"{noun} of type {kind!r} is not supported, only {', '.join(kinds)}")
        return kinds[kind].model_validate(data)

    return BeforeValidator(chosen)


def check_count(messages: Any, *nested: str) -> Any:
    """Before they are validated. Each member of their `nested` lists counts as one."""
    count, level = 0, messages if isinstance(messages, list) else []
    for _ in range(3):  # A tool's result has parts, within a part of a message.
        if (count := count + len(level)) > _MAX_MESSAGES:
            raise ValueError(f"there are {count} messages and parts; the limit is {_MAX_MESSAGES}")
        values = (one.get(name) for one in level if isinstance(one, dict) for name in nested)
        lists = [one for one in values if isinstance(one, list) and one]
        count, level = count - len(lists), [part for one in lists for part in one]
    return messages
