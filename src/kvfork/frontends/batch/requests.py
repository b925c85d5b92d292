"""The rows of an OpenAI batch file. Each is a request, and is read as the server reads one."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, NoReturn

from pydantic import ValidationError

from kvfork.frontends.openai.chat_reply import ChatReply
from kvfork.frontends.openai.chat_request import ChatRequest
from kvfork.frontends.openai.completion_reply import CompletionReply
from kvfork.frontends.openai.errors import invalid
from kvfork.frontends.openai.intake import Intake
from kvfork.frontends.openai.protocol import Body, ChatBody, CompletionBody, Envelope
from kvfork.frontends.openai.replies import Reply
from kvfork.frontends.openai.responses.body import ResponsesBody
from kvfork.frontends.openai.responses.reply import ResponsesReply
from kvfork.params import SamplingParams

_CHAT, _COMPLETIONS, _RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
_BODIES: dict[object, type[Envelope]] = {
    _CHAT: ChatBody,
    _COMPLETIONS: CompletionBody,
    _RESPONSES: ResponsesBody,
}


def reply_for(
    intake: Intake, flags: SamplingParams, url: object, given: Mapping[str, Any]
) -> Reply:
    """Its call is still to be run. The job's model answers, whichever the body names."""
    url = url or (
        _CHAT if "messages" in given else _RESPONSES if "input" in given else _COMPLETIONS
    )
    if not isinstance(url, str) or url not in _BODIES:
        raise ValueError(f"url must be {_CHAT}, {_COMPLETIONS} or {_RESPONSES}, not {url!r}")
    given = {name: value for name, value in given.items() if value is not None}
    merged = _defaults(flags, given, _BODIES[url]) | given
    merged |= {"model": None, "stream": False, "stream_options": None}
    try:
        body = _BODIES[url].model_validate(merged)
    except ValidationError as error:
        raise invalid(error.errors()) from None
    rest = intake.spelling, intake.model
    if isinstance(body, ChatBody):
        return ChatReply(intake.chat(ChatRequest.of(body)), body, *rest)
    if isinstance(body, CompletionBody):
        return CompletionReply(intake.completion(body), body, *rest)
    assert isinstance(body, ResponsesBody)
    if body.previous_response_id is not None:
        _refuse_stored("previous_response_id")
    call = intake.chat(body.request([], lambda _: _refuse_stored("an item_reference")))
    return ResponsesReply(call, body.model_copy(update={"store": False}), *rest)


def _refuse_stored(name: str) -> NoReturn:
    raise ValueError(f"{name} needs the server: a batch job stores no response")


def _defaults(
    flags: SamplingParams, given: Mapping[str, Any], body: type[Envelope]
) -> dict[str, Any]:
    """The job's flags, as the fields of a body."""
    text = given.get("text")
    if given.keys() & {"response_format", "structured_outputs"} or (
        isinstance(text, dict) and text.get("format")
    ):
        flags = replace(flags, structured_outputs=None)
    names = {"max_tokens": "max_output_tokens"} if body is ResponsesBody else {}
    usual, defaults = SamplingParams(), {}
    for field in fields(flags):
        if (value := getattr(flags, field.name)) != getattr(usual, field.name):
            flag, name = field.name.replace("_", "-"), names.get(field.name, field.name)
            if field.name not in Body.model_fields:
                raise ValueError(f"--{flag} does not apply to a request: set logprobs in its body")
            if name not in body.model_fields:
                raise ValueError(f"--{flag} does not apply to a request for {_RESPONSES}")
            defaults[name] = value
    if flags.logit_bias:
        defaults["logit_bias"] = {str(token): bias for token, bias in flags.logit_bias.items()}
    if flags.prediction is not None:
        defaults["prediction"] = {"content": flags.prediction}
    if grammar := flags.structured_outputs:
        defaults["structured_outputs"] = {f.name: getattr(grammar, f.name) for f in fields(grammar)}
    return defaults
