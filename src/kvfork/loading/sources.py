"""Chooses the source that reads a model."""

import os

from kvfork.loading.gguf.paths import is_gguf
from kvfork.loading.weights.base import WeightSource
from kvfork.loading.weights.checkpoint import Checkpoint
from kvfork.loading.weights.peft_checkpoint import PeftCheckpoint
from kvfork.loading.weights.repository import DEFAULT_HUB, PEFT_CONFIG, Hub, Repository


def open_source(model: object, revision: str | None = None, hub: Hub = DEFAULT_HUB) -> WeightSource:
    if isinstance(model, str | os.PathLike):
        if is_gguf(os.fspath(model)):
            from kvfork.loading.gguf.source import GgufFile  # The `gguf` package is slow to import.

            return GgufFile(os.fspath(model), revision, hub)
        repository = Repository(os.fspath(model), revision, hub=hub)
        return PeftCheckpoint(repository) if repository.has(PEFT_CONFIG) else Checkpoint(repository)
    if revision is not None:
        raise ValueError("revision is for a hub id, but the model is already loaded")
    # It imports transformers' modelling code, and a tuned checkpoint starts faster without.
    from kvfork.loading.weights.live import LiveModel

    return LiveModel(model)
