"""The routes."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from kvfork.async_llm import AsyncLLM
from kvfork.frontends.openai.chat_reply import ChatReply
from kvfork.frontends.openai.completion_reply import CompletionReply
from kvfork.frontends.openai.errors import ApiError
from kvfork.frontends.openai.generate_reply import GenerateReply
from kvfork.frontends.openai.intake import Intake
from kvfork.frontends.openai.protocol import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerateBody,
    TokenizeBody,
)
from kvfork.frontends.openai.replies import Json
from kvfork.frontends.openai.settings import ServerSettings
from kvfork.frontends.openai.spelling import Spelling
from kvfork.frontends.server import tokenizing
from kvfork.frontends.server.admin.controls import Controls
from kvfork.frontends.server.admin.routes import admin_router
from kvfork.frontends.server.answers import Answers
from kvfork.frontends.server.errors import respond
from kvfork.frontends.server.gate import Gate
from kvfork.frontends.server.identity import identity_of
from kvfork.frontends.server.metrics import EngineCollector, first_token_histogram

_ANSWERS: dict[int | str, dict[str, Any]] = {
    200: {"content": {"text/event-stream": {}}},
    "4XX": {"description": "An error object, which names the cause"},
}


def create_app(llm: AsyncLLM, model: str, settings: ServerSettings) -> FastAPI:
    client, registry = llm.client, CollectorRegistry()
    with suppress(ValueError):  # Such a tokenizer is refused only to requests with a grammar.
        client.limits.compiler.prepare()  # Later, it would hold up every client.
    spelling = Spelling(client.tokenizer)
    intake = Intake(client.limits, spelling, settings, model, None, lambda n: n in client.loras)
    answers = Answers(llm, first_token_histogram(registry).observe)
    registry.register(EngineCollector(client, model))
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "kvfork"}
    card["max_model_len"] = client.limits.max_length

    def card_of(name: str) -> Json:
        return card if name == model else card | {"id": name, "parent": model}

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
    controls, admin = Controls(llm), APIRouter()
    if settings.admin or settings.admin_key:
        admin = admin_router(llm, model, settings, controls, answers)
    app.include_router(admin, responses={"4XX": _ANSWERS["4XX"]})
    app.state.drain = controls.drain
    app.add_middleware(Gate, settings=settings, admin=admin.routes)
    for kind in (ApiError, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, respond)

    @app.post("/v1/completions", responses=_ANSWERS)
    async def completions(body: CompletionBody, request: Request) -> Response:
        def make(gone: Callable[[], bool]) -> CompletionReply:
            call = intake.completion(body, identity_of(request, settings), gone)
            return CompletionReply(call, body, intake.spelling, model)

        return await answers.answer(request, make)

    @app.post("/v1/chat/completions", responses=_ANSWERS)
    async def chat_completions(body: ChatBody, request: Request) -> Response:
        def make(_: object) -> ChatReply:
            call = intake.chat(body, identity_of(request, settings))
            return ChatReply(call, body, intake.spelling, model)

        return await answers.answer(request, make)

    @app.post("/inference/v1/generate", responses=_ANSWERS)
    async def generate(body: GenerateBody, request: Request) -> Response:
        def make(_: object) -> GenerateReply:
            completion = body.as_completion()
            call = intake.completion(completion, identity_of(request, settings), generate=True)
            return GenerateReply(call, completion, intake.spelling, model)

        return await answers.answer(request, make)

    @app.post("/tokenize", responses={"4XX": _ANSWERS["4XX"]})
    def tokenize(body: TokenizeBody) -> JSONResponse:
        return JSONResponse(tokenizing.tokenize(intake, body))

    @app.post("/detokenize", responses={"4XX": _ANSWERS["4XX"]})
    def detokenize(body: DetokenizeBody) -> JSONResponse:
        return JSONResponse(tokenizing.detokenize(intake, body))

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card, *map(card_of, client.loras)]}

    @app.get("/v1/models/{name:path}", responses={"4XX": _ANSWERS["4XX"]})
    async def one_model(name: str) -> Json:
        intake.check_model(name)
        return card_of(name)

    @app.get("/health")
    async def health() -> Json:
        if not client.alive:
            raise ApiError(503, "the engine has stopped")
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return app
