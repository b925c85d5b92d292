"""A LoRA as plain data: for each matrix that it adapts, y += scale * b @ (a @ x)."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import NamedTuple

from torch import Tensor

from kvfork.models.spec import ExpertsSpec, LayerInputsSpec, LinearSpec, ModelSpec, Weight

MAX_LORA_RANK = 512
MAX_LORAS = 128  # That have a name.
# Slot 0 has the model's own adapter. Those that were replaced keep theirs while calls use them.
ADAPTER_SLOTS = 2 * MAX_LORAS


class Factors(NamedTuple):
    a: Tensor  # [rank, input]
    b: Tensor  # [output, rank]
    scale: float = 1.0


Adapter = dict[str, Factors]  # By the name of the weight, as transformers has it.
# As a model takes one: contiguous float32 on the host, by its spec's weights, or in the
# transformers fallback by their names.
Placed = Mapping[Weight | str, Factors]


def adaptable(part: object) -> Iterator[LinearSpec]:
    """The products of a spec that every row of a step meets: no embedding, head or expert."""
    match part:
        case LinearSpec():
            yield part
        case ModelSpec():
            yield from adaptable((part.layer_inputs, part.layers))
        case LayerInputsSpec():
            yield part.projection
        case ExpertsSpec():
            yield part.router
        case tuple():
            for one in part:
                yield from adaptable(one)
        case _ if is_dataclass(part) and not isinstance(part, Weight):
            yield from adaptable(tuple(getattr(part, field.name) for field in fields(part)))
