"""The calls that change the model, in one engine or in all workers."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from kvfork.arguments.checks import optional
from kvfork.client import blocking
from kvfork.client.calls import ResultCall
from kvfork.client.changes import Change, LoadLora, LoadWeights, Pause, ReleaseWeights
from kvfork.client.client import Client, LocalClient
from kvfork.engine.updates import check_running

T = TypeVar("T")


class UpdateCall(ResultCall[T]):
    """Its last part is the change. Whoever has none to `conclude` with appends to `results`."""

    def __init__(self, change: Change[T], apply: Callable[[Change[T], Any], T] | None) -> None:
        results = self.results = list[T]()
        changes = self.changes = [change]
        super().__init__((), results.pop)
        self.waits_for = change.waits_for

        def conclude(engine: object) -> None:
            if apply and changes:
                results.append(apply(changes.pop(), engine))  # Its tensors go.

        self.conclude = conclude

    def undo(self) -> None:
        self.changes.clear()  # Its turn may come before the engine hears of the cancellation.


def apply(client: Client, change: Change[T]) -> T:
    if not isinstance(client, LocalClient):
        return blocking.run(client, UpdateCall(change, None))
    if change.waits_for:
        return blocking.run(client, UpdateCall(change, client.apply))
    return client.ask(partial(client.apply, change))


def load_weights(client: Client, weights: Any, version: object, running: object) -> int:
    policy, number = check_running(running), optional("version", version, 0)
    with client.sending(client.checked(weights)) as update:
        return apply(client, LoadWeights(policy, update, number))


def load_lora(client: Client, name: str, adapter: object) -> None:
    apply(client, LoadLora(name, client.checked_lora(adapter)))


def pause(client: Client, running: object) -> None:
    apply(client, Pause(check_running(running)))


def release_weights(client: Client) -> None:
    """Samples that are paused go on once there are weights again. Others end first."""
    client.checker.check_replaceable()
    with client.sending(None):
        apply(client, ReleaseWeights("keep" if client.paused else "wait"))
