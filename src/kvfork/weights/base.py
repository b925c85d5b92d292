"""The interface of a source of weights."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from kvfork.models.pieces import Piece
from kvfork.models.spec import ModelSpec
from kvfork.weights.checks import check_tensor

if TYPE_CHECKING:
    from kvfork.weights.live import LiveModel


@dataclass(frozen=True)
class SpecWeights:
    """A spec, and a tensor for each of its names."""

    spec: ModelSpec  # Tied as the tensors are, whatever the config said.
    tensors: Mapping[str, torch.Tensor]
    dtype: torch.dtype  # What `dtype="auto"` means for them.

    def __iter__(self) -> Iterator[Piece]:
        """Reads and checks one at a time, so that they need not all be in memory."""
        for name, shape in self.spec.shapes().items():
            tensor = self.tensors[name]
            check_tensor(name, tensor, shape)
            yield Piece(name, tensor)


class WeightSource(Protocol):
    """Opening one reads no weights, so a model that cannot run is refused before they are read."""

    config: PreTrainedConfig
    model_class: type | None  # The class that the weights came in. Files have none.

    def tokenizer(self) -> PreTrainedTokenizerBase | None: ...

    def eos_token_ids(self) -> frozenset[int]: ...

    def for_spec(self, spec: ModelSpec) -> SpecWeights:
        """The weights of a tuned family."""

    def for_adapter(self, model_class: Any) -> "LiveModel":
        """The weights of any other model, inside its transformers class."""


def token_id_set(ids: Any) -> frozenset[int]:
    """A config gives one id, a list of them or None."""
    return frozenset([ids] if isinstance(ids, int) else map(int, ids or ()))
