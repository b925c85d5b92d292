"""The interface of a source of weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from kvfork.models.pieces import Piece
from kvfork.models.spec import ModelSpec

if TYPE_CHECKING:
    from kvfork.loading.weights.live import LiveModel


@dataclass(frozen=True)
class SpecWeights:
    """A spec, and its tensors, whose names and shapes have been checked."""

    spec: ModelSpec  # Tied as the tensors are, whatever the config said.
    pieces: Iterator[Piece]  # Read as they are asked for, so that they are never all in memory.
    dtype: torch.dtype  # What `dtype="auto"` means for them.
    fixed: str | None = None  # What they came from, if `load_weights` cannot replace them.


class WeightSource(Protocol):
    """Opening one reads no weights, so a model that cannot run is refused before they are read."""

    config: PreTrainedConfig
    model_class: type | None  # The class that the weights came in. Files have none.
    spec: ModelSpec | None  # Only if no config gives it.

    def tokenizer(self) -> PreTrainedTokenizerBase | None: ...

    def eos_token_ids(self) -> frozenset[int]: ...

    def suppressed_token_ids(self) -> frozenset[int]:
        """Those that the model's files say are never to be drawn."""

    def for_spec(self, spec: ModelSpec) -> SpecWeights:
        """The weights of a tuned family."""

    def for_adapter(self, model_class: Any) -> "LiveModel":
        """The weights of any other model, inside its transformers class."""


def eos_in(ids: Any, config: PreTrainedConfig) -> frozenset[int]:
    """`ids` are the generation config's. Each place gives one id, a list of them or None."""
    for part in (config, config.get_text_config(decoder=True)):
        ids = getattr(part, "eos_token_id", None) if ids is None else ids
    return frozenset([ids] if isinstance(ids, int) else map(int, ids or ()))
