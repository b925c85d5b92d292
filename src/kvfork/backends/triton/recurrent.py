"""Launches the kernels of recurrent layers."""

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from kvfork.backends.batch import Batch
from kvfork.backends.torch.parts import DeltaHeads, Taps
from kvfork.backends.torch.recurrent import HEAD_EPSILON
from kvfork.backends.torch.segments import Segments, describe, segments_of
from kvfork.backends.triton import recurrent_kernels as kernels
from kvfork.backends.triton.launching import UNFUSED, lines_per_tile

FIELDS = len(kernels.FIELDS)
CHANNEL_TILE = 256
STATE_TILE = 2048  # Values of a head's state that one warp holds in its registers.


def fields_of(batch: Batch, rows: int) -> np.ndarray:
    """[field, segment or row], padded to `rows`. The last field is `owners`."""
    fields, described = np.zeros((FIELDS, rows), np.int64), describe(batch)
    fields[:-1, : described.shape[1]] = described
    fields[-1, : len(batch.tokens)] = described[-1].nonzero()[0].repeat(batch.chunks[:, 1])
    return fields


def segments_in(fields: Tensor, count: int) -> Segments:
    return segments_of(fields[:-1, :count], fields.shape[1], fields[-1])


def short_conv(projected: Tensor, taps: Taps, states: Tensor, segments: Segments) -> Tensor:
    b, c, u = projected.chunk(3, 1)
    out = projected.new_empty(b.shape)
    _convolve(out, b, u, c, taps, states, segments, 0, CHANNEL_TILE)
    return out


def delta_rule(projected: Tensor, own: DeltaHeads, states: Tensor, segments: Segments) -> Tensor:
    spec, (x, gates, beta, decay) = own.spec, own.split(projected)
    rows, heads, size = len(x), spec.value_heads, spec.value_size
    qkv = x.new_empty(x.shape, dtype=torch.float32)
    _convolve(qkv, x, None, None, own.taps, states, segments, spec.key_heads, spec.key_size)

    results, padded = qkv.new_empty(gates.shape), next_power_of_2(spec.key_size)
    tile = min(next_power_of_2(size), cdiv(STATE_TILE, padded))
    # Every row meets this one compiled kernel, so it may fuse as it likes.
    kernels.delta_rule[(len(segments.firsts) * heads * cdiv(size, tile),)](
        results, qkv, decay, beta, own.log_rate, own.decay_bias, own.states(states),
        *_fields(segments), projected.stride(0), states.stride(0), spec.key_heads, heads,
        spec.key_size, size, padded, tile, spec.tiled, num_warps=1, enable_fp_fusion=True,
    )  # fmt: skip

    out, padded = gates.new_empty(gates.shape), next_power_of_2(size)
    tile = lines_per_tile(padded, rows * heads)
    kernels.gate_heads[(cdiv(rows * heads, tile),)](
        out, results, gates, own.norm.gain, float(own.norm.epsilon), rows, projected.stride(0),
        heads, size, padded, tile, **UNFUSED,
    )  # fmt: skip
    return out


def _convolve(
    out: Tensor,
    x: Tensor,
    factors: Tensor | None,
    gates: Tensor | None,
    own: Taps,
    states: Tensor,
    segments: Segments,
    key_heads: int,
    width: int,
) -> None:
    (channels, _, taps), states, padded = (
        own.weight.shape,
        own.states(states),
        next_power_of_2(width),
    )
    fields, strides = _fields(segments), (x.stride(0), states.stride(0))
    tile = lines_per_tile(padded, len(x))
    kernels.convolve[cdiv(len(x), tile), cdiv(channels, width)](
        out, x, factors, gates, own.weight, own.bias, states, *fields, len(x), *strides, channels,
        taps, key_heads, width**-0.5, HEAD_EPSILON, width, padded, tile, **UNFUSED,
    )  # fmt: skip
    # Apart, since a state may be written where other rows' programs still read.
    tile = lines_per_tile(padded := next_power_of_2(taps - 1), channels)
    kernels.keep_inputs[len(segments.firsts), cdiv(channels, tile)](
        x, factors, states, *fields, *strides, channels, taps - 1, padded, tile, **UNFUSED
    )


def _fields(segments: Segments) -> tuple[Tensor, ...]:
    return tuple(getattr(segments, name) for name in kernels.FIELDS)
