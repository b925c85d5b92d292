"""The body of a Responses request. A field that is not listed here is refused by name."""

import json
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from kvfork.frontends.openai.chat_request import ChatRequest, body_of, function_tool
from kvfork.frontends.openai.errors import ApiError
from kvfork.frontends.openai.objects import Many, Object, check_count
from kvfork.frontends.openai.protocol import Drawing, Effort, Envelope, template_options
from kvfork.frontends.openai.responses.items import Item, messages_of
from kvfork.text.tools import MAX_TOOLS, Json

_LOGPROBS = "message.output_text.logprobs"
_NAMES = {"messages": "input", "response_format": "text.format", "max_tokens": "max_output_tokens"}
_FORMATS = ("text", "json_object", "json_schema")
Summary = Literal["auto", "concise", "detailed"]
Label = Annotated[str, Field(max_length=1024)]


class Text(Object):
    format: dict[str, Any] = Field(default={"type": "text"})
    verbosity: Literal["low", "medium", "high"] | None = None

    @field_validator("format")
    @classmethod
    def _check(cls, given: Json) -> Json:
        if given.get("type") not in _FORMATS:
            raise ValueError(f'"type" must be {", ".join(_FORMATS)}, not {given.get("type")!r}')
        if given["type"] != "json_schema":
            return {"type": given["type"]}
        if not isinstance(given.get("schema"), dict):
            raise ValueError('a format of type json_schema needs a "schema", which is an object')
        return {"name": "answer"} | given


class Reasoning(Object):
    effort: Effort | None = None

    # The reasoning is given whole, and the template decides which of it a later prompt has.
    summary: Summary | None = None
    generate_summary: Summary | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class ResponsesBody(Drawing, Envelope):
    input: str | Many[Item] = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Many[dict[str, Any]] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: Many[str] = Field([], max_length=64)
    top_logprobs: int = Field(0, ge=0)
    metadata: dict[Label, Label] = Field({}, max_length=64, fail_fast=True)
    user: str | None = None
    safety_identifier: str | None = None
    chat_template_kwargs: dict[str, Any] = Field({})  # As vLLM takes it.

    # These cannot change an answer. An input that is too long is refused, and never truncated.
    truncation: Literal["auto", "disabled"] = "disabled"
    max_tool_calls: int | None = None  # Of hosted tools.
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None
    service_tier: Any = None
    client_metadata: Any = None

    @field_validator("input", mode="before")
    @classmethod
    def _count(cls, items: Any) -> Any:
        return check_count(items, "content", "output", "summary")

    @field_validator("tools", "tool_choice", "text", mode="before")
    @classmethod
    def _check_echo(cls, given: Any) -> Any:
        """The response repeats these, and has to be JSON."""
        json.dumps(given, allow_nan=False)
        return given

    @field_validator("tools")
    @classmethod
    def _name_hosted_tools(cls, tools: list[Json]) -> list[Json]:
        for tool in tools:
            if (kind := tool.get("type", "function")) != "function":
                raise ValueError(f"a tool of type {kind!r} is not supported, only a function")
            if "function" in tool:
                raise ValueError('a tool has its "name" at the top here, and not in a "function"')
        return [{"type": "function"} | tool for tool in tools]

    @field_validator("tool_choice")
    @classmethod
    def _name_hosted_choices(cls, choice: Any) -> Any:
        kind = choice.get("type") if isinstance(choice, dict) else "function"
        if kind not in ("function", "allowed_tools"):
            raise ValueError(f"a choice of type {kind!r} is not supported, only a function")
        return choice

    def request(self, history: Sequence[Json], stored: Callable[[str], Json]) -> ChatRequest:
        """After the `history` of the previous response, which leaves out its instructions."""
        if isinstance(self.input, str):
            messages = [*history, {"role": "user", "content": self.input}]
        elif not (messages := [*history, *messages_of(self.input, stored)]):
            raise ApiError(400, "input has no message", "input")
        first = [{"role": "system", "content": self.instructions}] if self.instructions else []
        shape = self.text.format
        tools = [function_tool(tool, "parameters") for tool in self.tools]
        return ChatRequest(
            body=body_of(
                self,
                response_format={"type": shape["type"], "json_schema": shape},
                user=self.user,
                safety_identifier=self.safety_identifier,
            ),
            messages=first + messages,
            options=template_options(self.chat_template_kwargs, self.reasoning.effort, tools),
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            max_tokens=self.max_output_tokens,
            top_logprobs=self.top_logprobs or (0 if _LOGPROBS in self.include else None),
            names=_NAMES,
        )
