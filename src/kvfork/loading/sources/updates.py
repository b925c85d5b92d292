"""What `load_weights` and `load_lora` may be given, opened for their checks."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from kvfork.loading.sources.checkpoint import Checkpoint
from kvfork.loading.sources.lora_folder import read_lora
from kvfork.loading.sources.peft_checkpoint import PeftCheckpoint
from kvfork.loading.weights.lora import NotLowRankError
from kvfork.loading.weights.repository import CONFIG, PEFT_CONFIG, Hub, Repository
from kvfork.loading.weights.update import WeightParts
from kvfork.models.lora import Adapter, Factors


@dataclass(frozen=True)
class Folder:
    """Read alone: it is never taken for a hub id, and no model that it names is opened."""

    path: str | os.PathLike[str]


def open_weights(weights: Any, hub: Hub) -> Any:
    """A folder's or a hub id's. Anything else is returned as it is."""
    if not isinstance(weights, str | os.PathLike | Folder):
        return weights
    repository = _repository(weights, "weights", hub)
    if not repository.has(PEFT_CONFIG):
        return Checkpoint(repository).parts()
    try:
        adapter = read_lora(repository)
    except NotLowRankError:
        if isinstance(weights, Folder):
            raise
        return PeftCheckpoint(repository).live()
    base = Checkpoint(repository) if not repository.on_hub and repository.has(CONFIG) else None
    return base.parts(adapter) if base and base.find_weights() else WeightParts({}, adapter)


def open_lora(adapter: Any, hub: Hub) -> Adapter:
    if isinstance(adapter, str | os.PathLike | Folder):
        return read_lora(_repository(adapter, "adapter", hub))
    if isinstance(adapter, dict) and all(isinstance(one, Factors) for one in adapter.values()):
        return adapter
    if isinstance(adapter, nn.Module):
        from kvfork.loading.weights.live import lora_of

        return lora_of(adapter)
    raise TypeError(
        f"adapter must be a folder, a hub id or a PEFT model, not {type(adapter).__name__}"
    )


def _repository(given: str | os.PathLike[str] | Folder, role: str, hub: Hub) -> Repository:
    if not isinstance(given, Folder):
        repository = Repository(os.fspath(given), role=role, hub=hub)
    elif (path := Path(given.path).absolute()).is_dir():
        repository = Repository(str(path), role=role, hub=hub)
    else:
        raise ValueError(f"{role} {os.fspath(given.path)!r} is not a folder")
    if not (repository.has(CONFIG) or repository.has(PEFT_CONFIG) or isinstance(given, Folder)):
        # PEFT saves an adapter that is not named "default" in a folder of its own.
        for inner in sorted(repository.folder.glob(f"*/{PEFT_CONFIG}")):
            raise ValueError(f"{repository} has no config: did you mean {str(inner.parent)!r}?")
    return repository
