"""`/classify`, as vLLM has it."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any
from uuid import uuid4

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from pydantic import Field
from torch import Tensor

from kvfork.client.client import Client
from kvfork.client.rewards import RewardsCall, Unplanted, activated
from kvfork.frontends.openai.errors import ApiError, blaming, check_limit, hung_up
from kvfork.frontends.openai.intake import Intake
from kvfork.frontends.openai.messages import Message
from kvfork.frontends.openai.objects import Many
from kvfork.frontends.openai.protocol import Conversation
from kvfork.frontends.server.answers import REFUSALS, Answers
from kvfork.frontends.server.identity import identity_of
from kvfork.text.tokenizer import Side
from kvfork.text.tokens import salt_of


class ClassifyBody(Conversation):
    model: str | None = None
    input: str | Many[str] | Many[int] | Many[Many[int]] | None = None
    messages: Many[Message] = Field([])
    add_generation_prompt: bool = False
    add_special_tokens: bool | None = None  # By default for an input, and not for messages.
    use_activation: bool = True
    truncate_prompt_tokens: int | None = Field(None, ge=-1)  # -1 for as many as fit.
    truncation_side: Side = None
    user: str | None = None
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)
    request_id: str | None = Field(None, min_length=1, max_length=1024)
    priority: int = 0  # As for samples, it has no effect.


def classify_router(client: Client, intake: Intake, answers: Answers) -> APIRouter:
    router = APIRouter(responses=REFUSALS)

    @router.post("/classify")
    async def classify(body: ClassifyBody, request: Request) -> JSONResponse:
        prompts: list[Unplanted] = []

        def make(gone: Callable[[], bool]) -> RewardsCall:
            prompts.extend(_prompts(intake, body, identity_of(request, intake.settings), gone))
            return RewardsCall(client, prompts)

        logits = await answers.result(request, make)
        return await run_in_threadpool(_reply, intake, body, prompts, logits)

    return router


def _prompts(
    intake: Intake, body: ClassifyBody, sender: str, gone: Callable[[], bool]
) -> list[Unplanted]:
    limits, prompts = intake.limits, []
    intake.check_model(body.model)
    blame = partial(blaming, max_length=limits.max_length)
    with blame("model"):
        limits.need_classifier()
    most = limits.max_length if body.truncate_prompt_tokens == -1 else body.truncate_prompt_tokens
    if most is not None and not 0 < most <= limits.max_length:
        message = f"truncate_prompt_tokens must be -1, or from 1 to {limits.max_length}"
        raise ApiError(400, message, "truncate_prompt_tokens")
    special = not body.messages if body.add_special_tokens is None else body.add_special_tokens
    salt = salt_of(intake.scope(sender, body.user, None, body.cache_salt))
    for param, given in _inputs(intake, body).items():
        if gone():
            raise hung_up()
        with blame(param):
            ids = limits.tokenizer.encode_whole(
                given, special=special, most=most, side=body.truncation_side
            )
            limits.check_length(len(ids))
        prompts.append(Unplanted(ids, salt, None if body.model == intake.model else body.model))
    return prompts


def _inputs(intake: Intake, body: ClassifyBody) -> dict[str, Any]:
    """Each text or list of tokens, by the name that an error would give it."""
    given = body.input
    if (given is None) == (not body.messages):
        raise ApiError(400, "give either input or messages", "input")
    if given is None:
        with blaming("messages", intake.limits.max_length):
            messages = [message.plain() for message in body.messages]
            return {"messages": intake.limits.tokenizer.render(messages, body.options())}
    if isinstance(given, str) or not given or isinstance(given[0], int):
        return {"input": given}
    check_limit("input", "the number of inputs", len(given), intake.settings.max_prompts)
    return {f"input[{index}]": one for index, one in enumerate(given)}


def _reply(
    intake: Intake, body: ClassifyBody, prompts: list[Unplanted], logits: Tensor
) -> JSONResponse:
    if not logits.isfinite().all():
        raise ApiError(500, "the model's logits are not finite")
    spec, tokens = intake.limits.need_classifier(), sum(len(one.ids) for one in prompts)
    probs = activated(spec, logits) if body.use_activation else logits
    rows = zip(logits.argmax(1).tolist(), probs.tolist(), strict=True)
    data = [
        {"index": index, "label": spec.labels[best], "probs": row, "num_classes": len(row)}
        for index, (best, row) in enumerate(rows)
    ]
    return JSONResponse(
        {
            "id": f"classify-{body.request_id or uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": body.model or intake.model,
            "data": data,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0},
        }
    )
