"""Saving branches and loading them, on the caller's thread but for the cache itself."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from kvfork.arguments.checks import integer
from kvfork.backends.batch import Reading
from kvfork.client.calls import ResultCall
from kvfork.client.client import Client
from kvfork.client.forest import Node, descendants_first
from kvfork.client.saving.branches import SavedBranch, decode, encode
from kvfork.client.saving.file import Arrays, read_file, target_of, write_file
from kvfork.engine.engine import Engine
from kvfork.engine.jobs.read import FillJob
from kvfork.engine.snapshot import Snapshot, restore_snapshot, take_snapshot
from kvfork.files.replacement import Replacement
from kvfork.loading.weights.settings import Settings
from kvfork.scheduler.kinds import Kind

T = TypeVar("T")


class SaveCall(ResultCall[None]):
    """It computes what cache the branches lack, and reads that. They are saved as at its start."""

    def __init__(self, client: Client, nodes: list[Node], path: object) -> None:
        client = client.local("save")
        if len(set(nodes)) < len(nodes):
            raise ValueError("a branch appears twice in the call")
        self._target = target_of(path)
        branches = [SavedBranch(node.state, node.place, node.forks) for node in nodes]
        prompts = [node.as_prompt(one.state) for node, one in zip(nodes, branches, strict=True)]
        distinct = {prompts[at].tokens: prompts[at] for at in descendants_first(nodes)}
        reading: Reading = "hidden" if client.limits.classifier else "logits"
        super().__init__([FillJob(prompt, reading) for prompt in distinct.values()], lambda: None)
        arrays = self._arrays = encode(branches)
        metadata = self._metadata = {
            "settings": json.dumps(vars(client.settings)),
            "arithmetic": client.facts.arithmetic,
        }

        def read_cache(engine: Engine) -> None:
            snapshot = take_snapshot(engine, prompts)
            arrays.update(blocks=snapshot.blocks, ends=snapshot.ends)
            arrays.update((kind.name.lower(), rows) for kind, rows in snapshot.records.items())
            weights, loras = client.resident.fingerprint.digest(), _loras(engine, branches)
            metadata.update(weights=weights, loras=json.dumps(loras))
            metadata.update(block_size=str(snapshot.block_size))

        self.conclude = read_cache

    def write(self) -> Replacement:
        """Beside the target. The caller commits it, unless it has been cancelled meanwhile."""
        new = Replacement(self._target)
        try:
            write_file(new.path, self._arrays, self._metadata)
            new.seal()
        except BaseException:
            new.close()
            raise
        return new


class Loading:
    """Making one reads and checks the file, and changes nothing."""

    def __init__(self, client: Client, path: object) -> None:
        client = client.local("load")
        client.check_open()
        self._client, self._path = client, path
        with read_file(path) as (arrays, metadata):
            self._version, self._weights = int(metadata["format_version"]), metadata["weights"]
            self._loras = dict(json.loads(metadata.get("loras", "{}")))
            client.ask(self._check_weights)
            # Version 1 cannot show that its cache is this model's, so that is computed again.
            self._serves = self._version > 1 and metadata["arithmetic"] == client.facts.arithmetic
            if self._version > 1 and not self._serves:
                saved = Settings(**json.loads(metadata["settings"]))
                if difference := saved.difference(client.settings):
                    raise ValueError(f"it was saved from a model with {difference}")
            self._branches = decode(arrays, self._version, client.limits, client.forest.new_root)
            self._snapshot = _snapshot(arrays, metadata)
            self._snapshot.check([branch.state.tokens.length for branch in self._branches])

    def adopt(self, handle: Callable[[Node], T]) -> list[T]:
        forest = self._client.forest
        born = [forest.adopt(state, place, handle, forks) for state, place, forks in self._branches]
        sequences = [node.sequence for node, _ in born]

        def restore(engine: Engine) -> None:
            try:
                self._check_weights(engine)  # Another thread may have loaded new ones.
                engine.live.enrol(sequences)
                if self._serves:
                    restore_snapshot(engine, self._snapshot, sequences)
            except ValueError as error:
                raise ValueError(f"cannot load {self._path}: {error}") from None
            engine.live.relate(sequences)

        try:
            self._client.ask(restore)
        except BaseException:
            for node, _ in born:
                forest.free(node)
            raise
        return [made for _, made in born]

    def _check_weights(self, engine: Engine) -> None:
        ours = self._client.resident.fingerprint
        if self._version == 1 and ours.adapter:
            return  # Its digest is of weights that the adapter was merged into.
        if self._weights != (ours.digest_v1() if self._version == 1 else ours.digest()):
            raise ValueError("it was saved from other weights than this LLM's")
        for name, digest in self._loras.items():
            engine.adapters.check(name)
            if digest not in (None, engine.adapters.named[name].digest):
                raise ValueError(f"it was saved with another LoRA as {name!r}")


def _loras(engine: Engine, branches: list[SavedBranch]) -> dict[str, str | None]:
    """The digest of each one's adapter. Without the adapter, a branch has no cache either."""
    names, loaded = {one.state.tokens.lora for one in branches}, engine.adapters.named
    return {name: loaded[name].digest if name in loaded else None for name in names if name}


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
