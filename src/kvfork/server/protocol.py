"""The bodies of requests. A field that is not listed here is refused by name."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

MAX_TOP_LOGPROBS = 20
# Validation runs on the event loop, where listing a million faults would hold up every client.
_MAX_FIELDS = 200
_MAX_MESSAGES = 1 << 15  # With the parts of their content.

T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]
Stop = Annotated[str, Field(min_length=1, max_length=1024)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
Bias = Annotated[float, Field(ge=-100, le=100)]

# Features that the server lacks, with the values that do not ask for them.
_UNUSED: dict[str, tuple[object, ...]] = {
    "annotations": ([],),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "tool_calls": ([],),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
}


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if len(data) > _MAX_FIELDS:
            raise ValueError(f"an object has {len(data)} fields, and the limit is {_MAX_FIELDS}")
        return {k: v for k, v in data.items() if v is not None and v not in _UNUSED.get(k, ())}


class StreamOptions(_Object):
    include_usage: bool = False
    include_obfuscation: bool = False


class Body(_Object):
    model: str | None = None
    n: int = Field(1, ge=1)
    best_of: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    seed: int | None = None
    stop: Stop | Annotated[Many[Stop], Field(max_length=64)] = []
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[TokenId, Bias] = Field({}, fail_fast=True)
    stream: bool = False
    stream_options: StreamOptions | None = None
    user: str | None = None

    # As vLLM takes them.
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0, ge=0, le=1)
    ignore_eos: bool = False
    min_tokens: int = Field(0, ge=0)
    repetition_penalty: float = Field(1, ge=1e-3, le=1e3)
    stop_token_ids: Many[int] = Field([], max_length=1024)
    include_stop_str_in_output: bool = False


class CompletionBody(Body):
    prompt: str | Many[str] | Many[int] | Many[Many[int]]
    max_tokens: int | None = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False


class TextPart(_Object):
    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _name_other_types(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type") not in (None, "text"):
            raise ValueError(f"a part of type {data['type']!r} is not supported, only text")
        return data


class Message(_Object):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Many[TextPart]
    name: str | None = None

    @field_validator("role", mode="before")
    @classmethod
    def _name_tools(cls, role: Any) -> Any:
        if role in ("tool", "function"):
            raise ValueError(f"{role} messages are not supported")
        return role


class ChatBody(Body):
    messages: Many[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    # These cannot change an answer.
    metadata: Any = None
    parallel_tool_calls: Any = None
    prediction: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    store: Any = None

    @field_validator("messages", mode="before")
    @classmethod
    def _count_messages(cls, messages: Any) -> Any:
        if isinstance(messages, list):
            contents = (one.get("content") for one in messages if isinstance(one, dict))
            parts = sum(
                len(content) - 1 for content in contents if isinstance(content, list) and content
            )
            if (count := len(messages) + parts) > _MAX_MESSAGES:
                raise ValueError(
                    f"there are {count} messages and parts; the limit is {_MAX_MESSAGES}"
                )
        return messages
