"""What is checked around a request: the key, the queue, the body's size, and the client's pace."""

import asyncio
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvfork.client.wire import LORA_ROUTE, WEIGHTS_ROUTE
from kvfork.frontends.openai.errors import ApiError
from kvfork.frontends.openai.settings import ServerSettings
from kvfork.frontends.server.access import check_access
from kvfork.frontends.server.errors import response_to

SLOWEST_RATE = 8192  # Bytes a second. A body gets a second more for each of these that arrives.
READING_PATIENCE = 4  # Times `body_timeout`: a slow reader frees the buffers only now and then.
UPLOAD_PATIENCE = 8  # Likewise: between two tensors, a trainer may wait for its slowest rank.


class Gate:
    def __init__(self, app: ASGIApp, settings: ServerSettings, admin: Sequence[BaseRoute]) -> None:
        self._app = app
        self._settings = settings
        self._admin = admin
        self._queued = 0  # Until the last byte is sent, so that slow readers count too.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == "/health":
            await self._app(scope, receive, send)
            return
        # As the router will match it, so that no other spelling of a path gets past.
        admin = any(route.matches(scope)[0] != Match.NONE for route in self._admin)
        upload = admin and scope["path"] in (WEIGHTS_ROUTE, LORA_ROUTE)  # It has its own limits.
        # An admin's request takes no place in the queue, which may be full until it resumes.
        queues, size = scope["method"] == "POST" and not admin, 0
        timeout = self._settings.body_timeout * (UPLOAD_PATIENCE if upload else 1)
        try:
            check_access(scope, self._settings, admin=admin)
            if not upload:
                self._check_size(int(Headers(scope=scope).get("content-length", 0)))
            if queues and self._queued >= self._settings.max_queue:
                message = f"the queue is full, at {self._settings.max_queue} requests"
                raise ApiError(429, message, code="rate_limit_exceeded")
        except ApiError as error:
            await response_to(error, scope)(scope, receive, send)
            return

        started, whole, stalled = asyncio.get_running_loop().time(), False, asyncio.Event()

        async def counting() -> Message:  # A chunked body states no length.
            nonlocal size, whole
            if whole:
                return await _unless(stalled, receive)
            message = await _in_time(receive, started + size / SLOWEST_RATE, timeout)
            size, whole = size + len(message.get("body", b"")), not message.get("more_body")
            if not upload:
                self._check_size(size)
            return message

        async def sending(message: Message) -> None:  # A client that never reads has hung up.
            try:
                async with asyncio.timeout(READING_PATIENCE * self._settings.body_timeout):
                    if not stalled.is_set():
                        await send(message)
            except TimeoutError:
                stalled.set()

        self._queued += queues
        try:
            await self._app(scope, counting, sending)
        finally:
            self._queued -= queues

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_body_size):
            message = f"the body is larger than this server's limit of {limit} bytes"
            raise ApiError(413, message, code="request_too_large")


async def _in_time(receive: Receive, due: float, timeout: float) -> Message:
    """Neither a stall nor a trickle keeps a place in the queue."""
    try:
        async with asyncio.timeout_at(min(due, asyncio.get_running_loop().time()) + timeout):
            return await receive()
    except TimeoutError:
        message = f"the body stalled, or came too slowly, for {timeout:g} s"
        raise ApiError(408, message, code="request_timeout") from None


async def _unless(stalled: asyncio.Event, receive: Receive) -> Message:
    tasks = asyncio.ensure_future(receive()), asyncio.ensure_future(stalled.wait())
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return tasks[0].result() if tasks[0].done() else {"type": "http.disconnect"}
    finally:
        for task in tasks:
            task.cancel()
