"""The bodies of Messages requests. A field that is not listed here is refused by name."""

from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from kvfork.frontends.anthropic.content import Texts, Turn, instructions_of, messages_of
from kvfork.frontends.openai.chat_request import ChatRequest, body_of, function_tool
from kvfork.frontends.openai.errors import ApiError
from kvfork.frontends.openai.objects import Many, Object, check_count
from kvfork.frontends.openai.protocol import (
    MAX_STOPS,
    Drawing,
    Effort,
    Envelope,
    Stop,
    template_options,
)
from kvfork.text.tools import MAX_TOOLS, Json

_NAMES = {"response_format": "output_config.format", "stop": "stop_sequences"}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class ToolChoice(Object):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check(self) -> "ToolChoice":
        if (self.type == "tool") != (self.name is not None):
            raise ValueError('a "name" goes with the type "tool", and with no other')
        return self


class Thinking(Object):
    type: Literal["enabled", "disabled", "adaptive"] = "adaptive"
    # A target in Anthropic's API too. Only `max_tokens` ends the thinking here.
    budget_tokens: int | None = Field(default=None, ge=0)
    display: Literal["summarized", "omitted"] | None = None


class Format(Object):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Object):
    effort: Effort | None = None
    format: Format | None = None


class Metadata(Object):
    user_id: str | None = None


class CountBody(Drawing, Envelope):
    """Of `count_tokens`, which takes whatever a request for a message does."""

    messages: Many[Turn] = Field(min_length=1)
    system: Texts = ""
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: Many[Stop] = Field([], max_length=MAX_STOPS)
    tools: Many[dict[str, Any]] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # Its name in the beta.
    metadata: Metadata = Metadata()
    chat_template_kwargs: dict[str, Any] = Field({})  # As vLLM takes it.

    # These cannot change an answer. The last allows a server to shorten a prompt, as this does not.
    cache_control: Any = None
    service_tier: Any = None
    speed: Any = None
    inference_geo: Any = None
    context_management: Any = None

    @field_validator("messages", "system", mode="before")
    @classmethod
    def _count(cls, messages: Any) -> Any:
        return check_count(messages, "content")

    @field_validator("tools")
    @classmethod
    def _name_hosted_tools(cls, tools: list[Json]) -> list[Json]:
        for tool in tools:
            if (kind := tool.get("type") or "custom") != "custom":
                raise ValueError(f"a tool of type {kind!r} is not supported, only a custom one")
            if not isinstance(tool.get("input_schema"), dict):
                raise ValueError(f'the tool {tool.get("name")!r} needs an "input_schema"')
        return tools

    def request(self) -> ChatRequest:
        try:
            messages = instructions_of(self.system) + messages_of(self.messages)
        except ValueError as error:
            raise ApiError(400, f"messages: {error}", "messages") from None
        tools = [function_tool(tool, "input_schema") for tool in self.tools]
        options = template_options(self.chat_template_kwargs, self.output_config.effort, tools)
        if self.thinking.type != "adaptive":
            options["enable_thinking"] = self.thinking.type == "enabled"
        if (last := messages[-1])["role"] == "assistant" and "tool_calls" not in last:
            # The reply goes on from it.
            options |= {"continue_final_message": True} if last["content"] else {}
            messages = messages if last["content"] else messages[:-1]
        others: Json = {"user": self.metadata.user_id}
        if shape := self.output_config.format or self.output_format:
            schema = {"schema": shape.schema_}
            others["response_format"] = {"type": shape.type, "json_schema": schema}
        if self.stop_sequences:
            stops = [self.stop] if isinstance(self.stop, str) else self.stop
            others["stop"] = stops + self.stop_sequences
        choice = self.tool_choice
        return ChatRequest(
            body=body_of(self, **others),
            messages=messages,
            options=options,
            tool_choice=_CHOICES.get(choice.type) or {"type": "function", "name": choice.name},
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            max_tokens=self.max_tokens,
            names=_NAMES,
        )


class MessagesBody(CountBody):
    max_tokens: int = Field(ge=1)
