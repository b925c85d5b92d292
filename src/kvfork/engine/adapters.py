"""The LoRAs that an engine holds, and the stamps that keep each one's cache apart."""

from collections.abc import Iterable, Mapping
from itertools import count
from typing import NamedTuple

from kvfork.arguments.names import suggestion
from kvfork.backends.base import Model
from kvfork.models.lora import ADAPTER_SLOTS, MAX_LORAS, Placed


class Stamp(NamedTuple):
    """What computes a sequence's cache. Only sequences with equal stamps share any."""

    epoch: int = 0  # Loads of weights so far. A version would not do, since users may repeat one.
    serial: int = 0  # Of its named adapter, which no later one has.
    slot: int = 0  # Where the model keeps that.


class LoadedAdapter(NamedTuple):
    serial: int
    slot: int
    digest: str


class UnknownAdapterError(ValueError):
    def __init__(self, name: str, known: Iterable[str]) -> None:
        super().__init__(name, list(known))  # So that it can be pickled.

    def __str__(self) -> str:
        return f"no LoRA is loaded as {self.args[0]!r}{suggestion(*self.args)}"


def check_loaded(name: str | None, named: Mapping[str, LoadedAdapter]) -> None:
    if name is not None and name not in named:
        raise UnknownAdapterError(name, named)


class Adapters:
    def __init__(self) -> None:
        self.named: dict[str, LoadedAdapter] = {}  # Replaced whole, so any thread may read it.
        self.has_own = False
        self.epoch = 0
        self.retired: set[int] = set()  # Slots that have lost their names.
        self._serials = count(1)

    def stamp(self, name: str | None) -> Stamp:
        """For what is computed from now on. That of an unknown name is never run."""
        if name is None:
            return Stamp(self.epoch)
        one = self.named.get(name)
        return Stamp(self.epoch, one.serial, one.slot) if one else Stamp(self.epoch, -1)

    def check(self, name: str | None) -> None:
        check_loaded(name, self.named)

    def set_own(self, model: Model, adapter: Placed) -> None:
        if adapter or self.has_own:
            model.set_adapter(0, adapter)
        self.has_own = bool(adapter)

    def add(self, model: Model, name: str, adapter: Placed, digest: str) -> None:
        if name not in self.named and len(self.named) >= MAX_LORAS:
            raise ValueError(f"{MAX_LORAS} LoRAs are loaded, which is the limit: unload one")
        taken = self.retired.union(one.slot for one in self.named.values())
        if not (slot := next((one for one in range(1, ADAPTER_SLOTS) if one not in taken), 0)):
            raise ValueError(
                f"calls still use {len(self.retired)} LoRAs that were replaced: let some end"
            )
        model.set_adapter(slot, adapter)
        if name in self.named:
            self.retired.add(self.named[name].slot)
        self.named = self.named | {name: LoadedAdapter(next(self._serials), slot, digest)}

    def remove(self, name: str) -> None:
        self.check(name)
        self.retired.add(self.named[name].slot)
        self.named = {other: one for other, one in self.named.items() if other != name}

    def sweep(self, model: Model, used: Iterable[int]) -> None:
        """Free the retired ones that nothing uses any more."""
        for slot in self.retired.difference(used):
            model.set_adapter(slot, {})
            self.retired.remove(slot)
