"""Runs a call on the `AsyncLLM`, for as long as its client stays."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from kvfork.async_llm import AsyncLLM
from kvfork.client import awaiting
from kvfork.client.calls import ResultCall
from kvfork.client.workers.messages import WorkerLostError
from kvfork.engine.adapters import UnknownAdapterError
from kvfork.engine.call import Call, CallCancelledError
from kvfork.engine.engine import MissingWeightsError
from kvfork.engine.job import Job
from kvfork.frontends.openai.call import ApiCall, Part
from kvfork.frontends.openai.errors import ApiError, hung_up
from kvfork.frontends.openai.replies import Reply
from kvfork.outputs import Delta
from kvfork.structured.matcher import GrammarError

T = TypeVar("T")

# For the OpenAPI document.
REFUSALS: dict[int | str, Any] = {"4XX": {"description": "An error object, which names the cause"}}
ANSWERS = {200: {"content": {"text/event-stream": {}}}, **REFUSALS}

_LARGE = 1 << 20
_WRITE_SIZE = 1 << 15  # Characters. Between two writes, other clients get the event loop.


class Answers:
    def __init__(self, llm: AsyncLLM, on_first_token: Callable[[float], None]) -> None:
        self._client = llm.client
        self._on_first_token = on_first_token
        self._watchers: set[asyncio.Task[None]] = set()  # The event loop holds tasks only weakly.
        self._replies: set[Reply] = set()  # Whose clients are still there.

    async def answer(
        self, request: Request, make: Callable[[Callable[[], bool]], Reply]
    ) -> Response:
        """`make` runs on another thread. It gets a function that says if the client has gone."""
        watcher = self._watch(request)
        reply = await run_in_threadpool(make, watcher.done)
        call = reply.call
        awaiting.submit(self._client, call)
        self._replies.add(reply)
        watcher.add_done_callback(lambda _: self._close(reply))
        if call.stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(self._events(reply), 200, headers, "text/event-stream")
        while not await self._next_event(call):
            pass
        pieces = await run_in_threadpool(reply.whole)
        if (size := sum(map(len, pieces))) <= _LARGE:  # JSON as it is written here is ASCII.
            return Response("".join(pieces), media_type="application/json")
        headers = {"Content-Length": str(size)}
        return StreamingResponse(_writes(pieces, slow=False), 200, headers, "application/json")

    async def result(
        self, request: Request, make: Callable[[Callable[[], bool]], ResultCall[T]]
    ) -> T:
        """Likewise, of a call that draws no samples."""
        watcher = self._watch(request)
        call = await run_in_threadpool(make, watcher.done)
        awaiting.submit(self._client, call)
        watcher.add_done_callback(lambda _: self._client.cancel(call))
        while not await _next_event(call):
            pass
        return call.result()

    def calls_named(self, names: Collection[str]) -> list[ApiCall]:
        return [reply.call for reply in self._replies if any(one in names for one in reply.names)]

    def cancel_all(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()

    def _watch(self, request: Request) -> asyncio.Task[None]:
        watcher = asyncio.create_task(_until_hang_up(request))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        return watcher

    def _close(self, reply: Reply) -> None:
        self._client.cancel(reply.call)
        self._replies.discard(reply)
        reply.close()

    async def _next_event(self, call: ApiCall) -> bool:
        try:
            return await _next_event(call)
        finally:
            if call.arrived and any(part.samples and part.samples.answered for part in call.parts):
                self._on_first_token(time.monotonic() - call.arrived)
                call.arrived = None

    async def _events(self, reply: Reply) -> AsyncIterator[str]:
        """The engine never waits for a reader: its deltas queue in the call."""
        call, over = reply.call, False
        parts: dict[Job | None, Part] = {part.samples: part for part in call.parts}
        held: dict[Part, list[Delta]] = {}
        for text in reply.first_chunks():
            yield text
        while not over:
            try:
                over = await self._next_event(call)
            except ApiError as error:
                yield reply.failure(error)
                return
            for _ in range(len(call.deltas)):
                job, delta = call.deltas.popleft()
                held.setdefault(parts[job], []).append(delta)
            # A choice's first chunk carries the echo, and so waits for its logprobs.
            ready = [part for part in held if not part.scores or part.scores.done]
            chunks = (reply.chunk(part, delta) for part in ready for delta in held.pop(part))
            slow = call.params.return_routed_experts or any(part.scores for part in ready)
            async for text in _writes(chunks, slow=slow):
                yield text
        async for text in _writes(reply.last_chunks(), slow=any(p.scores for p in call.parts)):
            yield text


async def _next_event(call: Call) -> bool:
    try:
        return await awaiting.next_event(call)
    except CallCancelledError:
        raise hung_up() from None
    except GrammarError as error:
        raise ApiError(400, str(error)) from None
    except (MissingWeightsError, WorkerLostError) as error:
        raise ApiError(503, str(error)) from None
    except UnknownAdapterError as error:
        raise ApiError(404, str(error), "model", "model_not_found") from None
    except Exception as error:
        logging.getLogger("kvfork.server").exception("a step failed")
        cause = str(error) or type(error).__name__
        raise ApiError(500, f"the engine failed: {cause}") from None


async def _until_hang_up(request: Request) -> None:
    """The end of the response counts as a disconnection too."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


async def _writes(chunks: Iterable[str], *, slow: bool) -> AsyncIterator[str]:
    """`slow` chunks, such as the logprobs of a whole prompt, are made off the event loop."""
    unmade = filter(None, chunks)

    def take() -> str:
        text = ""
        while len(text) < _WRITE_SIZE and (chunk := next(unmade, None)):
            text += chunk
        return text

    while text := await run_in_threadpool(take) if slow else take():
        yield text
        await asyncio.sleep(0)
