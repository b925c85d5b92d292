"""The rows of an OpenAI batch file. Each is a request, and is read as the server reads one."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from pydantic import ValidationError

from kvfork.frontends.openai.chat_reply import ChatReply
from kvfork.frontends.openai.completion_reply import CompletionReply
from kvfork.frontends.openai.errors import invalid
from kvfork.frontends.openai.intake import Intake
from kvfork.frontends.openai.protocol import Body, ChatBody, CompletionBody
from kvfork.frontends.openai.replies import Reply
from kvfork.params import SamplingParams

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def reply_for(
    intake: Intake, flags: SamplingParams, url: object, given: Mapping[str, Any]
) -> Reply:
    """Its call is still to be run. The job's model answers, whichever the body names."""
    url = url or (_CHAT if "messages" in given else _COMPLETIONS)
    if url not in (_CHAT, _COMPLETIONS):
        raise ValueError(f"url must be {_CHAT} or {_COMPLETIONS}, not {url!r}")
    given = {name: value for name, value in given.items() if value is not None}
    merged = _defaults(flags, given) | given
    merged |= {"model": None, "stream": False, "stream_options": None}
    try:
        if url == _CHAT:
            chat = ChatBody.model_validate(merged)
            return ChatReply(intake.chat(chat), chat, intake.spelling, intake.model)
        body = CompletionBody.model_validate(merged)
        return CompletionReply(intake.completion(body), body, intake.spelling, intake.model)
    except ValidationError as error:
        raise invalid(error.errors()) from None


def _defaults(flags: SamplingParams, given: Mapping[str, Any]) -> dict[str, Any]:
    """The job's flags, as the fields of a body."""
    if given.keys() & {"response_format", "structured_outputs"}:
        flags = replace(flags, structured_outputs=None)
    usual, defaults = SamplingParams(), {}
    for field in fields(flags):
        if (value := getattr(flags, field.name)) != getattr(usual, field.name):
            if field.name not in Body.model_fields:
                flag = field.name.replace("_", "-")
                raise ValueError(f"--{flag} does not apply to a request: set logprobs in its body")
            defaults[field.name] = value
    if flags.logit_bias:
        defaults["logit_bias"] = {str(token): bias for token, bias in flags.logit_bias.items()}
    if flags.prediction is not None:
        defaults["prediction"] = {"content": flags.prediction}
    if grammar := flags.structured_outputs:
        defaults["structured_outputs"] = {f.name: getattr(grammar, f.name) for f in fields(grammar)}
    return defaults
