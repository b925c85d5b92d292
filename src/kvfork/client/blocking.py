"""Waiting for the engine on a thread."""

from collections import deque
from collections.abc import Generator, Iterator
from queue import SimpleQueue
from typing import TypeVar

from kvfork.client.calls import ResultCall
from kvfork.client.client import Client
from kvfork.client.progress import progress_bar
from kvfork.engine.call import Call
from kvfork.outputs import Delta

T = TypeVar("T")
C = TypeVar("C", bound=Call)


def run(client: Client, call: ResultCall[T], progress: bool = False) -> T:
    """Callers return this at once: Ctrl-C in any later line would find the call not undone."""
    events: SimpleQueue[list[Call]] = SimpleQueue()
    try:
        client.submit(call, events.put)
        client.wake()
        with progress_bar(call, progress) as update:
            while not call.over():
                events.get()
                update()
        return call.result()
    except BaseException:
        client.cancel(call)
        raise


def deltas(client: Client, call: Call) -> Generator[Delta, None, None]:
    """Steps are run as the deltas are read, or for other calls."""
    events: SimpleQueue[list[Call]] = SimpleQueue()
    call.backpressure = True
    try:
        client.submit(call, events.put)
        while True:
            over = call.over()
            if call.deltas:
                yield call.deltas.popleft()[1]
            elif over:
                return
            else:
                client.resume(call)
                events.get()
    finally:
        client.cancel(call)


def in_order(
    client: Client, calls: Iterator[C], most: int, most_waiting: int
) -> Generator[C, None, None]:
    """Yield calls in their order, once each has ended or failed.

    At most `most` are open at a time, and `most_waiting` of those have not begun.
    """
    events: SimpleQueue[list[Call]] = SimpleQueue()
    window, waiting = deque[C](), set[Call]()
    try:
        while True:
            while (
                len(window) < most and len(waiting) < most_waiting and (call := next(calls, None))
            ):
                window.append(call)
                waiting.add(call)
                client.submit(call, events.put)
                client.wake()
            if not window:
                return
            if window[0].error or window[0].over():
                waiting.discard(window[0])
                yield window.popleft()
            else:
                waiting.difference_update(events.get())
            while not events.empty():
                waiting.difference_update(events.get())
    finally:
        for call in window:
            client.cancel(call)
