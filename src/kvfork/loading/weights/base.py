"""What every source of weights gives."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedConfig

from kvfork.models.pieces import Piece
from kvfork.models.spec import ModelSpec


@dataclass(frozen=True)
class SpecWeights:
    """A spec, and its tensors, whose names and shapes have been checked."""

    spec: ModelSpec  # Tied as the tensors are, whatever the config said.
    pieces: Iterator[Piece]  # Read as they are asked for, so that they are never all in memory.
    dtype: torch.dtype  # What `dtype="auto"` means for them.
    fixed: str | None = None  # What they came from, if `load_weights` cannot replace them.
    named: ModelSpec | None = None  # Under transformers' names, if the spec has others.
    live: Any = None  # The `LiveModel` that they are of, if any.


def eos_in(ids: Any, config: PreTrainedConfig) -> frozenset[int]:
    """`ids` are the generation config's. Each place gives one id, a list of them or None."""
    for part in (config, config.get_text_config(decoder=True)):
        ids = getattr(part, "eos_token_id", None) if ids is None else ids
    return frozenset([ids] if isinstance(ids, int) else map(int, ids or ()))
