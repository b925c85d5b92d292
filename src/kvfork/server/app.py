"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from itertools import islice
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException

from kvfork.driver import Driver
from kvfork.llm import LLM
from kvfork.server.call import Call
from kvfork.server.errors import ApiError, respond
from kvfork.server.gate import Gate
from kvfork.server.intake import Intake
from kvfork.server.metrics import EngineCollector, first_token_histogram
from kvfork.server.protocol import Body, ChatBody, CompletionBody
from kvfork.server.replies import ChatReply, CompletionReply, Json, Reply, event
from kvfork.server.settings import ServerSettings
from kvfork.server.spelling import Spelling
from kvfork.server.worker import Worker

_CHUNKS_PER_WRITE = 64  # Between two writes, other clients get the event loop.
_ANSWERS: dict[int | str, dict[str, Any]] = {
    200: {"content": {"text/event-stream": {}}},
    "4XX": {"description": "An error object, which names the cause"},
}


def create_app(llm: LLM, model: str, settings: ServerSettings) -> FastAPI:
    driver, registry = Driver(llm), CollectorRegistry()
    intake = Intake(driver, Spelling(driver.codec), settings, model)
    worker = Worker(driver, first_token_histogram(registry).observe)
    registry.register(EngineCollector(worker))
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "kvfork"}
    card["max_model_len"] = driver.max_length
    watchers: set[asyncio.Task[None]] = set()  # The event loop holds tasks only weakly.

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        worker.start()
        try:
            yield
        finally:
            worker.stop()

    # FastAPI's pages of docs would load scripts from another host.
    app = FastAPI(
        title="kvfork", version=version("kvfork"), lifespan=lifespan, docs_url=None, redoc_url=None
    )
    app.add_middleware(Gate, settings=settings)
    for kind in (HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, respond)

    async def watch(request: Request, call: Call) -> None:
        try:  # The end of the response counts as a disconnection too.
            while (await request.receive())["type"] != "http.disconnect":
                pass
        finally:
            worker.cancel(call)

    async def answer(request: Request, body: Body, call: Call, kind: type[Reply]) -> Response:
        include_usage = bool(body.stream_options and body.stream_options.include_usage)
        reply = kind(call, intake.spelling, model, include_usage)
        worker.submit(call)
        watcher = asyncio.create_task(watch(request, call))
        watchers.add(watcher)
        watcher.add_done_callback(watchers.discard)
        if call.stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(_events(reply), 200, headers, "text/event-stream")
        await call.wait()
        return Response(await run_in_threadpool(reply.whole), media_type="application/json")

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
        if not worker.alive:
            raise ApiError(503, "the engine has stopped")
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return app


async def _events(reply: Reply) -> AsyncIterator[str]:
    """The engine never waits for a reader: its deltas queue in the call."""
    call, done = reply.call, False
    while not done:
        try:
            done = await call.wait()
        except ApiError as error:
            yield event(error.body())
            return
        while count := min(len(call.deltas), _CHUNKS_PER_WRITE):
            yield "".join(reply.chunk(*call.deltas.popleft()) for _ in range(count))
            await asyncio.sleep(0)
    last = reply.last_chunks()
    while text := "".join(islice(last, _CHUNKS_PER_WRITE)):
        yield text
        await asyncio.sleep(0)
