"""Pausing and sleeping, from vLLM's terms to the library's."""

import asyncio
from collections.abc import Callable, Collection
from typing import Literal, TypeVar

from fastapi.concurrency import run_in_threadpool

from kvfork.async_llm import AsyncLLM
from kvfork.client import update
from kvfork.client.changes import DropCache
from kvfork.engine.adapters import UnknownAdapterError
from kvfork.frontends.openai.errors import ApiError

T = TypeVar("T")
Mode = Literal["abort", "wait", "keep"]
Tag = Literal["weights", "kv_cache", "scheduling"]


async def on_thread(action: Callable[[], T]) -> T:
    """The library's methods wait for the engine. What they refuse has changed nothing."""
    try:
        return await run_in_threadpool(action)
    except UnknownAdapterError as error:
        raise ApiError(404, str(error), "lora_name", "model_not_found") from None
    except (ValueError, TypeError) as error:
        raise ApiError(400, str(error)) from None


class Controls:
    def __init__(self, llm: AsyncLLM) -> None:
        self._llm = llm
        self._asleep: set[Tag] = set()  # The parts that are still to be woken.

    @property
    def sleeping(self) -> bool:
        return bool(self._asleep)

    async def pause(self, mode: Mode, clear_cache: bool) -> None:
        await on_thread(lambda: self._llm.pause(running=mode))
        if clear_cache:
            await self.drop_cache()

    async def resume(self) -> None:
        await on_thread(self._llm.resume)
        self._asleep.clear()

    async def drop_cache(self) -> None:
        await on_thread(lambda: update.apply(self._llm.client, DropCache()))

    async def sleep(self, level: int, mode: Mode) -> None:
        if level == 2:  # Or it would be refused only once it has paused.
            await on_thread(self._llm.client.checker.check_replaceable)
        await self.pause(mode, clear_cache=level > 0)
        self._asleep.add("scheduling")
        if level:
            await on_thread(lambda: self._llm.release_cache(weights=level == 2))
            self._asleep.update(("weights", "kv_cache"))

    async def wake_up(self, tags: Collection[Tag]) -> None:
        """Memory comes back as it is needed. Trainers wake the weights first, to load new ones."""
        if self._asleep and not (tags and self._asleep - {"scheduling", *tags}):
            await self.resume()
        self._asleep.difference_update(tags)

    async def drain(self) -> None:
        """While the server stops, nobody can resume. A pause that waits may still take effect."""
        while True:
            if self._llm.paused:
                await on_thread(self._llm.client.abort)
                await self.resume()
            await asyncio.sleep(0.05)
