"""Saving branches and loading them, on the caller's thread but for the cache itself."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from kvfork.client.calls import ResultCall
from kvfork.client.client import Client
from kvfork.client.forest import Node, descendants_first
from kvfork.client.saving.branches import SavedBranch, decode, encode
from kvfork.client.saving.file import Arrays, read_file, target_of, write_file
from kvfork.core.cache.kinds import Kind
from kvfork.core.checks import integer
from kvfork.engine.engine import Engine
from kvfork.engine.jobs.read import FillJob
from kvfork.engine.snapshot import Snapshot, restore_snapshot, take_snapshot

T = TypeVar("T")


class SaveCall(ResultCall[None]):
    """It computes what cache the branches lack. `write` then saves them as they were at first."""

    def __init__(self, client: Client, nodes: list[Node], path: object) -> None:
        if len(set(nodes)) < len(nodes):
            raise ValueError("a branch appears twice in the call")
        self._client = client
        self._target = target_of(path)
        branches = [SavedBranch(node.state, node.place, node.forks) for node in nodes]
        self._origins = [node.origin(one.state) for node, one in zip(nodes, branches, strict=True)]
        self._arrays = encode(branches)
        distinct = {self._origins[at].tokens: self._origins[at] for at in descendants_first(nodes)}
        super().__init__([FillJob(origin) for origin in distinct.values()], lambda: None)

    def write(self) -> None:
        weights, snapshot = self._client.ask(
            lambda engine: (str(engine.fingerprint), take_snapshot(engine, self._origins))
        )
        arrays = self._arrays | {"blocks": snapshot.blocks, "ends": snapshot.ends}
        arrays |= {kind.name.lower(): records for kind, records in snapshot.records.items()}
        metadata = {
            "weights": weights,
            "arithmetic": self._client.arithmetic,
            "block_size": str(snapshot.block_size),
        }
        write_file(self._target, arrays, metadata)


def load(client: Client, path: object, handle: Callable[[Node], T]) -> list[T]:
    client.check_open()
    forest = client.forest
    with read_file(path) as (arrays, metadata):
        check_weights = partial(_check_weights, metadata["weights"])
        client.ask(check_weights)
        branches = decode(arrays, client.limits, forest.new_root)
        snapshot = _snapshot(arrays, metadata)
        snapshot.check([branch.state.tokens.length for branch in branches])
        serves = metadata["arithmetic"] == client.arithmetic
        born = [forest.adopt(state, place, handle, forks) for state, place, forks in branches]
        sequences = [node.sequence for node, _ in born]

        def restore(engine: Engine) -> None:
            check_weights(engine)  # Another thread may have loaded new ones.
            engine.enrol(sequences)
            if serves:
                restore_snapshot(engine, snapshot, sequences)
            engine.relate(sequences)

        try:
            client.ask(restore)
        except BaseException:
            for node, _ in born:
                forest.free(node)
            raise
    return [made for _, made in born]


def _check_weights(fingerprint: str, engine: Engine) -> None:
    if fingerprint != str(engine.fingerprint):
        raise ValueError("it was saved from other weights than this LLM's")


def _snapshot(arrays: Arrays, metadata: dict[str, str]) -> Snapshot:
    def rows(name: str, dtype: Any, width: int | None = None) -> Any:
        array = arrays[name]
        if array.dtype != dtype or array.ndim != 2 or width not in (None, array.shape[1]):
            raise ValueError(f"its tensor {name} has the wrong type or shape")
        return array

    records = {
        kind: rows(kind.name.lower(), np.uint8) for kind in Kind if kind.name.lower() in arrays
    }
    size = integer("block_size", int(metadata["block_size"]), 1, 1 << 16)
    return Snapshot(size, rows("blocks", np.int32, 3), rows("ends", np.int32, 3), records)
