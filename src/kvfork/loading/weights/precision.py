"""Settles which matrices are quantised, and which are floats."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from torch import Tensor

from kvfork.loading.weights.base import SpecWeights
from kvfork.models.formats import packed_format
from kvfork.models.packing.fields import dequantised, table_of
from kvfork.models.packing.rows import fields_of
from kvfork.models.pieces import Piece
from kvfork.models.quantization import QUANTIZATIONS, as_floats, quantised
from kvfork.models.schemes import METHOD_NAMES
from kvfork.models.spec import ModelSpec, weights_in

_FLOATS = 1 << 22  # At a time.


def checked_quantization(name: str | None, method: str | None) -> str | None:
    """As in vLLM, it may only confirm the `method` that the model's files are in."""
    if name is None or name in tuple(QUANTIZATIONS):
        return name
    if name in METHOD_NAMES.get(method or "", ()):
        return None
    own = f", or {method} as the model's files are" if method in METHOD_NAMES else ""
    raise ValueError(
        f"quantization must be None or one of {', '.join(QUANTIZATIONS)}{own}, not {name!r}"
    )


def spec_with_precision(spec: ModelSpec, quantization: str | None, dtype: str) -> ModelSpec:
    """`dtype` is the user's."""
    if quantization:
        return quantised(spec, quantization)
    if dtype != "float32" or not any(weight.format for weight in weights_in(spec)):
        return spec
    return as_floats(spec)


def with_precision(weights: SpecWeights, quantization: str | None, dtype: str) -> SpecWeights:
    spec = spec_with_precision(weights.spec, quantization, dtype)
    as_they_are = quantization or spec is weights.spec
    return replace(weights, spec=spec, pieces=weights.pieces if as_they_are else _floats(weights))


def _floats(weights: SpecWeights) -> Iterator[Piece]:
    """A matrix's order comes before the matrix."""
    ordering = {one.order.name for one in weights_in(weights.spec) if one.order}
    places, table = dict[str, Tensor](), cache(table_of)
    for piece in weights.pieces:
        parts = weights.spec.weights[piece.name]
        weight = next((one for one in parts if one.part == piece.outputs), parts[0])
        if piece.name in ordering:
            places[piece.name] = piece.tensor.argsort(-1)
        elif form := packed_format(weight):
            first, (*each, inputs) = piece.first, (*piece.tensor.shape[1:-1], weight.shape[-1])
            for some in piece.tensor.split(1 if each else max(1, _FLOATS // inputs)):
                values = dequantised(
                    fields_of(some.flatten(0, -2), weight), form, inputs, table(form)
                )
                if weight.order:
                    place = places[weight.order.name]
                    values = values[:, place[first] if each else place]
                values = values.view(len(some), *each, inputs)
                yield piece._replace(tensor=values.mT if weight.transposed else values, first=first)
                first += len(some)
        else:
            yield piece
