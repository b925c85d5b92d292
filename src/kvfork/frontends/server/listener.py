"""The socket, and uvicorn on it."""

import asyncio
import math
import socket
from collections.abc import Callable, Coroutine
from typing import Any

import uvicorn
from fastapi import FastAPI

from kvfork.arguments.checks import integer
from kvfork.frontends.openai.settings import ServerSettings


def bind(host: str, port: int) -> socket.socket:
    """Take an address without listening yet, so that a busy port is known before a model loads."""
    integer("port", port, 0, 65535)
    listener = None
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        if listener:
            listener.close()
        raise OSError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    return listener


def listen(listener: socket.socket) -> str:
    """Let clients connect, and return the API's base URL."""
    listener.listen()
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


class _Server(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, drain: Callable[[], Coroutine[Any, Any, None]]
    ) -> None:
        super().__init__(config)
        self._drain = drain

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """An app hears of the end only once its requests have ended, which paused ones never do."""
        draining = asyncio.create_task(self._drain())
        try:
            await super().shutdown(sockets)
        finally:
            draining.cancel()


def create_server(app: FastAPI, settings: ServerSettings) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        log_level="warning",
        lifespan="on",
        ws="none",
        proxy_headers=False,  # Or a header would stand for the address: see identity.py.
        # Longer than clients keep a connection, or one may be closed just as it is used again.
        timeout_keep_alive=75,
        timeout_graceful_shutdown=math.ceil(settings.shutdown_timeout),
    )
    return _Server(config, app.state.drain)
