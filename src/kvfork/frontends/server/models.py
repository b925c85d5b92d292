"""The routes that list the model and its adapters."""

import time
from datetime import UTC, datetime

from fastapi import APIRouter, Request

from kvfork.client.client import Client
from kvfork.frontends.openai.intake import Intake
from kvfork.frontends.openai.replies import Json
from kvfork.frontends.server.answers import REFUSALS
from kvfork.frontends.server.errors import speaks_anthropic


def models_router(client: Client, intake: Intake) -> APIRouter:
    router, created, length = APIRouter(), int(time.time()), client.limits.max_length

    def card(name: str, request: Request) -> Json:
        if speaks_anthropic(request.scope):
            date = datetime.fromtimestamp(created, UTC).isoformat()
            known = {"type": "model", "display_name": name, "lifecycle": "active"}
            return {"id": name, **known, "created_at": date, "max_input_tokens": length}
        known = {"object": "model", "owned_by": "kvfork"}
        known |= {} if name == intake.model else {"parent": intake.model}
        return {"id": name, **known, "created": created, "max_model_len": length}

    @router.get("/v1/models")
    async def models(request: Request) -> Json:
        names = [intake.model, *client.loras]
        data = {"data": [card(name, request) for name in names]}
        if speaks_anthropic(request.scope):
            return data | {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return {"object": "list", **data}

    @router.get("/v1/models/{name:path}", responses=REFUSALS)
    async def one_model(name: str, request: Request) -> Json:
        intake.check_model(name)
        return card(name, request)

    return router
