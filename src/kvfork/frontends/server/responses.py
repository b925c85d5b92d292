"""The routes of the Responses API. A request that goes on from a response is a fork of it."""

import json
from collections.abc import Callable
from functools import cache
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from fastapi.concurrency import run_in_threadpool

from kvfork.client.client import Client
from kvfork.client.kept_chat import KeptChat
from kvfork.frontends.openai.call import ApiCall
from kvfork.frontends.openai.chat_request import ChatRequest
from kvfork.frontends.openai.errors import ApiError
from kvfork.frontends.openai.intake import Intake
from kvfork.frontends.openai.replies import Json
from kvfork.frontends.openai.responses.body import ResponsesBody
from kvfork.frontends.openai.responses.reply import ResponsesReply, response_of
from kvfork.frontends.server.answers import ANSWERS, REFUSALS, Answers
from kvfork.frontends.server.identity import identity_of
from kvfork.frontends.server.store import Store, Stored

_BYTES_PER_TOKEN = 4


class _ForkedReply(ResponsesReply):
    """It has a chat to free, unless `keep` has taken that with the response."""

    def __init__(
        self,
        call: ApiCall,
        body: ResponsesBody,
        intake: Intake,
        chat: KeptChat,
        keep: Callable[[Json], bool] | None,
    ) -> None:
        super().__init__(call, body, intake.spelling, intake.model)
        self._chat, self._keep, self._kept = chat, keep, False

    def close(self) -> None:
        if not self._kept:
            self._chat.free()

    def _final(self) -> Json:
        response = super()._final()
        if self._keep:
            self._chat.end(self._as_message())
            self._kept = self._keep(response)
        return response | {"store": self._kept}


def responses_router(client: Client, intake: Intake, answers: Answers, store: Store) -> APIRouter:
    router = APIRouter(prefix="/v1/responses", responses=REFUSALS)

    def scope_of(
        request: Request,
        user: str | None = None,
        safety_identifier: str | None = None,
        cache_salt: str | None = None,
    ) -> str | None:
        sender = identity_of(request, intake.settings)
        return intake.scope(sender, user, safety_identifier, cache_salt)

    def going_on(body: ResponsesBody, scope: str | None) -> tuple[ChatRequest, KeptChat | None]:
        @cache
        def items_of(identifier: str) -> dict[str, Json]:
            response = json.loads(store.get(identifier, scope, "input").text)
            return {item["id"]: item for item in response["output"]}

        def item(identifier: str) -> Json:
            if identifier not in (items := items_of(response_of(identifier))):
                raise ApiError(404, f"no item {identifier[:100]!r} is stored", "input")
            return items[identifier]

        if body.previous_response_id is None:
            return body.request([], item), None
        previous = store.get(body.previous_response_id, scope, "previous_response_id")
        return body.request(previous.history, item), previous.chat

    @router.post("", responses=ANSWERS)
    async def create_response(body: ResponsesBody, request: Request) -> Response:
        sender = identity_of(request, intake.settings)
        scope = scope_of(request, body.user, body.safety_identifier, body.cache_salt)

        def make(_: object) -> ResponsesReply:
            asked, before = going_on(body, scope)
            if not (before or body.store):
                return ResponsesReply(
                    intake.chat(asked, sender), body, intake.spelling, intake.model
                )
            chat = KeptChat(client, before)
            call, said = intake.chat(asked, sender, chat), len(json.dumps(asked.messages))

            def keep(response: Json) -> bool:
                text = json.dumps(response, allow_nan=False)
                # Its tools and its reply are held as text, and again in the chat.
                size = said + 2 * len(text) + _BYTES_PER_TOKEN * chat.tokens.length
                instructed = bool(body.instructions)
                return store.add(
                    Stored(response["id"], scope, sender, text, chat, instructed, size)
                )

            return _ForkedReply(call, body, intake, chat, keep if body.store else None)

        return await answers.answer(request, make)

    @router.post("/input_tokens")
    async def count_input_tokens(body: ResponsesBody, request: Request) -> Json:
        scope = scope_of(request, body.user, body.safety_identifier, body.cache_salt)

        def count() -> int:
            asked, before = going_on(body, scope)
            return intake.count(asked, before and KeptChat(client, before))

        return {"object": "response.input_tokens", "input_tokens": await run_in_threadpool(count)}

    @router.get("/{id}")
    async def get_response(
        id: str, scope: Annotated[str | None, Depends(scope_of)], stream: bool = False
    ) -> Response:
        if stream:
            raise ApiError(400, "a stored response cannot be streamed again", "stream")
        return Response(store.get(id, scope).text, media_type="application/json")

    @router.delete("/{id}")
    async def delete_response(id: str, scope: Annotated[str | None, Depends(scope_of)]) -> Json:
        store.delete(id, scope)
        return {"id": id, "object": "response", "deleted": True}

    return router
