"""The routes."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException

from kvfork.async_llm import AsyncLLM
from kvfork.server.answers import Answers
from kvfork.server.call import ApiCall
from kvfork.server.errors import ApiError, respond
from kvfork.server.gate import Gate
from kvfork.server.intake import Intake
from kvfork.server.metrics import EngineCollector, first_token_histogram
from kvfork.server.protocol import Body, ChatBody, CompletionBody
from kvfork.server.replies import ChatReply, CompletionReply, Json, Reply
from kvfork.server.settings import ServerSettings
from kvfork.server.spelling import Spelling

_ANSWERS: dict[int | str, dict[str, Any]] = {
    200: {"content": {"text/event-stream": {}}},
    "4XX": {"description": "An error object, which names the cause"},
}


def create_app(llm: AsyncLLM, model: str, settings: ServerSettings) -> FastAPI:
    client, registry = llm.client, CollectorRegistry()
    intake = Intake(client.limits, Spelling(client.codec), settings, model)
    answers = Answers(llm, first_token_histogram(registry).observe)
    registry.register(EngineCollector(client))
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "kvfork"}
    card["max_model_len"] = client.limits.max_length

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        try:
            yield
        finally:
            answers.cancel_all()

    # FastAPI's pages of docs would load scripts from another host.
    app = FastAPI(
        title="kvfork", version=version("kvfork"), lifespan=lifespan, docs_url=None, redoc_url=None
    )
    app.add_middleware(Gate, settings=settings)
    for kind in (HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, respond)

    async def answer(request: Request, body: Body, call: ApiCall, kind: type[Reply]) -> Response:
        include_usage = bool(body.stream_options and body.stream_options.include_usage)
        return await answers.answer(request, kind(call, intake.spelling, model, include_usage))

    @app.post("/v1/completions", responses=_ANSWERS)
    async def completions(body: CompletionBody, request: Request) -> Response:
        call = await run_in_threadpool(intake.completion, body)
        return await answer(request, body, call, CompletionReply)

    @app.post("/v1/chat/completions", responses=_ANSWERS)
    async def chat_completions(body: ChatBody, request: Request) -> Response:
        return await answer(request, body, await run_in_threadpool(intake.chat, body), ChatReply)

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}", responses={"4XX": _ANSWERS["4XX"]})
    async def one_model(name: str) -> Json:
        intake.check_model(name)
        return card

    @app.get("/health")
    async def health() -> Json:
        if not client.alive:
            raise ApiError(503, "the engine has stopped")
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return app
