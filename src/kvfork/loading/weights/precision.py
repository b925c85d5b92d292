"""Settles which matrices are quantised on a backend, and which are floats."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import torch

from kvfork.loading.weights.base import SpecWeights
from kvfork.models.formats import FORMATS, block_formats, check_quantizable, quantised
from kvfork.models.pieces import Piece
from kvfork.models.spec import map_weights, weights_in


def with_precision(
    weights: SpecWeights, quantization: str | None, dtype: str, runs_quantised: bool
) -> SpecWeights:
    """`dtype` is the user's. `runs_quantised` is whether the backend has integer kernels."""
    stored = block_formats(weights.spec)
    if quantization:
        check_quantizable(weights.spec, quantization)
    if dtype == "float32" and not quantization:
        return _as_floats(weights)
    if runs_quantised:
        spec = quantised(weights.spec, quantization) if quantization else weights.spec
        return replace(weights, spec=spec)
    if stored or quantization:
        what = f"the {stored} weights are dequantised" if stored else "the weights stay floats"
        logging.getLogger("kvfork").warning(
            "Only the native backend runs quantised weights. On this one %s, so %s saves no "
            "memory and no time.", what, "their format" if stored else f"{quantization=}",
        )  # fmt: skip
    # These backends compute in the dtype too, and some families overflow float16.
    return replace(_as_floats(weights), dtype=torch.bfloat16 if stored else weights.dtype)


def _as_floats(weights: SpecWeights) -> SpecWeights:
    if not any(weight.format for weight in weights_in(weights.spec)):
        return weights
    spec = map_weights(weights.spec, lambda weight: replace(weight, format=None))
    return replace(weights, spec=spec, pieces=_dequantised(weights))


def _dequantised(weights: SpecWeights) -> Iterator[Piece]:
    from gguf.constants import GGMLQuantizationType
    from gguf.quants import dequantize

    for piece in weights.pieces:
        weight = weights.spec.weights[piece.name][0]
        if weight.format and FORMATS[weight.format].block:
            kind = GGMLQuantizationType[weight.format]
            values = torch.from_numpy(dequantize(piece.tensor.numpy(), kind))
            piece = piece._replace(tensor=values.mT if weight.transposed else values)
        yield piece
