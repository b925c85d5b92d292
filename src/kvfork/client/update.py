"""The calls that change the engine itself, each between two steps."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from kvfork.arguments.checks import optional
from kvfork.client.calls import ResultCall
from kvfork.client.client import Client
from kvfork.engine import updates
from kvfork.engine.engine import Engine

T = TypeVar("T")


class UpdateCall(ResultCall[T]):
    """Whatever cannot be interrupted ends first, and so has one version of the weights."""

    def __init__(self, change: Callable[[Engine], T], *, waits_for_all: bool) -> None:
        results: list[T] = []
        super().__init__((), results.pop)
        self.waits_for = "all" if waits_for_all else "uninterruptible"
        self._changes = changes = [change]

        def conclude(engine: Engine) -> None:
            if changes:
                results.append(changes.pop()(engine))  # Its tensors go.

        self.conclude = conclude

    def undo(self) -> None:
        self._changes.clear()  # Its turn may come before the engine hears of the cancellation.


def load_weights(client: Client, weights: Any, version: object, running: object) -> UpdateCall[int]:
    policy, number = updates.check_running(running), optional("version", version, 0)
    load = partial(
        client.resident.load, update=client.checked(weights), version=number, running=policy
    )
    return UpdateCall(load, waits_for_all=policy == "wait")


def pause(running: object) -> UpdateCall[None]:
    policy = updates.check_running(running)
    return UpdateCall(partial(updates.pause, running=policy), waits_for_all=policy == "wait")


def release_weights(client: Client) -> UpdateCall[None]:
    """Samples that are paused go on once there are weights again. Others end first."""
    client.checker.check_replaceable()
    return UpdateCall(client.resident.release, waits_for_all=not client.paused)
