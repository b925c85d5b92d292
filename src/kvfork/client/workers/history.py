"""The changes that bring a worker from the model's own files to the present version."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from kvfork.client.changes import Change, LoadLora, LoadWeights, Pause, ReleaseWeights, UnloadLora
from kvfork.client.workers.messages import Status
from kvfork.loading.weights.update import WeightUpdate


@dataclass(frozen=True)
class Shelved(Mapping[str, Tensor]):
    """Tensors that stay in the cluster's store, until a worker reads them one at a time."""

    readers: dict[str, Callable[[], Tensor]]

    def __getitem__(self, name: str) -> Tensor:
        return self.readers[name]()

    def __iter__(self) -> Iterator[str]:
        return iter(self.readers)

    def __len__(self) -> int:
        return len(self.readers)


class History:
    """What a later change overwrites is dropped, so it holds about one copy of the weights."""

    def __init__(self) -> None:
        self._weights: list[LoadWeights | ReleaseWeights] = []
        self._loras: dict[str, LoadLora] = {}

    def add(self, change: Change[Any]) -> None:
        match change:
            case LoadWeights():
                left = (_left_by(change.update, earlier) for earlier in self._weights)
                self._weights = [*filter(None, left), change]
            case ReleaseWeights():
                loads = (one for one in self._weights if isinstance(one, LoadWeights))
                self._weights = [*loads, change]
            case LoadLora():
                self._loras[change.name] = change
            case UnloadLora():
                del self._loras[change.name]

    def replay(self, status: Status) -> list[Change[Any]]:
        weights = [
            _as_now(one, status) if isinstance(one, LoadWeights) else one for one in self._weights
        ]
        return [*weights, *self._loras.values(), *[Pause("keep")] * status.paused]


def _as_now(load: LoadWeights, status: Status) -> LoadWeights:
    """What is left of a load no longer shows whether it replaced a merged adapter."""
    update = replace(load.update, alters_base=status.altered)
    return replace(load, update=update, version=status.version)


def _left_by(
    new: WeightUpdate, earlier: LoadWeights | ReleaseWeights
) -> LoadWeights | ReleaseWeights | None:
    """Of an earlier change: what still counts after an update."""
    if not isinstance(earlier, LoadWeights):
        return earlier
    old, written = earlier.update, set(new.places())
    assert isinstance(old.tensors, Shelved)
    names = [
        name
        for place, name in old.sources.items()
        if not written.issuperset(replace(old, sources={place: name}).places())
    ]
    adapter = old.adapter if new.adapter is None else None
    if not names and adapter is None:
        return None
    tensors = Shelved({name: old.tensors.readers[name] for name in names})
    return replace(earlier, update=replace(old.only(names), tensors=tensors, adapter=adapter))
