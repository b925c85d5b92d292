"""The routes."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from kvfork.async_llm import AsyncLLM
from kvfork.client.client import Client
from kvfork.frontends.anthropic.body import CountBody, MessagesBody
from kvfork.frontends.anthropic.reply import MessagesReply
from kvfork.frontends.openai.chat_reply import ChatReply
from kvfork.frontends.openai.chat_request import ChatRequest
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
from kvfork.frontends.server.answers import ANSWERS, REFUSALS, Answers
from kvfork.frontends.server.classify import classify_router
from kvfork.frontends.server.defaults import chosen_defaults
from kvfork.frontends.server.errors import respond
from kvfork.frontends.server.gate import Gate
from kvfork.frontends.server.identity import identity_of
from kvfork.frontends.server.metrics import EngineCollector, first_token_histogram
from kvfork.frontends.server.models import models_router
from kvfork.frontends.server.responses import responses_router
from kvfork.frontends.server.store import Store

_SWEEP = 60  # Seconds, at most, for which a response that has expired stays in memory.


def create_app(llm: AsyncLLM, model: str, settings: ServerSettings) -> FastAPI:
    client, registry = llm.client, CollectorRegistry()
    with suppress(ValueError):  # Such a tokenizer is refused only to requests with a grammar.
        client.limits.compiler.prepare()  # Later, it would hold up every client.
    intake = Intake(
        client.limits,
        Spelling(client.tokenizer),
        settings,
        model,
        has_lora=lambda name: name in client.loras,
        defaults=chosen_defaults(client, settings),
    )
    answers, store = Answers(llm, first_token_histogram(registry).observe), Store(settings)
    registry.register(EngineCollector(client, model, store))

    async def sweep() -> None:
        while True:
            await asyncio.sleep(min(_SWEEP, settings.max_stored_age))
            store.expire()

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        sweeping = asyncio.create_task(sweep())
        try:
            yield
        finally:
            sweeping.cancel()
            answers.cancel_all()
            store.expire(age=0)

    # FastAPI's pages of docs would load scripts from another host.
    app = FastAPI(
        title="kvfork", version=version("kvfork"), lifespan=lifespan, docs_url=None, redoc_url=None
    )
    controls, admin = Controls(llm), APIRouter()
    if settings.admin or settings.admin_key:
        admin = admin_router(llm, model, settings, controls, answers)
    routers = [
        _sampling_router(intake, answers),
        responses_router(client, intake, answers, store),
        classify_router(client, intake, answers),
        models_router(client, intake),
        _status_router(client, registry),
        admin,
    ]
    for router in routers:
        app.include_router(router, responses=REFUSALS if router is admin else None)
    app.state.routes = [
        f"{method} {route.path_format}"
        for router in routers
        for route in router.routes
        if isinstance(route, APIRoute)
        for method in sorted(route.methods or ())
    ]
    app.state.drain = controls.drain
    app.add_middleware(Gate, settings=settings, admin=admin.routes)
    for kind in (ApiError, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, respond)
    return app


def _sampling_router(intake: Intake, answers: Answers) -> APIRouter:
    router, settings, model = APIRouter(responses=REFUSALS), intake.settings, intake.model

    @router.post("/v1/completions", responses=ANSWERS)
    async def completions(body: CompletionBody, request: Request) -> Response:
        def make(gone: Callable[[], bool]) -> CompletionReply:
            call = intake.completion(body, identity_of(request, settings), gone)
            return CompletionReply(call, body, intake.spelling, model)

        return await answers.answer(request, make)

    @router.post("/v1/chat/completions", responses=ANSWERS)
    async def chat_completions(body: ChatBody, request: Request) -> Response:
        def make(_: object) -> ChatReply:
            call = intake.chat(ChatRequest.of(body), identity_of(request, settings))
            return ChatReply(call, body, intake.spelling, model)

        return await answers.answer(request, make)

    @router.post("/v1/messages", responses=ANSWERS)
    async def messages(body: MessagesBody, request: Request) -> Response:
        def make(_: object) -> MessagesReply:
            call = intake.chat(body.request(), identity_of(request, settings))
            return MessagesReply(call, body, intake.spelling, model)

        return await answers.answer(request, make)

    @router.post("/v1/messages/count_tokens")
    def count_tokens(body: CountBody) -> Json:
        return {"input_tokens": intake.count(body.request())}

    @router.post("/inference/v1/generate", responses=ANSWERS)
    async def generate(body: GenerateBody, request: Request) -> Response:
        def make(_: object) -> GenerateReply:
            completion = body.as_completion()
            call = intake.completion(completion, identity_of(request, settings), generate=True)
            return GenerateReply(call, completion, intake.spelling, model)

        return await answers.answer(request, make)

    @router.post("/tokenize")
    def tokenize(body: TokenizeBody) -> JSONResponse:
        return JSONResponse(tokenizing.tokenize(intake, body))

    @router.post("/detokenize")
    def detokenize(body: DetokenizeBody) -> JSONResponse:
        return JSONResponse(tokenizing.detokenize(intake, body))

    return router


def _status_router(client: Client, registry: CollectorRegistry) -> APIRouter:
    router = APIRouter()

    @router.get("/health")
    async def health() -> Json:
        up, count = sum(one.up for one in client.workers), len(client.workers)
        if not up:
            raise ApiError(503, "the engine has stopped" if count == 1 else "no worker is up")
        workers = {"workers": count, "workers_up": up} if count > 1 else {}
        return {"status": "ok" if up == count else "degraded", **workers}

    @router.get("/metrics", response_class=Response)
    def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return router
