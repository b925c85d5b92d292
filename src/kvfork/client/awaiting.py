"""Waiting for the engine in an event loop."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from contextlib import aclosing
from dataclasses import dataclass
from typing import TypeVar

from kvfork.client.calls import ResultCall
from kvfork.client.client import Client
from kvfork.client.inputs import has_grammars
from kvfork.client.progress import progress_bar
from kvfork.engine.call import Call
from kvfork.outputs import Delta

T = TypeVar("T")
C = TypeVar("C", bound=Call)


@dataclass(frozen=True)
class _LoopListener:
    """Equal for one loop, so the tasks that a step has served all wake in the same turn of it."""

    loop: asyncio.AbstractEventLoop

    def __call__(self, calls: list[Call]) -> None:
        self.loop.call_soon_threadsafe(_announce, calls)


async def make(params: object, call: Callable[[], C], forces_calls: bool = False) -> C:
    """Make a call: on another thread if it has grammars, which may take long to compile."""
    return await asyncio.to_thread(call) if forces_calls or has_grammars(params) else call()


async def on_thread(make: Callable[[], T], discard: Callable[[T], object]) -> T:
    """A thread cannot be cancelled. If the task is, what the thread then makes is discarded."""
    made = Future[T]()

    def run() -> None:
        made.set_result(make())

    try:
        await asyncio.to_thread(run)
    except asyncio.CancelledError:
        made.add_done_callback(lambda _: discard(made.result()))
        raise
    return made.result()


def submit(client: Client, call: Call) -> None:
    """Start a call. Whoever does must see it end, or cancel it."""
    loop = asyncio.get_running_loop()
    call.woken = asyncio.Event()
    client.submit(call, _LoopListener(loop))
    loop.call_soon(client.wake)  # Once the other tasks that are ready have made their calls.


async def next_event(call: Call) -> bool:
    """Wait until the engine has something to tell. Returns `call.over()`."""
    if not call.error:  # Or else it may have been told already, behind deltas.
        await call.woken.wait()
    call.woken.clear()
    return call.over()


async def run(client: Client, call: ResultCall[T], progress: bool = False) -> T:
    try:
        submit(client, call)
        with progress_bar(call, progress) as update:
            while not await next_event(call):
                update()
        return call.result()
    except BaseException:
        client.cancel(call)
        raise


def deltas(client: Client, call: Call) -> AsyncGenerator[Delta, None]:
    """The engine does not wait for the reader: the deltas queue in the call."""
    generator = _deltas(client, call)
    # The loop would close a dropped generator too, but only some turns later.
    weakref.finalize(generator, client.cancel, call).atexit = False
    return generator


async def constrained_deltas(
    client: Client, call: Callable[[], Call]
) -> AsyncGenerator[Delta, None]:
    """`deltas` of a call that is made on another thread, when the first is asked for."""
    async with aclosing(deltas(client, await asyncio.to_thread(call))) as inner:
        async for delta in inner:
            yield delta


async def _deltas(client: Client, call: Call) -> AsyncGenerator[Delta, None]:
    def on_task_end(task: asyncio.Future[object]) -> None:
        if task.cancelled():  # Between two deltas, and so not within this generator.
            client.cancel(call)

    try:
        submit(client, call)
        over = False
        while not over:
            over = await next_event(call)
            while call.deltas:
                reader = asyncio.current_task()
                assert reader
                reader.add_done_callback(on_task_end)
                try:
                    yield call.deltas.popleft()[1]
                finally:
                    reader.remove_done_callback(on_task_end)
    finally:
        client.cancel(call)


def _announce(calls: list[Call]) -> None:
    for call in calls:
        call.woken.set()
