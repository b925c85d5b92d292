"""What reads a model: the interface, and the choice among files, GGUF and a live model."""

import os
from typing import TYPE_CHECKING, Any, Protocol

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from kvfork.loading.gguf.paths import is_gguf
from kvfork.loading.sources.checkpoint import Checkpoint
from kvfork.loading.sources.peft_checkpoint import PeftCheckpoint
from kvfork.loading.weights.base import SpecWeights
from kvfork.loading.weights.repository import DEFAULT_HUB, PEFT_CONFIG, Hub, Repository
from kvfork.models.spec import ModelSpec

if TYPE_CHECKING:
    from kvfork.loading.weights.live import LiveModel


class WeightSource(Protocol):
    """Opening one reads no weights, so a model that cannot run is refused before they are read."""

    config: PreTrainedConfig
    architecture: str  # The name of a class with its kind of head, or nothing.
    model_class: type | None  # The class that the weights came in. Files have none.
    spec: ModelSpec | None  # Only if no config gives it.

    def tokenizer(self) -> PreTrainedTokenizerBase | None: ...

    def eos_token_ids(self) -> frozenset[int]: ...

    def generation_config(self) -> dict[str, Any]: ...

    def suppressed_token_ids(self) -> frozenset[int]:
        """Those that the model's files say are never to be drawn."""

    def for_spec(self, spec: ModelSpec) -> SpecWeights:
        """The weights of a native family."""

    def for_fallback(self, model_class: Any) -> "LiveModel":
        """The weights of any other model, inside its transformers class."""


def open_source(model: object, revision: str | None = None, hub: Hub = DEFAULT_HUB) -> WeightSource:
    if isinstance(model, str | os.PathLike):
        if is_gguf(os.fspath(model)):
            from kvfork.loading.gguf.source import GgufFile  # The `gguf` package is slow to import.

            return GgufFile(os.fspath(model), revision, hub)
        repository = Repository(os.fspath(model), revision, hub=hub)
        return PeftCheckpoint(repository) if repository.has(PEFT_CONFIG) else Checkpoint(repository)
    if revision is not None:
        raise ValueError("revision is for a hub id, but the model is already loaded")
    # It imports transformers' modelling code, and a native checkpoint starts faster without.
    from kvfork.loading.weights.live import LiveModel

    return LiveModel(model)
