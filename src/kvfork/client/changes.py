"""What changes an engine itself, between two steps. Each is plain data, for any worker."""

from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from kvfork.engine import updates
from kvfork.engine.engine import Engine
from kvfork.engine.updates import Running
from kvfork.loading.weights.lora import CheckedAdapter
from kvfork.loading.weights.resident import Resident
from kvfork.loading.weights.update import WeightUpdate

T = TypeVar("T")


class Change(Generic[T]):
    @property
    def waits_for(self) -> Literal["all", "uninterruptible"] | None:
        """As in `Call`. With None it goes before all that waits."""
        return None

    def apply(self, engine: Engine, resident: Resident) -> T:
        raise NotImplementedError


@dataclass(frozen=True)
class Interrupting(Change[T]):
    """Whatever cannot be interrupted ends first, and so has one version of the weights."""

    running: Running

    @property
    def waits_for(self) -> Literal["all", "uninterruptible"]:
        return "all" if self.running == "wait" else "uninterruptible"


@dataclass(frozen=True)
class LoadWeights(Interrupting[int]):
    update: WeightUpdate
    version: int | None

    def apply(self, engine: Engine, resident: Resident) -> int:
        return resident.load(engine, self.update, self.version, self.running)


class ReleaseWeights(Interrupting[None]):
    def apply(self, engine: Engine, resident: Resident) -> None:
        resident.release(engine)


class Pause(Interrupting[None]):
    def apply(self, engine: Engine, resident: Resident) -> None:
        updates.pause(engine, self.running)


class Resume(Change[None]):
    def apply(self, engine: Engine, resident: Resident) -> None:
        updates.resume(engine)


@dataclass(frozen=True)
class LoadLora(Change[None]):
    name: str
    adapter: CheckedAdapter

    def apply(self, engine: Engine, resident: Resident) -> None:
        resident.load_lora(engine, self.name, self.adapter)


@dataclass(frozen=True)
class UnloadLora(Change[None]):
    name: str

    def apply(self, engine: Engine, resident: Resident) -> None:
        updates.unload_lora(engine, self.name)


class DropCache(Change[None]):
    def apply(self, engine: Engine, resident: Resident) -> None:
        engine.drop_cache()


class ReleaseCache(Change[None]):
    def apply(self, engine: Engine, resident: Resident) -> None:
        engine.release_cache()
