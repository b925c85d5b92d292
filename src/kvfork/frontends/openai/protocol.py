"""The bodies of requests. A field that is not listed here is refused by name."""

import inspect
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator
from transformers import PreTrainedTokenizerBase

from kvfork.frontends.openai.errors import ApiError
from kvfork.frontends.openai.messages import Message, TextPart
from kvfork.frontends.openai.objects import Many, Object, check_count
from kvfork.params import CONFIDENCE_WINDOW
from kvfork.text.tools import MAX_TOOLS, Json

MAX_STOPS = 64
_RESERVED = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters}
_MAX_TOKENS = 1 << 20

Stop = Annotated[str, Field(min_length=1, max_length=1024)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
Bias = Annotated[float, Field(ge=-100, le=100)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class StreamOptions(Object):
    include_usage: bool = False
    include_obfuscation: bool = False


class Prediction(Object):
    type: Literal["content"] = "content"
    content: str | Many[TextPart]

    def text(self) -> str:
        parts = self.content
        return parts if isinstance(parts, str) else "".join(part.text for part in parts)


class Drawing(Object):
    """How one sample is drawn, which every API takes under these names."""

    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    seed: int | None = None
    stop: Stop | Annotated[Many[Stop], Field(max_length=MAX_STOPS)] = Field([])
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[TokenId, Bias] = Field({}, fail_fast=True)

    # As vLLM takes them.
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0, ge=0, le=1)
    ignore_eos: bool = False
    min_tokens: int = Field(0, ge=0)
    repetition_penalty: float = Field(1, ge=1e-3, le=1e3)
    stop_token_ids: Many[int] = Field([], max_length=1024)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    allowed_token_ids: Many[int] | None = Field(None, max_length=_MAX_TOKENS)
    structured_outputs: dict[str, Any] | None = None


class Sampling(Drawing):
    """What vLLM's `SamplingParams` shares with the bodies of completions."""

    n: int = Field(1, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    prompt_logprobs: int | None = Field(None, ge=0)
    routed_experts_prompt_start: int = Field(0, ge=0)

    # By default as the server was started.
    return_routed_experts: bool | None = None
    logprobs_mode: Literal["raw", "sampling", "both"] | None = None

    # As `SamplingParams` takes them.
    return_entropy: bool = False
    min_confidence: float | None = Field(None, ge=0, le=1e6)
    confidence_window: int = Field(CONFIDENCE_WINDOW, ge=1)


class Envelope(Object):
    """What every request for samples may say, beside how to draw them."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None

    # As vLLM takes them.
    request_id: str | None = Field(None, min_length=1, max_length=1024)
    return_token_ids: bool = False
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)
    priority: int = 0  # No client may put itself first, so it has no effect.


class Body(Sampling, Envelope):
    best_of: int | None = Field(None, ge=1)
    response_format: dict[str, Any] | None = None
    prediction: Prediction | None = None
    user: str | None = None
    safety_identifier: Any = None

    # As vLLM takes them.
    return_tokens_as_token_ids: bool | None = None  # By default as the server was started.
    return_weight_versions: bool = False


class CompletionBody(Body):
    prompt: str | Many[str] | Many[int] | Many[Many[int]]
    max_tokens: int | None = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0)
    echo: bool = False

    @field_validator("logprobs", mode="before")
    @classmethod
    def _take_a_flag(cls, logprobs: Any) -> Any:
        return (int(logprobs) or None) if isinstance(logprobs, bool) else logprobs


class GenerateParams(Sampling):
    logprobs: int | None = Field(None, ge=0)

    # These cannot change an answer.
    detokenize: bool = True
    output_kind: int = Field(0, ge=0, le=2)


class GenerateBody(Envelope):
    """Of vLLM's `/inference/v1/generate`: tokens in, and tokens out."""

    token_ids: Many[int] = Field(min_length=1)
    sampling_params: GenerateParams
    output_mode: Literal["tokens"] = "tokens"

    def as_completion(self) -> CompletionBody:
        fields = vars(self) | vars(self.sampling_params)
        return CompletionBody.model_construct(
            prompt=self.token_ids,
            return_weight_versions=True,
            **{name: fields[name] for name in fields.keys() & CompletionBody.model_fields},
        )


class Conversation(Object):
    """All that goes into the chat template."""

    messages: Many[Message] = Field(min_length=1)
    tools: Many[dict[str, Any]] = Field([], max_length=MAX_TOOLS)
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field({})

    @field_validator("messages", mode="before")
    @classmethod
    def _count_messages(cls, messages: Any) -> Any:
        return check_count(messages, "content", "tool_calls")

    @field_validator("tools")
    @classmethod
    def _name_other_types(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for tool in tools:
            if (kind := tool.get("type", "function")) != "function":
                raise ValueError(f"a tool of type {kind!r} is not supported, only a function")
        # A template would print it.
        return [{name: tool[name] for name in tool if name != "cache_control"} for tool in tools]

    def options(self) -> dict[str, Any]:
        options = template_options(self.chat_template_kwargs, self.reasoning_effort, self.tools)
        if self.add_generation_prompt is not None:
            options["add_generation_prompt"] = self.add_generation_prompt
        return options | {"continue_final_message": self.continue_final_message}


def template_options(given: Json, effort: Effort | None, tools: list[Json]) -> Json:
    # A client may set a template's variables, but not bring a template.
    for name in given.keys() & _RESERVED:
        param = f"chat_template_kwargs.{name}"
        raise ApiError(400, f"{param} is not supported", param, "unsupported_parameter")
    options = dict(given)
    if effort:
        options = {"enable_thinking": effort != "none", **options, "reasoning_effort": effort}
    return options | ({"tools": tools} if tools else {})


class ChatBody(Body, Conversation):
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool | None = None
    include_reasoning: bool | None = None

    # These cannot change an answer.
    metadata: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None
    service_tier: Any = None
    store: Any = None
    verbosity: Any = None


class TokenizeBody(Conversation):
    model: str | None = None
    prompt: str | None = None
    messages: Many[Message] = Field([])
    add_special_tokens: bool | None = None  # By default for a prompt, and not for messages.
    return_token_strs: bool = False


class DetokenizeBody(Object):
    model: str | None = None
    tokens: Many[int] = Field(max_length=_MAX_TOKENS)
