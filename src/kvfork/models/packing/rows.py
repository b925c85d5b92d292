"""Rows of a `Piece`, as their weight's format keeps them."""

import torch
from torch import Tensor

from kvfork.models.formats import OWN_FORMATS, format_of
from kvfork.models.packing.fields import Fields, split
from kvfork.models.packing.gguf_blocks import fields_of_blocks
from kvfork.models.packing.quantisers import quantise
from kvfork.models.spec import Weight


def takes_floats(name: str) -> bool:
    """Whether kvfork can quantise to the format."""
    return name in OWN_FORMATS or format_of(name).codes.kind == "fp8"


def fields_of(rows: Tensor, weight: Weight) -> Fields:
    """`rows` are [output, input] in floats, or [output, byte]."""
    assert weight.format
    form = format_of(weight.format)
    if rows.dtype != torch.uint8:
        if not takes_floats(weight.format):
            raise ValueError(
                f"{weight.name} is kept in {weight.format}, and cannot take {rows.dtype}"
            )
        return quantise(rows, form)
    if form.block:
        return fields_of_blocks(rows, weight.format)
    return split(rows, form, weight.shape[-1])
