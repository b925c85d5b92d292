"""The admin routes. The gate has checked who is asking."""

from importlib.metadata import version as version_of
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from fastapi.responses import PlainTextResponse

from kvfork.async_llm import AsyncLLM
from kvfork.client.wire import LORA_ROUTE, WEIGHTS_ROUTE
from kvfork.engine.updates import Running
from kvfork.frontends.openai.errors import ApiError
from kvfork.frontends.openai.replies import Json
from kvfork.frontends.openai.settings import ServerSettings
from kvfork.frontends.server.admin import bodies
from kvfork.frontends.server.admin.controls import Controls, Mode, Tag, on_thread
from kvfork.frontends.server.admin.info import VLLM_VERSION, vllm_config
from kvfork.frontends.server.admin.updates import Updates
from kvfork.frontends.server.answers import Answers

_NCCL_ROUTES = (
    "/init_weight_transfer_engine", "/start_weight_update", "/update_weights",
    "/finish_weight_update", "/shutdown_weight_transfer_engine",
)  # fmt: skip


def admin_router(
    llm: AsyncLLM, model: str, settings: ServerSettings, controls: Controls, answers: Answers
) -> APIRouter:
    router, updates = APIRouter(), Updates(llm, model, settings)
    _add_controls(router, llm, controls, answers, updates)
    _add_updates(router, llm, updates)

    @router.get("/server_info")
    def server_info(config_format: Literal["text", "json"] = "text") -> Json:
        config = vllm_config(llm.client, model, settings)
        return {"vllm_config": config if config_format == "json" else str(config)}

    @router.get("/get_world_size")
    async def get_world_size() -> Json:
        return {"world_size": 1}

    @router.get("/version")
    async def version() -> Json:
        return {"version": VLLM_VERSION, "kvfork": version_of("kvfork")}

    return router


def _add_controls(
    router: APIRouter, llm: AsyncLLM, controls: Controls, answers: Answers, updates: Updates
) -> None:
    @router.post("/pause")
    async def pause(mode: Mode = "abort", clear_cache: bool = True) -> Json:
        await controls.pause(mode, clear_cache)
        return {"status": "paused"}

    @router.post("/resume")
    async def resume() -> Json:
        await controls.resume()
        return {"status": "resumed"}

    @router.get("/is_paused")
    async def is_paused() -> Json:
        return {"is_paused": llm.paused}

    @router.post("/abort_requests")
    async def abort_requests(body: bodies.AbortBody | None = None) -> Json:
        calls = answers.calls_named(set(body.request_ids)) if body and body.request_ids else None
        return {"status": "aborted", "aborted": await on_thread(lambda: llm.client.abort(calls))}

    @router.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Json:
        await controls.drop_cache()
        return {"success": True}

    @router.post("/sleep")
    async def sleep(level: Annotated[int, Query(ge=0, le=2)] = 1, mode: Mode = "abort") -> Json:
        await controls.sleep(level, mode)
        if level == 2:
            updates.forget()
        return {"status": "sleeping", "level": level}

    @router.post("/wake_up")
    async def wake_up(tags: Annotated[list[Tag] | None, Query()] = None) -> Json:
        await controls.wake_up(tags or ())
        return {"status": "sleeping" if controls.sleeping else "awake", "tags": tags}

    @router.get("/is_sleeping")
    async def is_sleeping() -> Json:
        return {"is_sleeping": controls.sleeping}


def _add_updates(router: APIRouter, llm: AsyncLLM, updates: Updates) -> None:
    @router.get("/weight_info")
    async def weight_info() -> Json:
        return updates.info()

    @router.post("/update_weights_from_disk")
    async def update_weights_from_disk(body: bodies.FromDiskBody) -> Json:
        info = await updates.from_disk(body)
        return {"success": True, "message": "the weights were loaded", **info}

    @router.post(WEIGHTS_ROUTE)
    async def update_weights_from_stream(
        request: Request,
        version: int | None = None,
        running: Running = "wait",
        whole: bool = False,
        lora: bool = False,
        after: str | None = None,
    ) -> Json:
        return await updates.from_stream(
            request, version, running, whole=whole, lora=lora, after=after
        )

    @router.post("/v1/load_lora_adapter", response_class=PlainTextResponse)
    async def load_lora_adapter(body: bodies.LoadLoraBody) -> str:
        await updates.lora_from_disk(body)
        return f"Success: the LoRA {body.lora_name!r} was loaded"

    @router.post(LORA_ROUTE, response_class=PlainTextResponse)
    async def load_lora_adapter_from_stream(request: Request, lora_name: bodies.Name) -> str:
        await updates.lora_from_stream(request, lora_name)
        return f"Success: the LoRA {lora_name!r} was loaded"

    @router.post("/v1/unload_lora_adapter", response_class=PlainTextResponse)
    async def unload_lora_adapter(body: bodies.UnloadLoraBody) -> str:
        await on_thread(lambda: llm.unload_lora(body.lora_name))
        return f"Success: the LoRA {body.lora_name!r} was unloaded"

    async def refuse_nccl(request: Request) -> None:
        message = (
            f"{request.url.path} is part of vLLM's NCCL weight transfer, which is not supported: "
            "use /v1/load_lora_adapter, /update_weights_from_disk or kvfork.ServerClient"
        )
        raise ApiError(400, message, code="unsupported_route")  # TRL would retry a 5XX.

    for path in _NCCL_ROUTES:
        router.add_api_route(path, refuse_nccl, methods=["POST"], include_in_schema=False)
