"""What all objects in a request's body have in common."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

# Validation runs on the event loop, where listing a million faults would hold up every client.
_MAX_FIELDS = 200

T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]

# Values that ask for nothing, most of them of features that the server lacks.
_UNUSED: dict[str, tuple[object, ...]] = {
    "annotations": ([],),
    "function_call": ("none", "auto"),
    "functions": ([],),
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
